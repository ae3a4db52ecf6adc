"""Qwen3-VL's tower: a ViT with interpolated position embeddings, tapped at several depths (DeepStack)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from keenvl.kernels.ops import Ops
from keenvl.modeling.vision.blocks import (
    BlockSpec,
    Grid,
    TowerBlock,
    TowerLinear,
    TowerMLP,
    axial_rope,
    in_merge_order,
    patch_rotation,
    within_frames,
)
from keenvl.modeling.vision.stack import BlockStack

NORM_EPS = 1e-6


class Merger(TowerMLP):
    """Each square of patches becomes one token. The taps normalise after merging, the last merger before."""

    def __init__(self, config: PreTrainedConfig, norm_after_merging: bool) -> None:
        width = config.hidden_size * config.spatial_merge_size**2
        super().__init__((width, width, config.out_hidden_size), "gelu")
        self.merged_width = width
        self.norm = nn.LayerNorm(width if norm_after_merging else config.hidden_size, NORM_EPS)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return super().forward(self.norm(x.view(-1, *self.norm.normalized_shape)).view(-1, self.merged_width), ops)


class InterpolatedPositions(nn.Module):
    """A square table of position embeddings, stretched over each picture."""

    def __init__(self, count: int, width: int, merge: int) -> None:
        super().__init__()
        self.merge = merge
        self.weight = nn.Parameter(torch.empty(count, width))

    def forward(self, grids: list[Grid]) -> Tensor:
        side = math.isqrt(len(self.weight))
        table = self.weight.float().view(1, side, side, -1).permute(0, 3, 1, 2)

        def stretch(frames: int, rows: int, columns: int) -> Tensor:
            stretched = F.interpolate(table, (rows, columns), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
            return in_merge_order(stretched.to(self.weight.dtype), self.merge).repeat(frames, 1)

        return torch.cat([stretch(*grid) for grid in grids])


class QwenTower(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_heads
        spec = BlockSpec(width, heads, config.intermediate_size, config.hidden_act, NORM_EPS)
        self.merge, self.taps = config.spatial_merge_size, list(config.deepstack_visual_indexes)
        self.rope = axial_rope(config.rope_parameters["rope_theta"], width // heads)
        self.patch_embed = TowerLinear(config.in_channels * config.temporal_patch_size * config.patch_size**2, width)
        self.pos_embed = InterpolatedPositions(config.num_position_embeddings, width, self.merge)
        self.blocks = BlockStack(TowerBlock(spec) for _ in range(config.depth))
        self.merger = Merger(config, norm_after_merging=False)
        self.deepstack_merger_list = nn.ModuleList(Merger(config, norm_after_merging=True) for _ in self.taps)

    def forward(self, patches: Tensor, grids: list[Grid], ops: Ops) -> Tensor:
        """[1 + taps, tokens, H]: the tokens' embeddings, then what each of the first decoder layers adds."""
        x = self.patch_embed(patches)
        x = (x + self.pos_embed(grids).to(x.device))[None]
        plan, rotation = within_frames(grids), patch_rotation(self.rope, grids, self.merge, x.device)
        *states, x = self.blocks.run(x, ops, plan, rotation, self.taps)
        mergers = [self.deepstack_merger_list[self.taps.index(depth)] for depth in sorted(set(self.taps))]
        tapped = [merger(state, ops) for merger, state in zip(mergers, states, strict=False)]
        merged = self.merger(x, ops)
        return torch.stack([merged, *(level.to(merged.device) for level in tapped)])
