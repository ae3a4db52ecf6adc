"""Attention over paged keys and values, with the QK norm, RoPE and the cache write.

Prompts take flash attention, a tile of queries at a time. A block of keys never crosses a page.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.byte_cache import heads_in
from keenvl.kernels.fused.attention import VERY_NEGATIVE, attention_tiles, load_channels, score_scale, softmax_step
from keenvl.kernels.fused.decode_attention import attend_decoding
from keenvl.kernels.fused.launch import await_previous, dot_width, launch, release_next, with_dense_heads
from keenvl.kernels.fused.rotary import load_gains, load_paired, load_turn, rotate_token, turned
from keenvl.kernels.fused.slots import LIFT, load_slot_scales, load_values, scale_of, store_of, write_heads
from keenvl.kernels.operands import QUERY_TILE, Norm, PageTable, Rotation


@triton.jit(do_not_specialize=["layer"])
def _rotate_into_kernel(
    query, key, value, cos, sin, query_norm, key_norm, value_norm, addresses, layer,
    query_stride, key_stride, value_stride, eps,
    slots, out, Q: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BYTES: tl.constexpr,
    PAIRING: tl.constexpr, OFFSET: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # A token's queries, keys and values have a program each.
    release_next(OVERLAP)
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    SLOT: tl.constexpr = 2 * G * D if BYTES is None else BYTES
    if part == 0:
        gains = load_gains(query_norm, D, PAIRING, OFFSET)
        await_previous(OVERLAP)
        turn = load_turn(cos + token * D, sin + token * D, gains, D)
        rotate_token(query + token * query_stride, turn, query_norm, out + token * Q * D, eps, Q, D, PAIRING)
    elif key is not None:
        slot, heads = tl.load(slots + token), tl.arange(0, triton.next_power_of_2(G))[:, None]
        targets = store_of(addresses, layer, query, BYTES) + slot * SLOT + heads * D
        key_gains = load_gains(key_norm, D, PAIRING, OFFSET)
        await_previous(OVERLAP)
        key_turn = load_turn(cos + token * D, sin + token * D, key_gains, D)
        if slot >= 0:
            if part == 1:
                new = turned(
                    load_paired(key + token * key_stride + heads * D, heads < G, D, PAIRING), key_turn, key_norm, eps, D
                )
            else:
                new = load_values(value + token * value_stride + heads * D, heads < G, value_norm, eps, D)
            write_heads(targets, part - 1, new, heads, G, D)


@triton.jit(do_not_specialize=["layer"])
def _prompt_kernel(
    out, addresses, layer, tiles, pages, ahead, scale,
    G: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    BYTES: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    # `out` holds the rotated queries, and each program replaces its own with their results.
    head, tile, skipped = tl.program_id(0), tiles + 4 * tl.program_id(1), tl.program_id(2) * BLOCK_M
    count = tl.minimum(tl.load(tile + 1).to(tl.int32) - skipped, BLOCK_M)
    if count <= 0:
        return
    SLOT: tl.constexpr = 2 * G * D if BYTES is None else BYTES
    first, members = tl.load(tile + 2).to(tl.int32) + skipped, tl.arange(0, BLOCK_M)[:, None]
    pages += tl.load(tile + 3)
    keys = store_of(addresses, layer, out, BYTES) + head // GROUP * D
    out += ((tl.load(tile) + skipped + members) * (G * GROUP) + head) * D
    queries = load_channels(out, members < count, 0, BLOCK_D, D, True)
    summed = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    peak = tl.full((BLOCK_M,), VERY_NEGATIVE, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)

    lanes, stop = tl.arange(0, BLOCK_N), first + count
    youngest = 0  # the least age of a key that a query sees
    if ahead is not None:
        youngest = -tl.load(ahead + tl.load(tile) + skipped + members, mask=members < count, other=0).to(tl.int32)
        stop = tl.max(tl.where(members < count, first + members - youngest, 0)) + 1
    start = tl.maximum(first + 1 - WINDOW, 0) // BLOCK_N * BLOCK_N if WINDOW else 0
    unmasked_end = start if WINDOW else first // BLOCK_N * BLOCK_N
    page = tl.load(pages + start // PAGE)  # read a block ahead, or it would take one of the keys' pipeline stages
    for masked in tl.static_range(2):
        for block in range(unmasked_end if masked else start, stop if masked else unmasked_end, BLOCK_N):
            leading = keys + (page + block % PAGE) * SLOT
            slots = leading + lanes[:, None] * SLOT
            page = tl.load(pages + (block + BLOCK_N) // PAGE, mask=block + BLOCK_N < stop, other=0)
            live = block + lanes[:, None] < stop
            tile_keys = load_channels(slots, live, 0, BLOCK_D, D, masked).to(queries.dtype)
            scores = tl.dot(queries, tile_keys.T, input_precision="ieee")
            if BYTES is not None:
                scales = load_slot_scales(leading + lanes * SLOT, head // GROUP, block + lanes < stop, G, D)
                scores *= scale_of(scales, 0)
            if masked:
                age = first + members - block - lanes[None, :]
                seen = (age >= youngest) & (age < WINDOW) if WINDOW else age >= youngest
                scores = tl.where(seen, scores, float("-inf"))
            weights, fade, peak, total = softmax_step(scores, scale, peak, total)
            if BYTES is not None:
                weights *= scale_of(scales, 1) * LIFT
            values = load_channels(slots + G * D, live, 0, BLOCK_D, D, masked).to(queries.dtype)
            summed = tl.dot(weights.to(values.dtype), values, summed * fade, input_precision="ieee")

    channels = tl.arange(0, BLOCK_D)[None, :]
    if BYTES is not None:
        total *= LIFT
    tl.store(out + channels, summed / total[:, None], mask=(members < count) & (channels < D))


def attend_paged(
    query: Tensor,
    new: tuple[Tensor, Tensor] | None,
    rotation: Rotation,
    norms: tuple[Norm, ...] | None,
    table: PageTable,
    layer: int,
    window: int | None = None,
    scale: float | None = None,
    ahead: Tensor | None = None,
) -> Tensor:
    store, (tokens, heads, width) = table.stores[layer], query.shape
    # The kernels take the address of a store of floats for a pointer of the queries' type.
    dtype, size = (query.dtype, store.shape[-1]) if store.dtype == torch.int8 else (store.dtype, None)
    given = [with_dense_heads(x if x.dtype == dtype else x.to(dtype)) for x in (query, *(new or ()))]
    strides = (*(x.stride(0) for x in given), 0, 0)[:3]
    norm_weights = (*(norm.weight for norm in norms or ()), None, None, None)[:3]
    eps, pairing = norms[0].eps if norms else 0.0, (rotation.pairing, norms[0].offset if norms else 0.0)
    inputs = *(*given, None, None)[:3], rotation.cos, rotation.sin, *norm_weights, table.addresses, layer, *strides, eps

    kv_heads, tiles = heads_in(store, width), table.tiles.shape[0]
    shape = kv_heads, heads // kv_heads, width, table.page_size, window or 0, size
    out, scale = given[0].new_empty(query.shape), score_scale(width, scale)
    if tiles or table.has_drafts:
        parts = tokens, len(given)
        launch(_rotate_into_kernel, parts, *inputs, table.slots, out, heads, kv_heads, width, size, *pairing)
    if tiles:
        blocks = attention_tiles(out, dot_width(width), warps=4)
        blocks["BLOCK_N"] = min(blocks["BLOCK_N"], table.page_size)
        grid, tensors = (heads, tiles, QUERY_TILE // blocks["BLOCK_M"]), (table.tiles, table.pages, ahead)
        launch(_prompt_kernel, grid, out, table.addresses, layer, *tensors, scale, *shape, dot_width(width), **blocks)
    if table.has_drafts:
        inputs = out, *[None] * 7, table.addresses, layer, 0, 0, 0, eps
    if table.rows.shape[0]:
        attend_decoding(inputs, out, table, scale, (*shape, *pairing))
    return out if out.dtype == query.dtype else out.to(query.dtype)
