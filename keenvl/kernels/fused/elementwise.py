"""Norms and activations, each in one pass over memory."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.intrinsics import rsqrt
from keenvl.kernels.fused.launch import (
    await_previous,
    blocks_of,
    launch,
    power_of_two,
    release_next,
    take_turn,
    with_dense_rows,
)
from keenvl.kernels.operands import Norm

# Activations of the form x * sigmoid(slope * x). PyTorch's GELUs are single kernels already.
SIGMOID_SLOPES = {"silu": 1.0, "quick_gelu": 1.702}


@triton.jit
def load_scale(weights, inside, OFFSET: tl.constexpr):
    """What a norm multiplies by, in float32."""
    scale = tl.load(weights, mask=inside, other=0).to(tl.float32)
    return scale + OFFSET if OFFSET != 0 else scale


@triton.jit
def rms_normed(values, scale, eps, H: tl.constexpr):
    return values * rsqrt(tl.sum(values * values) / H + eps) * scale


@triton.jit
def _rms_norm_kernel(
    x, weight, out, eps, H: tl.constexpr, BLOCK: tl.constexpr, OFFSET: tl.constexpr, OVERLAP: tl.constexpr
):  # fmt: skip
    take_turn(OVERLAP)
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * H + columns
    values = tl.load(x + offsets, mask=columns < H, other=0).to(tl.float32)
    scale = load_scale(weight + columns, columns < H, OFFSET)
    tl.store(out + offsets, rms_normed(values, scale, eps, H), mask=columns < H)


def _warps(block: int) -> int:
    return max(1, min(8, block // 512))


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    x, width = x.contiguous(), x.shape[-1]
    out = torch.empty_like(x, dtype=torch.promote_types(x.dtype, norm.weight.dtype))
    grid, block = (x.numel() // width,), power_of_two(width)
    launch(_rms_norm_kernel, grid, x, norm.weight, out, norm.eps, width, block, norm.offset, num_warps=_warps(block))
    return out


@triton.jit
def _add_normed_kernel(
    x, first, second, first_norm, second_norm, outer_norm, scalar, out, eps,
    H: tl.constexpr, BLOCK: tl.constexpr, OFFSET: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * H + columns, columns < H
    first_scale = load_scale(first_norm + columns, inside, OFFSET)
    factor = 1.0 if scalar is None else tl.load(scalar).to(tl.float32)
    if second is not None:
        second_scale = load_scale(second_norm + columns, inside, OFFSET)
        outer_scale = load_scale(outer_norm + columns, inside, OFFSET)
    await_previous(OVERLAP)
    residual = tl.load(x + offsets, mask=inside, other=0).to(tl.float32)
    added = tl.load(first + offsets, mask=inside, other=0).to(tl.float32)
    if second is not None:
        other = tl.load(second + offsets, mask=inside, other=0).to(tl.float32)
        added = rms_normed(added, first_scale, eps, H) + rms_normed(other, second_scale, eps, H)
        added = rms_normed(added, outer_scale, eps, H)
    else:
        added = rms_normed(added, first_scale, eps, H)
    tl.store(out + offsets, (residual + added) * factor, mask=inside)


def add_normed(x: Tensor, parts: Sequence[Tensor], norms: Sequence[Norm], scalar: Tensor | None) -> Tensor:
    """`(x + norm(part)) * scalar`. Two parts have a norm each, and their sum a third. All share eps and offset."""
    x, width = x.contiguous(), x.shape[-1]
    out, block, (_, eps, offset) = torch.empty_like(x), power_of_two(width), norms[0]
    added, weights = (*(it.contiguous() for it in parts), None)[:2], (*(it.weight for it in norms), None, None)[:3]
    tensors = x, *added, *weights, scalar, out
    launch(_add_normed_kernel, (x.numel() // width,), *tensors, eps, width, block, offset, num_warps=_warps(block))
    return out


@triton.jit
def _layer_norm_kernel(x, added, weight, bias, total, out, eps, H: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, inside = tl.program_id(0).to(tl.int64) * H + columns, columns < H
    values = tl.load(x + offsets, mask=inside, other=0).to(tl.float32)
    if added is not None:
        values += tl.load(added + offsets, mask=inside, other=0).to(tl.float32)
        tl.store(total + offsets, values, mask=inside)
    centred = tl.where(inside, values - tl.sum(values) / H, 0.0)
    scale = rsqrt(tl.sum(centred * centred) / H + eps) * tl.load(weight + columns, mask=inside, other=0)
    tl.store(out + offsets, centred * scale + tl.load(bias + columns, mask=inside, other=0), mask=inside)


def add_and_layer_norm(x: Tensor, added: Tensor | None, norm: Norm, bias: Tensor) -> tuple[Tensor, Tensor]:
    """`x + added`, and its layer norm. The two have one shape and dtype."""
    x, width = x.contiguous(), x.shape[-1]
    total, out, block = x if added is None else torch.empty_like(x), torch.empty_like(x), power_of_two(width)
    tensors = x, None if added is None else added.contiguous(), norm.weight, bias, total, out
    launch(_layer_norm_kernel, (x.numel() // width,), *tensors, norm.eps, width, block, num_warps=_warps(block))
    return total, out


@triton.jit
def _activation_kernel(
    x, factor, out, x_stride, factor_stride, slope, W: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):  # fmt: skip
    take_turn(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * x_stride + columns, mask=columns < W, other=0).to(tl.float32)
    values *= tl.sigmoid(slope * values)
    if factor is not None:
        values *= tl.load(factor + token * factor_stride + columns, mask=columns < W, other=0).to(tl.float32)
    tl.store(out + token * W + columns, values, mask=columns < W)


def activate(x: Tensor, activation: str, factor: Tensor | None, reuses: bool = False) -> Tensor:
    """The inputs may be column slices of a wider tensor. If it `reuses` `x`, the result may overwrite that."""
    if factor is not None and factor.shape != x.shape:
        x, factor = torch.broadcast_tensors(x, factor)
    out = x if reuses and x.is_contiguous() else torch.empty_like(x, memory_format=torch.contiguous_format)
    x = with_dense_rows(x.reshape(-1, width := x.shape[-1]))
    factor = None if factor is None else with_dense_rows(factor.reshape(-1, width))
    strides = x.stride(0), 0 if factor is None else factor.stride(0)
    grid = x.shape[0], blocks_of(width, 1024)
    launch(_activation_kernel, grid, x, factor, out, *strides, SIGMOID_SLOPES[activation], width, 1024)
    return out
