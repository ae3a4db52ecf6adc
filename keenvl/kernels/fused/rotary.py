"""The per-head RMS norm and RoPE, fused."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.intrinsics import rsqrt
from keenvl.kernels.fused.launch import launch, with_dense_heads
from keenvl.kernels.operands import Norm, Rotation


@triton.jit
def channels_of(D: tl.constexpr):
    """[1, D or more], as wide as `tl.dot` needs."""
    return tl.arange(0, max(16, triton.next_power_of_2(D)))[None, :]


@triton.jit
def load_paired(heads, live, D: tl.constexpr, PAIRING: tl.constexpr):
    """`heads` (pointers, [rows, 1]) as float32 [rows, D or more], and the same with each channel's partner."""
    channels = channels_of(D)
    values = tl.load(heads + channels, mask=live & (channels < D), other=0).to(tl.float32)
    if PAIRING == 2:  # swapped in registers, since loading each partner would read two bytes at a time
        even, odd = values.reshape(values.shape[0], values.shape[1] // 2, 2).split()
        paired = tl.join(odd, even).reshape(values.shape[0], values.shape[1])
    else:
        place = channels if PAIRING == D else channels % PAIRING
        partners = tl.where(place < PAIRING // 2, channels + PAIRING // 2, channels - PAIRING // 2)
        if PAIRING % 16 == 0:  # the compiler cannot see that these runs allow 16-byte loads
            partners = tl.max_contiguous(tl.multiple_of(partners, (1, 8)), (1, 8))
        elif PAIRING % 8 == 0:
            partners = tl.max_contiguous(tl.multiple_of(partners, (1, 4)), (1, 4))
        paired = tl.load(heads + partners, mask=live & (channels < D), other=0).to(tl.float32)
    return values, paired


@triton.jit
def load_gains(norm, D: tl.constexpr, PAIRING: tl.constexpr, OFFSET: tl.constexpr):
    """What a norm, if there is one, multiplies each channel and its partner by."""
    own, other = 1.0, 1.0
    if norm is not None:
        own, other = load_paired(norm, True, D, PAIRING)
        own, other = own + OFFSET, other + OFFSET
    return own, other


@triton.jit
def load_turn(cos, sin, gains, D: tl.constexpr):
    """What a channel and its partner are multiplied by, the norm's `gains` included."""
    channels = channels_of(D)
    own = tl.load(cos + channels, mask=channels < D, other=0)
    return own * gains[0], tl.load(sin + channels, mask=channels < D, other=0) * gains[1]


@triton.jit
def turned(pair, turn, norm, eps, D: tl.constexpr):
    """No load moves ahead of a sum's barrier, so all have come first."""
    rotated = pair[0] * turn[0] + pair[1] * turn[1]
    if norm is not None:
        rotated *= rsqrt(tl.sum(pair[0] * pair[0], axis=1, keep_dims=True) / D + eps)
    return rotated


@triton.jit
def rotate_token(source, turn, norm, target, eps, HEADS: tl.constexpr, D: tl.constexpr, PAIRING: tl.constexpr):
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    rotated = turned(load_paired(source + heads * D, heads < HEADS, D, PAIRING), turn, norm, eps, D)
    channels = tl.arange(0, rotated.shape[1])[None, :]
    tl.store(target + heads * D + channels, rotated, mask=(heads < HEADS) & (channels < D))


@triton.jit
def _rotate_kernel(
    x, cos, sin, norm, out, x_stride, eps,
    HEADS: tl.constexpr, D: tl.constexpr, PAIRING: tl.constexpr, OFFSET: tl.constexpr
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    turn = load_turn(cos + token * D, sin + token * D, load_gains(norm, D, PAIRING, OFFSET), D)
    rotate_token(x + token * x_stride, turn, norm, out + token * HEADS * D, eps, HEADS, D, PAIRING)


def rotate(x: Tensor, rotation: Rotation, norm: Norm | None) -> Tensor:
    x, (tokens, heads, width) = with_dense_heads(x), x.shape
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    weight, eps, offset = norm or (None, 0.0, 0.0)
    tensors = x, rotation.cos, rotation.sin, weight, out
    launch(_rotate_kernel, (tokens,), *tensors, x.stride(0), eps, heads, width, rotation.pairing, offset)
    return out
