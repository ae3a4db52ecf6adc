"""The transformer block that every tower is made of."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from keenvl.configuration.description import RopeSpec, base_frequencies
from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import AttentionPlan, Norm, Rotation, Span, upload
from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import ACTIVATIONS
from keenvl.modeling.layers.context import is_bare
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.rope import rotation_for

Grid = tuple[int, int, int]  # frames, rows, columns


class TowerLinear(nn.Module):
    """Not an `nn.Linear`, so that PEFT's "all-linear" and bitsandbytes pass the towers by."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return F.linear(x if x.dtype == weight.dtype else x.to(weight.dtype), weight, self.bias)

    def extra_repr(self) -> str:
        return f"a tower's layer, {self.weight.shape[1]} -> {self.weight.shape[0]}, bias={self.bias is not None}"


class LayerNorm(nn.LayerNorm):
    """Called like `RMSNorm`."""

    def forward(self, x: Tensor, ops: Ops | None = None) -> Tensor:
        return super().forward(x)


@dataclass(frozen=True)
class BlockSpec:
    hidden: int
    heads: int
    mlp_width: int
    activation: str
    eps: float
    llama_style: bool = False  # RMS norms, a gated MLP and no biases

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"The tower's hidden_act must be one of {list(ACTIVATIONS)}, not {self.activation!r}.")

    def norm(self) -> nn.Module:
        return (RMSNorm if self.llama_style else LayerNorm)(self.hidden, self.eps)


class TowerAttention(nn.Module):
    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.qkv = TowerLinear(spec.hidden, 3 * spec.hidden, bias=not spec.llama_style)
        self.proj = TowerLinear(spec.hidden, spec.hidden, bias=not spec.llama_style)

    def forward(self, x: Tensor, ops: Ops, plan: AttentionPlan, rotation: Rotation | None) -> Tensor:
        heads = self.qkv(x).view(*x.shape[:2], 3 * self.heads, -1)
        query_key, value = heads.split_with_sizes([2 * self.heads, self.heads], dim=2)
        if rotation is not None:
            query_key = ops.rotate(query_key.flatten(0, 1), rotation.on(x.device)).view_as(query_key)
        query, key = query_key.chunk(2, dim=2)
        return self.proj(ops.attend(query, key, value, plan).flatten(2))


class TowerMLP(nn.Module):
    def __init__(self, widths: tuple[int, int, int], activation: str, bias: bool = True, gated: bool = False) -> None:
        super().__init__()
        self.activation, self.gated = activation, gated
        self.fc1 = TowerLinear(widths[0], widths[1] * (2 if gated else 1), bias)
        self.fc2 = TowerLinear(widths[1], widths[2], bias)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        first: Any = self.fc1
        is_plain = ops.fuses and not self.gated and is_bare(first, TowerLinear, with_bias=True)
        if is_plain and self.activation == "gelu_pytorch_tanh" and x.is_cuda and x.dtype == first.weight.dtype:
            inner = torch._addmm_activation(first.bias, x.flatten(0, -2), first.weight.T, use_gelu=True)
            return self.fc2(inner.unflatten(0, x.shape[:-1]))  # cuBLAS applies this GELU as it writes the product
        x, factor = self.fc1(x).chunk(2, dim=-1) if self.gated else (self.fc1(x), None)
        return self.fc2(ops.activate(x, self.activation, factor))


def _add_and_norm(x: Tensor, added: Tensor | None, norm: Any, ops: Ops) -> tuple[Tensor, Tensor]:
    """The residual stream after `added`, and its norm."""
    is_alike = added is None or (added.shape, added.dtype) == (x.shape, x.dtype)
    if ops.fuses and is_alike and is_bare(norm, LayerNorm, with_bias=True) and norm.weight.dtype == x.dtype:
        return triton_ops().add_and_layer_norm(x, added, Norm(norm.weight, norm.eps), norm.bias)
    x = x if added is None else x + added
    return x, norm(x, ops)


class TowerBlock(GradientCheckpointingLayer):
    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        widths = spec.hidden, spec.mlp_width, spec.hidden
        self.norm1, self.attn = spec.norm(), TowerAttention(spec)
        self.norm2, self.mlp = spec.norm(), TowerMLP(widths, spec.activation, not spec.llama_style, spec.llama_style)

    def forward(self, x: Tensor, *, ops: Ops, plan: AttentionPlan, rotation: Rotation | None = None) -> Tensor:
        x, normed = _add_and_norm(x, None, self.norm1, ops)
        x, normed = _add_and_norm(x, self.attn(normed, ops, plan, rotation), self.norm2, ops)
        return x + self.mlp(normed, ops)


def within_frames(grids: list[Grid]) -> AttentionPlan:
    """All frames lie in one row, and each attends to itself alone: memory is linear in their number."""
    ends = accumulate((rows * columns for frames, rows, columns in grids for _ in range(frames)), initial=0)
    return AttentionPlan([Span(0, start, stop) for start, stop in pairwise(ends)], causal=False)


def in_merge_order(values: Tensor, merge: int) -> Tensor:
    """Flatten [rows, columns, C] so that each `merge` x `merge` square of patches is consecutive."""
    return values.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)


def cut_patches(pixels: Tensor, side: int) -> Tensor:
    """[..., channels, height, width] to [..., rows, columns, channels * side * side], as a convolution reads them."""
    return pixels.unfold(-2, side, side).unfold(-2, side, side).movedim(-5, -3).flatten(-3)


def patch_rotation(spec: RopeSpec, grids: list[Grid], merge: int, device: torch.device) -> Rotation:
    """RoPE by each patch's row and column, in merge order."""

    def coordinates(frames: int, rows: int, columns: int) -> np.ndarray:
        squares = np.indices((rows, columns)).reshape(2, rows // merge, merge, columns // merge, merge)
        return np.tile(squares.transpose(1, 3, 2, 4, 0).reshape(-1, 2), (frames, 1))

    return rotation_for(spec, upload(np.concatenate([coordinates(*grid) for grid in grids]), device))


def axial_rope(theta: float, head_width: int) -> RopeSpec:
    """Half of the frequencies follow the row, and the same ones again the column."""
    frequencies = base_frequencies(theta, head_width // 2)
    return RopeSpec(frequencies * 2, (0,) * len(frequencies) + (1,) * len(frequencies))
