"""The per-head RMS norm and RoPE, fused."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.elementwise import load_scale
from keenvl.kernels.fused.launch import launch, with_dense_heads
from keenvl.kernels.operands import Norm, Rotation


@triton.jit
def load_rotated(
    heads, live, cos, sin, norm, eps, D: tl.constexpr, BLOCK_D: tl.constexpr, SPAN: tl.constexpr, OFFSET: tl.constexpr
):  # fmt: skip
    """Read one token's `heads` (pointers, [rows, 1]) as float32 [rows, BLOCK_D], normalised and rotated."""
    channels = tl.arange(0, BLOCK_D)[None, :]
    inside = channels < D
    values = tl.load(heads + channels, mask=live & inside, other=0).to(tl.float32)
    if norm is not None:
        inverse = tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / D + eps)
        values *= inverse * load_scale(norm + channels, inside, OFFSET)
    if SPAN == 2:  # swapped in registers, since loading each partner would read two bytes at a time
        even, odd = values.reshape(values.shape[0], BLOCK_D // 2, 2).split()
        paired = tl.join(odd, even).reshape(values.shape[0], BLOCK_D)
    else:
        place = channels if SPAN == D else channels % SPAN
        partners = tl.where(place < SPAN // 2, channels + SPAN // 2, channels - SPAN // 2)
        if SPAN % 16 == 0:  # the compiler cannot see that these runs allow 16-byte loads
            partners = tl.max_contiguous(tl.multiple_of(partners, (1, 8)), (1, 8))
        elif SPAN % 8 == 0:
            partners = tl.max_contiguous(tl.multiple_of(partners, (1, 4)), (1, 4))
        paired = tl.load(heads + partners, mask=live & inside, other=0).to(tl.float32)
        if norm is not None:
            paired *= inverse * load_scale(norm + partners, inside, OFFSET)
    cosines = tl.load(cos + channels, mask=inside, other=0)
    return values * cosines + paired * tl.load(sin + channels, mask=inside, other=0)


@triton.jit
def rotate_token(
    source, cos, sin, norm, target, eps, HEADS: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr, OFFSET: tl.constexpr
):  # fmt: skip
    BLOCK_D: tl.constexpr = triton.next_power_of_2(D)
    heads, channels = tl.arange(0, triton.next_power_of_2(HEADS))[:, None], tl.arange(0, BLOCK_D)[None, :]
    rotated = load_rotated(source + heads * D, heads < HEADS, cos, sin, norm, eps, D, BLOCK_D, SPAN, OFFSET)
    tl.store(target + heads * D + channels, rotated, mask=(heads < HEADS) & (channels < D))


@triton.jit
def _rotate_kernel(
    x, cos, sin, norm, out, x_stride, eps,
    HEADS: tl.constexpr, D: tl.constexpr, SPAN: tl.constexpr, OFFSET: tl.constexpr
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    cos, sin = cos + token * D, sin + token * D
    rotate_token(x + token * x_stride, cos, sin, norm, out + token * HEADS * D, eps, HEADS, D, SPAN, OFFSET)


def rotate(x: Tensor, rotation: Rotation, norm: Norm | None) -> Tensor:
    x, (tokens, heads, width) = with_dense_heads(x), x.shape
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    weight, eps, offset = norm or (None, 0.0, 0.0)
    tensors = x, rotation.cos, rotation.sin, weight, out
    launch(_rotate_kernel, (tokens,), *tensors, x.stride(0), eps, heads, width, rotation.pairing, offset)
    return out
