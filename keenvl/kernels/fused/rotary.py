"""The per-head RMS norm, RoPE and the cache write, fused."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import launch, with_dense_heads
from keenvl.kernels.operands import Norm, Rotation


@triton.jit
def load_rotated(heads, live, cos, sin, norm, eps, D: tl.constexpr, BLOCK_D: tl.constexpr, ADJACENT: tl.constexpr):
    """Read one token's `heads` (pointers, [rows, 1]) as float32 [rows, BLOCK_D], normalised and rotated."""
    channels = tl.arange(0, BLOCK_D)[None, :]
    if ADJACENT:
        partners = channels ^ 1
    else:
        partners = tl.where(channels < D // 2, channels + D // 2, channels - D // 2)
        if D % 16 == 0:  # the compiler cannot see that these runs allow 16-byte loads
            partners = tl.max_contiguous(tl.multiple_of(partners, (1, 8)), (1, 8))
    inside = channels < D
    values = tl.load(heads + channels, mask=live & inside, other=0).to(tl.float32)
    paired = tl.load(heads + partners, mask=live & inside, other=0).to(tl.float32)
    if norm is not None:
        inverse = tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / D + eps)
        values *= inverse * tl.load(norm + channels, mask=inside, other=0).to(tl.float32)
        paired *= inverse * tl.load(norm + partners, mask=inside, other=0).to(tl.float32)
    cosines = tl.load(cos + channels, mask=inside, other=0)
    return values * cosines + paired * tl.load(sin + channels, mask=inside, other=0)


@triton.jit
def _rotate_token(source, cos, sin, norm, target, eps, HEADS: tl.constexpr, D: tl.constexpr, ADJACENT: tl.constexpr):
    BLOCK_D: tl.constexpr = triton.next_power_of_2(D)
    heads, channels = tl.arange(0, triton.next_power_of_2(HEADS))[:, None], tl.arange(0, BLOCK_D)[None, :]
    rotated = load_rotated(source + heads * D, heads < HEADS, cos, sin, norm, eps, D, BLOCK_D, ADJACENT)
    tl.store(target + heads * D + channels, rotated, mask=(heads < HEADS) & (channels < D))


@triton.jit
def _rotate_kernel(x, cos, sin, norm, out, x_stride, eps, HEADS: tl.constexpr, D: tl.constexpr, ADJACENT: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    cos, sin = cos + token * D, sin + token * D
    _rotate_token(x + token * x_stride, cos, sin, norm, out + token * HEADS * D, eps, HEADS, D, ADJACENT)


def rotate(x: Tensor, rotation: Rotation, norm: Norm | None) -> Tensor:
    x, (tokens, heads, width) = with_dense_heads(x), x.shape
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    weight, eps = norm or (None, 0.0)
    tensors = x, rotation.cos, rotation.sin, weight, out
    launch(_rotate_kernel, (tokens,), *tensors, x.stride(0), eps, heads, width, rotation.adjacent)
    return out


@triton.jit(do_not_specialize=["capacity", "past"])
def _rotate_into_kernel(
    query, key, value, cos, sin, query_norm, key_norm, out, cache, capacity, past,
    query_stride, key_stride, value_stride, eps,
    Q: tl.constexpr, G: tl.constexpr, D: tl.constexpr, ADJACENT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1).to(tl.int64)
    token = row * tl.num_programs(0) + tl.program_id(0)
    cos, sin, cache = cos + token * D, sin + token * D, cache + (row * capacity + past + tl.program_id(0)) * (2 * G * D)
    _rotate_token(query + token * query_stride, cos, sin, query_norm, out + token * Q * D, eps, Q, D, ADJACENT)
    _rotate_token(key + token * key_stride, cos, sin, key_norm, cache, eps, G, D, ADJACENT)
    lanes = tl.arange(0, triton.next_power_of_2(G * D))
    tl.store(cache + G * D + lanes, tl.load(value + token * value_stride + lanes, lanes < G * D), mask=lanes < G * D)


def head_norm_arguments(norms: tuple[Norm, Norm] | None) -> tuple[Tensor | None, Tensor | None, float]:
    """The query's and the key's weights, and the one epsilon that a kernel takes for both."""
    return (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0.0)


def rotate_into(
    cache: Tensor,
    past: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotation: Rotation,
    norms: tuple[Norm, Norm] | None,
) -> Tensor:
    """Write the rotated keys and the values after column `past` of a contiguous `cache` [B, capacity, 2, G, D].

    The heads are [B * T, heads, D], and the rotated queries are returned as [B, T, Q, D].
    """
    query, key, value = map(with_dense_heads, (query, key, value))
    (rows, capacity, _, kv_heads, width), (tokens, heads, _) = cache.shape, query.shape
    out = query.new_empty((rows, tokens // rows, heads, width))
    query_norm, key_norm, eps = head_norm_arguments(norms)
    launch(
        _rotate_into_kernel, (tokens // rows, rows),
        query, key, value, rotation.cos, rotation.sin, query_norm, key_norm, out, cache, capacity, past,
        query.stride(0), key.stride(0), value.stride(0), eps, heads, kv_heads, width, rotation.adjacent,
    )  # fmt: skip
    return out
