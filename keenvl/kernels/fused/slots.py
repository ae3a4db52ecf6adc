"""A token's slot in a paged store, inside a kernel: its keys and then its values.

BYTES is None for a store of floats. For one of 8 bits (`keenvl.kernels.byte_cache`) it is the size of a token's keys.
Their codes go to the tensor cores, and the scales multiply the scores and the softmax's weights.
"""

import triton
import triton.language as tl

from keenvl.kernels.fused.rotary import channels_of

LIFT = tl.constexpr(128.0)  # keeps a softmax's weight times a value's scale within float16's range


@triton.jit
def store_of(addresses, layer, like, BYTES: tl.constexpr):
    return tl.multiple_of(tl.load(addresses + layer).to(like.dtype if BYTES is None else tl.pointer_type(tl.int8)), 16)


@triton.jit
def scales_of(codes, head, G: tl.constexpr, D: tl.constexpr):
    """From pointers to the first code of head number `head`, those to its scale."""
    return (codes + ((G - head) * D + 4 * head)).to(tl.pointer_type(tl.float32))


@triton.jit
def write_heads(targets, values, heads, G: tl.constexpr, D: tl.constexpr):
    """Write `values` [n, D or more], the heads numbered `heads` [n, 1], at `targets` [n, 1]. Gives what was kept."""
    channels = tl.arange(0, values.shape[1])[None, :]
    inside = (heads < G) & (channels < D)
    if targets.dtype.element_ty == tl.int8:
        wide = tl.where(inside, values.to(tl.float32), 0.0)
        # The sum keeps a NaN, which a maximum passes over.
        scales = tl.max(tl.abs(wide), axis=1, keep_dims=True) * (1 / 127) + tl.sum(wide * 0, axis=1, keep_dims=True)
        codes = tl.floor(wide / tl.where(scales > 0, scales, 1.0) + 0.5)
        tl.store(scales_of(targets, heads, G, D), scales, mask=heads < G)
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
        values *= tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / D + eps) * scales
    return values
