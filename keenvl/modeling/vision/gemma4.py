"""Gemma 4's tower: any shape of picture, in blocks with norms on both sides of each part, then pooled."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import can_return_tuple

from keenvl.configuration.description import RopeSpec, Unsupported, base_frequencies
from keenvl.kernels.operands import AttentionPlan, Rotation, upload
from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import ACTIVATIONS, REFERENCE
from keenvl.modeling.layers.context import is_bare
from keenvl.modeling.layers.norm import RMSNorm, WeightlessNorm, add_normed
from keenvl.modeling.layers.rope import rotation_for
from keenvl.modeling.vision.blocks import within_frames
from keenvl.modeling.vision.stack import BlockStack
from keenvl.modeling.vision.tower import Grid, Tower, TowerLinear, TowerOutput, in_merge_order

BOUNDS = {"input_min": -math.inf, "input_max": math.inf, "output_min": -math.inf, "output_max": math.inf}


def _raster(rows: int, columns: int) -> np.ndarray:
    """Each patch's column and row."""
    return np.indices((rows, columns)).reshape(2, -1).T[:, ::-1]


def shapes_of(pixels: Tensor, position_ids: Tensor | None, side: int) -> list[tuple[int, int]]:
    """The rows and columns of each of `pixels` [pictures, patches, values], whose padding has the position -1."""
    if position_ids is None or pixels.ndim != 3 or position_ids.shape != (*pixels.shape[:2], 2):
        raise ValueError("Pixel values must come with a position for each patch. Pass the processor's whole output.")
    shapes = []
    for positions in position_ids.cpu().numpy():
        (columns, rows), count = (positions.max(axis=0) + 1).tolist(), int((positions[:, 0] >= 0).sum())
        is_whole = count and count == rows * columns and not (rows % side or columns % side)
        if not is_whole or (positions[:count] != _raster(rows, columns)).any():
            raise ValueError(f"A picture's patches must come row by row, and its sides be multiples of {side} patches.")
        shapes.append((rows, columns))
    return shapes


