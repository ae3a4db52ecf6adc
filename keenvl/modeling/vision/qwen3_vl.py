"""Qwen3-VL's tower: a ViT with interpolated position embeddings, tapped at several depths (DeepStack)."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import can_return_tuple

from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import REFERENCE
from keenvl.modeling.vision.blocks import (
    BlockNames,
    BlockSpec,
    TowerBlock,
    TowerMLP,
    axial_rope,
    patch_rotation,
    within_frames,
)
from keenvl.modeling.vision.stack import BlockStack
from keenvl.modeling.vision.tower import (
    Grid,
    PatchConv3d,
    PatchEmbedding,
    Tower,
    TowerOutput,
    as_grids,
    in_merge_order,
)

NAMES = BlockNames(mlp_layers=("linear_fc1", "linear_fc2"))
NORM_EPS = 1e-6


class Merger(TowerMLP):
    """Each square of patches becomes one token. The taps normalise after merging, the last merger before."""

    def __init__(self, config: PreTrainedConfig, norm_after_merging: bool) -> None:
        width = config.hidden_size * config.spatial_merge_size**2
        super().__init__((width, width, config.out_hidden_size), "gelu", NAMES.mlp_layers)
        self.merged_width, self.normed_width = width, width if norm_after_merging else config.hidden_size
        self.norm = nn.LayerNorm(self.normed_width, NORM_EPS)

    def forward(self, x: Tensor, ops: Ops = REFERENCE) -> Tensor:
        return super().forward(self.norm(x.view(-1, self.normed_width)).view(-1, self.merged_width), ops)


def _stretched(table: Tensor, grids: list[Grid], merge: int) -> Tensor:
    """A square table of position embeddings, stretched over each picture."""
    side = math.isqrt(len(table))
    square = table.float().view(1, side, side, -1).permute(0, 3, 1, 2)

    def stretch(frames: int, rows: int, columns: int) -> Tensor:
        stretched = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        return in_merge_order(stretched.to(table.dtype), merge).repeat(frames, 1)

    return torch.cat([stretch(*grid) for grid in grids])


class QwenTower(Tower):
    def __init__(self, config: PreTrainedConfig, has_deepstack: bool = True) -> None:
        super().__init__(config)
        width, heads = config.hidden_size, config.num_heads
        spec = BlockSpec(width, heads, config.intermediate_size, config.hidden_act, NORM_EPS, NAMES)
        self.spatial_merge_size, self.has_deepstack = config.spatial_merge_size, has_deepstack
        self.taps = list(config.deepstack_visual_indexes) if has_deepstack else []
        self.rope = axial_rope(config.rope_parameters["rope_theta"], width // heads)
        kernel = config.temporal_patch_size, config.patch_size, config.patch_size
        convolution = PatchConv3d(config.in_channels, width, kernel, stride=kernel)
        self.patch_embed = PatchEmbedding(convolution, (config.in_channels, *kernel))
        self.pos_embed = nn.Embedding(config.num_position_embeddings, width)
        self.blocks = BlockStack(TowerBlock(spec) for _ in range(config.depth))
        self.merger = Merger(config, norm_after_merging=False)
        self.deepstack_merger_list = nn.ModuleList(Merger(config, norm_after_merging=True) for _ in self.taps)

    @can_return_tuple
    def forward(self, hidden_states: Tensor, grid_thw: Tensor | list[Grid], **options: Any) -> TowerOutput:
        x, grids, merge = self.patch_embed(hidden_states), as_grids(grid_thw), self.spatial_merge_size
        # Called, and not read, since an adapter or a hook may stand around it.
        table = self.pos_embed(torch.arange(self.config.num_position_embeddings, device=x.device))
        x = x + _stretched(table, grids, merge).to(x.device)
        record = self.recording(len(self.blocks), options)
        plan, rotation = within_frames(grids), patch_rotation(self.rope, grids, merge, x.device)
        *states, x = self.blocks.run(x, record, plan, rotation, self.taps)
        mergers = [self.deepstack_merger_list[self.taps.index(depth)] for depth in sorted(set(self.taps))]
        tapped = [merger(state, record.ops) for merger, state in zip(mergers, states, strict=False)]
        merged = self.merger(x, record.ops)
        out = TowerOutput(
            last_hidden_state=x, pooler_output=merged, deepstack_features=tapped if self.has_deepstack else None
        )
        out.hidden_states, out.attentions = record.outputs().values()  # last, as in transformers' tuples
        return out
