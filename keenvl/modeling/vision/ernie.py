"""ERNIE's variable-resolution ViT, and the resampler that merges patches in space and then in time."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import can_return_tuple

from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import REFERENCE
from keenvl.modeling.layers.norm import RMSNorm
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
from keenvl.modeling.vision.tower import Grid, PatchEmbedding, Tower, TowerLinear, TowerOutput, as_grids


class ErnieTower(Tower):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        width, heads, values = config.hidden_size, config.num_heads, config.in_channels * config.patch_size**2
        spec = BlockSpec(width, heads, config.intermediate_size, config.hidden_act, config.rms_norm_eps, BlockNames())
        self.spatial_merge_size = config.spatial_merge_size
        self.rope = axial_rope(config.rope_parameters["rope_theta"], width // heads)
        self.patch_embed = PatchEmbedding(TowerLinear(values, width, bias=False), (values,))
        self.blocks = BlockStack(TowerBlock(spec) for _ in range(config.depth))
        self.ln = spec.norm()

    @can_return_tuple
    def forward(self, hidden_states: Tensor, grid_thw: Tensor | list[Grid], **options: Any) -> TowerOutput:
        x, grids = self.patch_embed(hidden_states), as_grids(grid_thw)
        record = self.recording(len(self.blocks), options)
        plan, rotation = within_frames(grids), patch_rotation(self.rope, grids, self.spatial_merge_size, x.device)
        x = self.ln(*self.blocks.run(x, record, plan, rotation))
        return TowerOutput(last_hidden_state=x, **record.outputs(x))


class NormedMLP(TowerMLP):
    def __init__(self, inputs: int, width: int, eps: float) -> None:
        super().__init__((inputs, width, width), "gelu", ("fc1", "fc2"))
        self.ln = nn.LayerNorm(width, eps)

    def forward(self, x: Tensor, ops: Ops = REFERENCE) -> Tensor:
        return self.ln(super().forward(x, ops))


class Resampler(nn.Module):
    def __init__(self, vision: PreTrainedConfig, text: PreTrainedConfig) -> None:
        super().__init__()
        self.merged_patches = vision.spatial_merge_size**2
        width = vision.hidden_size * self.merged_patches
        self.spatial_linear = NormedMLP(width, width, vision.rms_norm_eps)
        self.temporal_linear = NormedMLP(2 * width, width, vision.rms_norm_eps)
        self.mlp = TowerLinear(width, text.hidden_size)
        self.after_norm = RMSNorm(text.hidden_size, text.rms_norm_eps)

    def forward(self, patches: Tensor, grid_thw: Tensor | list[Grid], ops: Ops = REFERENCE) -> Tensor:
        grids = as_grids(grid_thw)
        x = self.spatial_linear(patches.unflatten(0, (-1, self.merged_patches)).flatten(1), ops)
        sizes = [frames * rows * columns // self.merged_patches for frames, rows, columns in grids]
        pairs = []
        for clip, (frames, _, _) in zip(x.split(sizes), grids, strict=True):
            clip = clip.unflatten(0, (frames, -1))
            later = clip if frames == 1 else clip[1::2]  # a still picture is paired with itself
            pairs.append(torch.cat([clip[::2], later], dim=-1).flatten(0, 1))
        return self.after_norm(self.mlp(self.temporal_linear(torch.cat(pairs), ops)), ops)