class ClippedLinear(nn.Module):
    """The E sizes store the range that each layer's input and output had in training."""

    input_min: Tensor
    input_max: Tensor
    output_min: Tensor
    output_max: Tensor

    def __init__(self, config: PreTrainedConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear, self.clips = TowerLinear(inputs, outputs, bias=False), config.use_clipped_linears
        for name, bound in BOUNDS.items() if self.clips else ():
            self.register_buffer(name, torch.tensor(bound))

    def forward(self, x: Tensor) -> Tensor:
        if not self.clips:
            return self.linear(x)
        return self.linear(x.clamp(self.input_min, self.input_max)).clamp(self.output_min, self.output_max)


class NormedAttention(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        hidden, width, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        self.head_width = width
        self.q_proj = ClippedLinear(config, hidden, config.num_attention_heads * width)
        self.k_proj, self.v_proj = (ClippedLinear(config, hidden, config.num_key_value_heads * width) for _ in "kv")
        self.o_proj = ClippedLinear(config, config.num_attention_heads * width, hidden)
        self.q_norm, self.k_norm, self.v_norm = RMSNorm(width, eps), RMSNorm(width, eps), WeightlessNorm(eps)

    def forward(self, x: Tensor, ops: Ops, plan: AttentionPlan, rotation: Rotation) -> Tensor:
        """`x` is one row."""

        def rotated(heads: Tensor, norm: RMSNorm) -> Tensor:
            if is_bare(norm, RMSNorm):
                return ops.rotate(heads, rotation.on(x.device), norm.operand)[None]
            return ops.rotate(norm(heads, ops).to(heads.dtype), rotation.on(x.device))[None]

        projections = self.q_proj, self.k_proj, self.v_proj
        query, key, value = (it(x).reshape(x.shape[-2], -1, self.head_width) for it in projections)
        heads = rotated(query, self.q_norm), rotated(key, self.k_norm), self.v_norm(value, ops)[None]
        return self.o_proj(ops.attend(*heads, replace(plan, scale=1.0)).reshape(*x.shape[:-1], -1))


class ClippedMLP(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        hidden, width, self.activation = config.hidden_size, config.intermediate_size, config.hidden_activation
        if self.activation not in ACTIVATIONS:
            raise Unsupported(f"The tower's activation is {self.activation!r}, and keenvl has {list(ACTIVATIONS)}.")
        self.gate_proj, self.up_proj = ClippedLinear(config, hidden, width), ClippedLinear(config, hidden, width)
        self.down_proj = ClippedLinear(config, width, hidden)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return self.down_proj(ops.activate(self.gate_proj(x), self.activation, self.up_proj(x)))


class NormedBlock(GradientCheckpointingLayer):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.self_attn, self.mlp = NormedAttention(config), ClippedMLP(config)
        norms = [RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(4)]
        self.input_layernorm, self.post_attention_layernorm = norms[:2]
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norms[2:]

    def forward(self, x: Tensor, *, ops: Ops, plan: AttentionPlan, rotation: Rotation) -> Tensor:
        mixed = self.self_attn(self.input_layernorm(x, ops), ops, plan, rotation)
        x = add_normed(x, [(mixed, self.post_attention_layernorm)], ops)
        fed = self.mlp(self.pre_feedforward_layernorm(x, ops), ops)
        return add_normed(x, [(fed, self.post_feedforward_layernorm)], ops)


class PatchEmbedder(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.input_proj = TowerLinear(3 * config.patch_size**2, config.hidden_size, bias=False)
        self.position_embedding_table = nn.Parameter(torch.ones(2, config.position_embedding_size, config.hidden_size))

    def forward(self, patches: Tensor, positions: Tensor) -> Tensor:
        across, down = map(F.embedding, positions.unbind(1), self.position_embedding_table.unbind())
        return self.input_proj(2 * (patches - 0.5)) + (across + down)


class Gemma4Tower(Tower):
    std_bias: Tensor
    std_scale: Tensor

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        # Each half of a head turns by itself: the first with the column, and the second with the row.
        half = config.head_dim // 2
        frequencies = base_frequencies(config.rope_parameters["rope_theta"], half)
        self.rope = RopeSpec(frequencies * 2, (0,) * (half // 2) + (1,) * (half // 2), span=half)
        self.patch_embedder = PatchEmbedder(config)
        blocks = BlockStack(NormedBlock(config) for _ in range(config.num_hidden_layers))
        self.encoder: Any = nn.ModuleDict({"layers": blocks})
        if config.standardize:
            self.register_buffer("std_bias", torch.zeros(config.hidden_size))
            self.register_buffer("std_scale", torch.ones(config.hidden_size))

    @can_return_tuple
    def forward(self, pixel_values: Tensor, pixel_position_ids: Tensor | list[Grid], **options: Any) -> TowerOutput:
        """Gives [tokens, width]. With grids for positions, the patches lie end to end without padding."""
        side, grids = self.config.pooling_kernel_size, pixel_position_ids
        if isinstance(grids, Tensor):
            grids = [(1, *shape) for shape in shapes_of(pixel_values, grids, side)]
            pixel_values = torch.cat([it[: math.prod(grid)] for it, grid in zip(pixel_values, grids, strict=True)])
        shapes = [(rows, columns) for frames, rows, columns in grids for _ in range(frames)]
        if (longest := max(map(max, shapes))) > self.config.position_embedding_size:
            raise ValueError(
                f"A picture's side has {longest} patches, and at most {self.config.position_embedding_size} fit."
            )
        positions = upload(np.concatenate([_raster(*shape) for shape in shapes]), pixel_values.device)
        x, blocks = self.patch_embedder(pixel_values, positions), self.encoder.layers
        record = self.recording(len(blocks), options)
        [x] = blocks.run(x, record, within_frames(grids), rotation_for(self.rope, positions.to(x.device)))

        frames = zip(x.split(list(map(math.prod, shapes))), shapes, strict=True)
        squares = torch.cat([in_merge_order(frame.unflatten(0, shape), side) for frame, shape in frames])
        # In float32 until it is standardised, since the scaled values can overflow float16.
        pooled = squares.unflatten(0, (-1, side**2)).mean(1, dtype=torch.float32) * x.shape[-1] ** 0.5
        if self.config.standardize:
            pooled = (pooled - self.std_bias.to(pooled)) * self.std_scale.to(pooled)
        return TowerOutput(last_hidden_state=pooled.to(x.dtype), **record.outputs())


class Embedder(nn.Module):
    """From a tower's width to the decoder's."""

    def __init__(self, width: int, hidden: int, eps: float) -> None:
        super().__init__()
        self.embedding_projection = TowerLinear(width, hidden, bias=False)
        self.embedding_pre_projection_norm = WeightlessNorm(eps)

    def forward(self, inputs_embeds: Tensor, ops: Ops = REFERENCE) -> Tensor:
        return self.embedding_projection(self.embedding_pre_projection_norm(inputs_embeds, ops))
