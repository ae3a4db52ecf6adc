"""Products with a block of 8-bit keys or values, for decoding, where widening them would take longer than reading them.

Keys are not widened at all: the queries become integers. Values are read as pairs of channels, because only 16-bit
words can be transposed on their way to the tensor cores. So even and odd channels are summed apart.
"""

import torch
import triton
import triton.language as tl

from keenvl.kernels.fused.assembly import byte_of_pairs
from keenvl.kernels.fused.intrinsics import HAS_ASSEMBLY, floor
from keenvl.kernels.fused.slots import scale_for_codes

_EVEN_BF16, _ODD_BF16, _EVEN_FP16, _ODD_FP16 = (
    tl.constexpr(byte_of_pairs(byte, dtype)) for dtype in (torch.bfloat16, torch.float16) for byte in (0, 1)
)
_FINE = tl.constexpr(254)  # the second integer's steps in one of the first


@triton.jit
def as_integers(queries):
    """Two int8 tiles that together hold 16 bits of each channel, and each row's unit."""
    wide = queries.to(tl.float32)
    unit = scale_for_codes(wide)
    wide *= 1 / tl.where(unit > 0, unit, 1.0)
    coarse = floor(wide + 0.5)
    return coarse.to(tl.int8), floor((wide - coarse) * _FINE + 0.5).to(tl.int8), unit * (1 / _FINE)


@triton.jit
def score_codes(integers, keys):
    coarse, fine, unit = integers
    return tl.dot(fine, keys.T, tl.dot(coarse, keys.T, out_dtype=tl.int32) * _FINE, out_dtype=tl.int32) * unit


@triton.jit
def _widened(pairs, BYTE: tl.constexpr, DTYPE: tl.constexpr):
    if not HAS_ASSEMBLY or tl.float32 == DTYPE:
        numbers = (pairs >> 8 * BYTE).to(tl.int8).to(DTYPE)
    elif tl.bfloat16 == DTYPE:
        numbers = tl.inline_asm_elementwise(_ODD_BF16 if BYTE else _EVEN_BF16, "=r,r", [pairs], tl.bfloat16, True, 2)
    else:
        numbers = tl.inline_asm_elementwise(_ODD_FP16 if BYTE else _EVEN_FP16, "=r,r", [pairs], tl.float16, True, 2)
    return numbers


@triton.jit
def add_codes(sums, fade, weights, pairs):
    """`sums * fade + weights @ codes`, for the even channels and the odd. `pairs` is int16 [n, D / 2]."""
    even = tl.dot(weights, _widened(pairs, 0, weights.dtype), sums[0] * fade, input_precision="ieee")
    return even, tl.dot(weights, _widened(pairs, 1, weights.dtype), sums[1] * fade, input_precision="ieee")
