"""A token's slot in a paged store, inside a kernel: its keys and then its values.

BYTES is None for a store of floats. For one of 8 bits (`keenvl.kernels.byte_cache`) it is the size of a slot.
Their codes go to the tensor cores, and the scales multiply the scores and the softmax's weights.
"""

import triton
import triton.language as tl

from keenvl.kernels.fused.intrinsics import floor, rsqrt
from keenvl.kernels.fused.rotary import channels_of

LIFT = tl.constexpr(128.0)  # keeps a softmax's weight times a value's scale within float16's range


@triton.jit
def store_of(addresses, layer, like, BYTES: tl.constexpr):
    return tl.multiple_of(tl.load(addresses + layer).to(like.dtype if BYTES is None else tl.pointer_type(tl.int8)), 16)


@triton.jit
def _scales_of(keys, head, G: tl.constexpr, D: tl.constexpr):
    """From pointers to the keys of head number `head`, those to its two scales."""
    return keys + ((2 * G - head) * D + 8 * head)


@triton.jit
def load_slot_scales(keys, head, live, G: tl.constexpr, D: tl.constexpr):
    """Both scales of each of `keys`, in one word."""
    return tl.load(_scales_of(keys, head, G, D).to(tl.pointer_type(tl.int64)), mask=live, other=0)


@triton.jit
def scale_of(scales, PART: tl.constexpr):
    """As a row: the keys' if PART is 0, and the values' if it is 1."""
    return (scales >> 32 * PART).to(tl.int32).to(tl.float32, bitcast=True)[None, :]


@triton.jit
def scale_for_codes(rows):
    """The sum keeps a NaN, which a maximum passes over."""
    return tl.max(tl.abs(rows), axis=1, keep_dims=True) * (1 / 127) + tl.sum(rows * 0, axis=1, keep_dims=True)


@triton.jit
def write_heads(keys, part, values, heads, G: tl.constexpr, D: tl.constexpr):
    """Write `values` [n, D or more] as the keys or values of `heads` [n, 1], whose keys lie at `keys`.

    Gives what was kept.
    """
    channels, targets = tl.arange(0, values.shape[1])[None, :], keys + part * G * D
    inside = (heads < G) & (channels < D)
    if targets.dtype.element_ty == tl.int8:
        wide = tl.where(inside, values.to(tl.float32), 0.0)
        scales = scale_for_codes(wide)
        codes = floor(wide / tl.where(scales > 0, scales, 1.0) + 0.5)
        tl.store(_scales_of(keys, heads, G, D).to(tl.pointer_type(tl.float32)) + part, scales, mask=heads < G)
        tl.store(targets + channels, codes.to(tl.int8), mask=inside)
        kept = codes * scales
    else:
        tl.store(targets + channels, values, mask=inside)
        kept = values.to(targets.dtype.element_ty).to(tl.float32)
    return kept


@triton.jit
def load_values(heads, live, norm, eps, D: tl.constexpr):
    """`heads` (pointers, [n, 1]) as float32 [n, D or more], normalised if there is a `norm`."""
    channels = channels_of(D)
    values = tl.load(heads + channels, mask=live & (channels < D), other=0).to(tl.float32)
    if norm is not None:
        scales = tl.load(norm + channels, mask=channels < D, other=0).to(tl.float32)
        values *= rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / D + eps) * scales
    return values
