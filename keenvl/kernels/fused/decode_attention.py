"""One decode step's attention: QK norm, RoPE, the cache write, and attention over the filled part of the cache.

A few rows cannot fill a GPU, so each row's keys are split among programs and a second kernel merges their sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.attention import VERY_NEGATIVE, score_scale, softmax_step
from keenvl.kernels.fused.launch import (
    await_previous,
    blocks_of,
    dot_width,
    launch,
    limits,
    release_next,
    with_dense_heads,
)
from keenvl.kernels.fused.rotary import head_norm_arguments, load_rotated
from keenvl.kernels.operands import CacheTable, Norm, Rotation

MAX_SPLITS = 64


@triton.jit(do_not_specialize=["splits", "table_row"], do_not_specialize_on_alignment=["starts", "columns"])
def _partial_kernel(
    query, key, value, cos, sin, query_norm, key_norm, addresses, starts, columns, sums, levels,
    table_row, splits, query_stride, key_stride, value_stride, eps, scale,
    G: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, ADJACENT: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    split, kv_head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members = tl.arange(0, BLOCK_Q)  # the query heads that share this key-value head
    heads = kv_head * GROUP + members
    channels = tl.arange(0, BLOCK_D)[None, :]
    parts = (row * G * GROUP + heads) * splits + split
    await_previous(OVERLAP)

    start, column = tl.load(starts + row).to(tl.int32), tl.load(columns + row).to(tl.int32)
    keys = tl.multiple_of(tl.load(addresses + table_row + row).to(query.dtype), 16) + kv_head * D
    share = tl.cdiv(tl.cdiv(column + 1 - start, splits), BLOCK_N) * BLOCK_N
    first = start + split * share
    stop = tl.minimum(first + share, column + 1)
    if first >= stop:
        tl.store(levels + parts, float("-inf"), mask=members < GROUP)
        return

    cos, sin = cos + row * D, sin + row * D
    if stop == column + 1:  # only this program reads the new token, so it alone writes it
        one = tl.zeros((1, 1), tl.int32)
        source = key + row * key_stride + kv_head * D + one
        new_key = load_rotated(source, one == 0, cos, sin, key_norm, eps, D, BLOCK_D, ADJACENT)
        new_value = tl.load(value + row * value_stride + kv_head * D + channels, mask=channels < D)
        tl.store(keys + column * 2 * G * D + channels, new_key, mask=channels < D)
        tl.store(keys + (column * 2 + 1) * G * D + channels, new_value, mask=channels < D)
    sources = query + row * query_stride + heads[:, None] * D
    queries = load_rotated(sources, members[:, None] < GROUP, cos, sin, query_norm, eps, D, BLOCK_D, ADJACENT)
    queries = queries.to(query.dtype.element_ty)
    tl.debug_barrier()

    peak = tl.full((BLOCK_Q,), VERY_NEGATIVE, tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    summed = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    for block in range(first, stop, BLOCK_N):
        tokens = block + tl.arange(0, BLOCK_N)
        tile = keys + tokens[:, None] * (2 * G * D) + channels
        filled = (tokens[:, None] < stop) & (channels < D)
        scores = tl.dot(queries, tl.load(tile, mask=filled, other=0).T, input_precision="ieee")
        scores = tl.where(tokens[None, :] < stop, scores, float("-inf"))
        weights, fade, peak, total = softmax_step(scores, scale, peak, total)
        values = tl.load(tile + G * D, mask=filled, other=0)
        summed = tl.dot(weights.to(values.dtype), values, summed * fade, input_precision="ieee")

    tl.store(levels + parts, peak + tl.log2(total), mask=members < GROUP)
    stored = (members[:, None] < GROUP) & (channels < D)
    tl.store(sums + parts[:, None] * D + channels, summed / total[:, None], mask=stored)


@triton.jit(do_not_specialize=["splits"])
def _merge_kernel(
    sums, levels, out, splits, D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr
):  # fmt: skip
    release_next(OVERLAP)
    head = tl.program_id(0)
    lanes = tl.arange(0, BLOCK_S)[:, None]
    channels = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    parts = head * splits + lanes
    await_previous(OVERLAP)
    level = tl.load(levels + parts, mask=lanes < splits, other=float("-inf"))
    values = tl.load(sums + parts * D + channels[None, :], mask=(lanes < splits) & (channels[None, :] < D), other=0)
    weights = tl.exp2(level - tl.max(level))
    weighted = tl.where(level == float("-inf"), 0.0, weights * values)  # an idle split wrote no sum
    tl.store(out + head * D + channels, tl.sum(weighted, axis=0) / tl.sum(weights), mask=channels < D)


def decode_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rotation: Rotation,
    norms: tuple[Norm, Norm] | None,
    table: CacheTable,
    layer: int,
) -> Tensor:
    query, key, value = map(with_dense_heads, (query, key, value))
    rows, heads, width = query.shape
    kv_heads = key.shape[1]
    splits = min(MAX_SPLITS, blocks_of(2 * limits(query.device).processors, rows * kv_heads))
    sums = query.new_empty((rows, heads, splits, width), dtype=torch.float32)
    levels = query.new_empty((rows, heads, splits), dtype=torch.float32)
    query_norm, key_norm, eps = head_norm_arguments(norms)
    launch(
        _partial_kernel, (splits, kv_heads, rows),
        query, key, value, rotation.cos, rotation.sin, query_norm, key_norm, *table, sums, levels,
        layer * rows, splits, query.stride(0), key.stride(0), value.stride(0), eps, score_scale(width),
        kv_heads, heads // kv_heads, width, rotation.adjacent,
        dot_width(heads // kv_heads), dot_width(width), 128 // query.element_size(), num_stages=2,
    )  # fmt: skip
    out = query.new_empty(query.shape)
    launch(_merge_kernel, (rows * heads, blocks_of(width, 32)), sums, levels, out, splits, width, MAX_SPLITS, 32)
    return out
