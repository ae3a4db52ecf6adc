"""The transformer block that every tower is made of."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from keenvl.configuration.description import RopeSpec, Unsupported, base_frequencies
from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import AttentionPlan, Norm, Rotation, Span, upload
from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import ACTIVATIONS, REFERENCE
from keenvl.modeling.layers.context import is_bare
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.rope import rotation_for
from keenvl.modeling.vision.tower import Grid, TowerLinear


class LayerNorm(nn.LayerNorm):
    """Called like `RMSNorm`."""

    def forward(self, x: Tensor, ops: Ops | None = None) -> Tensor:
        return super().forward(x)


@dataclass(frozen=True)
class BlockNames:
    """What transformers calls a block's modules. The names also tell how the matrices are divided."""

    norms: tuple[str, str] = ("norm1", "norm2")
    attention: str = "attn"
    attention_layers: tuple[str, ...] = ("qkv", "proj")  # or the query's, the key's, the value's and the output's
    mlp: str = "mlp"
    mlp_layers: tuple[str, ...] = ("fc1", "fc2")  # or the gate, the up and the down projection


@dataclass(frozen=True)
class BlockSpec:
    hidden: int
    heads: int
    mlp_width: int
    activation: str
    eps: float
    names: BlockNames
    llama_style: bool = False  # RMS norms and no biases

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise Unsupported(f"The tower's hidden_act is {self.activation!r}, and keenvl has {list(ACTIVATIONS)}.")

    def norm(self) -> nn.Module:
        return (RMSNorm if self.llama_style else LayerNorm)(self.hidden, self.eps)


class TowerAttention(nn.Module):
    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self.heads, (*self.inputs, self.output) = spec.heads, spec.names.attention_layers
        for name in self.inputs:
            self.add_module(name, TowerLinear(spec.hidden, 3 * spec.hidden // len(self.inputs), not spec.llama_style))
        self.add_module(self.output, TowerLinear(spec.hidden, spec.hidden, not spec.llama_style))

    def forward(self, x: Tensor, ops: Ops, plan: AttentionPlan, rotation: Rotation | None) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            return heads if rotation is None else ops.rotate(heads.flatten(0, 1), rotation.on(x.device)).view_as(heads)

        shape = -1, x.shape[-2], 3 * self.heads // len(self.inputs), x.shape[-1] // self.heads
        projected = [getattr(self, name)(x).reshape(shape) for name in self.inputs]
        if len(projected) == 1:
            query_key, value = projected[0].split_with_sizes([2 * self.heads, self.heads], dim=2)
            query, key = rotated(query_key).chunk(2, dim=2)
        else:
            query, key, value = rotated(projected[0]), rotated(projected[1]), projected[2]
        return getattr(self, self.output)(ops.attend(query, key, value, plan).reshape(x.shape))


class TowerMLP(nn.Module):
    def __init__(self, widths: tuple[int, ...], activation: str, names: tuple[str, ...], bias: bool = True) -> None:
        super().__init__()
        self.activation, (*self.inputs, self.output) = activation, names
        for name in self.inputs:
            self.add_module(name, TowerLinear(widths[0], widths[1], bias))
        self.add_module(self.output, TowerLinear(widths[1], widths[2], bias))

    def forward(self, x: Tensor, ops: Ops = REFERENCE) -> Tensor:
        first, *factors = (getattr(self, name) for name in self.inputs)
        is_plain = ops.fuses and not factors and is_bare(first, TowerLinear, with_bias=True)
        if is_plain and self.activation == "gelu_pytorch_tanh" and x.is_cuda and x.dtype == first.weight.dtype:
            # cuBLAS applies this GELU as it writes the product.
            inner = torch._addmm_activation(first.bias, x.flatten(0, -2), first.weight.T, use_gelu=True)
            inner = inner.unflatten(0, x.shape[:-1])
        else:
            inner = ops.activate(first(x), self.activation, factors[0](x) if factors else None)
        return getattr(self, self.output)(inner)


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
        names, widths = spec.names, (spec.hidden, spec.mlp_width, spec.hidden)
        mlp = TowerMLP(widths, spec.activation, names.mlp_layers, not spec.llama_style)
        self.order = names.norms[0], names.attention, names.norms[1], names.mlp
        for name, module in zip(self.order, (spec.norm(), TowerAttention(spec), spec.norm(), mlp), strict=True):
            self.add_module(name, module)

    def forward(self, x: Tensor, *, ops: Ops, plan: AttentionPlan, rotation: Rotation | None = None) -> Tensor:
        first_norm, attention, second_norm, mlp = (getattr(self, name) for name in self.order)
        x, normed = _add_and_norm(x, None, first_norm, ops)
        x, normed = _add_and_norm(x, attention(normed, ops, plan, rotation), second_norm, ops)
        return x + mlp(normed, ops)


def within_frames(grids: list[Grid]) -> AttentionPlan:
    """All frames lie in one row, and each attends to itself alone: memory is linear in their number."""
    ends = accumulate((rows * columns for frames, rows, columns in grids for _ in range(frames)), initial=0)
    return AttentionPlan([Span(0, start, stop) for start, stop in pairwise(ends)], causal=False)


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
