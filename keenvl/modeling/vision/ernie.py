"""ERNIE's variable-resolution ViT, and the resampler that merges patches in space and then in time."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from keenvl.kernels.ops import Ops
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.vision.blocks import (
    BlockSpec,
    Grid,
    TowerBlock,
    TowerLinear,
    TowerMLP,
    axial_rope,
    patch_rotation,
    within_frames,
)
from keenvl.modeling.vision.stack import BlockStack


class ErnieTower(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_heads
        spec = BlockSpec(width, heads, config.intermediate_size, config.hidden_act, config.rms_norm_eps)
        self.merge = config.spatial_merge_size
        self.rope = axial_rope(config.rope_parameters["rope_theta"], width // heads)
        self.patch_embed = TowerLinear(config.in_channels * config.patch_size**2, width, bias=False)
        self.blocks = BlockStack(TowerBlock(spec) for _ in range(config.depth))
        self.ln = spec.norm()

    def forward(self, patches: Tensor, grids: list[Grid], ops: Ops) -> Tensor:
        x = self.patch_embed(patches)[None]
        plan, rotation = within_frames(grids), patch_rotation(self.rope, grids, self.merge, x.device)
        (x,) = self.blocks.run(x, ops, plan, rotation)
        return self.ln(x[0])


class NormedMLP(TowerMLP):
    def __init__(self, inputs: int, width: int, eps: float) -> None:
        super().__init__((inputs, width, width), "gelu")
        self.ln = nn.LayerNorm(width, eps)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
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

    def forward(self, patches: Tensor, grids: list[Grid], ops: Ops) -> Tensor:
        x = self.spatial_linear(patches.unflatten(0, (-1, self.merged_patches)).flatten(1), ops)
        sizes = [frames * rows * columns // self.merged_patches for frames, rows, columns in grids]
        pairs = []
        for clip, (frames, _, _) in zip(x.split(sizes), grids, strict=True):
            clip = clip.unflatten(0, (frames, -1))
            later = clip if frames == 1 else clip[1::2]  # a still picture is paired with itself
            pairs.append(torch.cat([clip[::2], later], dim=-1).flatten(0, 1))
        return self.after_norm(self.mlp(self.temporal_linear(torch.cat(pairs), ops)), ops)
