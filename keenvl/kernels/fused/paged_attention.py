"""Attention over paged keys and values, with the QK norm, RoPE and the cache write.

A decoding sequence cannot fill a GPU, so its keys are split among programs and a second kernel merges their sums. A
draft's queries share a program with its sequence's, so checking it reads no key again. Prompts take flash attention, a
tile of queries at a time. A block of keys never crosses a page.

BYTES is None for a store of floats. For one of 8 bits (`keenvl.kernels.byte_cache`) it is the size of a token's keys.
Their codes go to the tensor cores, and the scales multiply the scores and the softmax's weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.byte_cache import heads_in
from keenvl.kernels.fused.attention import (
    VERY_NEGATIVE,
    attention_tiles,
    keys_in_a_block,
    load_channels,
    score_scale,
    softmax_step,
)
from keenvl.kernels.fused.elementwise import load_scale
from keenvl.kernels.fused.launch import (
    await_previous,
    blocks_of,
    dot_width,
    launch,
    limits,
    release_next,
    with_dense_heads,
)
from keenvl.kernels.fused.rotary import load_rotated, rotate_token
from keenvl.kernels.operands import DRAFT_SPAN, QUERY_TILE, Norm, PageTable, Rotation

MAX_SPLITS = 64
_LIFT = tl.constexpr(128.0)  # keeps a softmax's weight times a value's scale within float16's range
_DRAFT_SUMS = 8192  # the queries' running sums that fit in a program's registers


@triton.jit
def _store_of(addresses, layer, like, BYTES: tl.constexpr):
    return tl.multiple_of(tl.load(addresses + layer).to(like.dtype if BYTES is None else tl.pointer_type(tl.int8)), 16)


@triton.jit
def _scales_of(codes, head, G: tl.constexpr, D: tl.constexpr):
    """From pointers to the first code of head number `head`, those to its scale."""
    return (codes + ((G - head) * D + 4 * head)).to(tl.pointer_type(tl.float32))


@triton.jit
def _store_bytes(targets, values, heads, G: tl.constexpr, D: tl.constexpr):
    """Write `values` [n, BLOCK_D], which are the heads with the numbers `heads` [n, 1], at `targets` [n, 1]."""
    channels = tl.arange(0, values.shape[1])[None, :]
    inside = (heads < G) & (channels < D)
    wide = tl.where(inside, values.to(tl.float32), 0.0)
    # The sum keeps a NaN, which a maximum passes over.
    scales = tl.max(tl.abs(wide), axis=1, keep_dims=True) * (1 / 127) + tl.sum(wide * 0, axis=1, keep_dims=True)
    tl.store(_scales_of(targets, heads, G, D), scales, mask=heads < G)
    tl.store(targets + channels, tl.floor(wide / tl.where(scales > 0, scales, 1.0) + 0.5).to(tl.int8), mask=inside)


@triton.jit
def _scaled(scores, codes, head, live, G: tl.constexpr, D: tl.constexpr, FACTOR: tl.constexpr):
    """Each column of `scores` times FACTOR and the scale of its key or value, which begins at `codes` [N]."""
    return scores * (tl.load(_scales_of(codes, head, G, D), mask=live, other=0) * FACTOR)[None, :]


@triton.jit
def _normed(heads, norm, inside, eps, D: tl.constexpr):
    wide = tl.where(inside, heads.to(tl.float32), 0.0)
    return wide * tl.rsqrt(tl.sum(wide * wide, axis=1, keep_dims=True) / D + eps) * load_scale(norm, inside, 0)


@triton.jit(do_not_specialize=["layer", "splits", "clears"])
def _partial_kernel(
    query, key, value, cos, sin, query_norm, key_norm, value_norm, addresses, layer,
    query_stride, key_stride, value_stride, eps,
    rows, pages, sums, levels, out, splits, clears, scale,
    G: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    BYTES: tl.constexpr, SPAN: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # Without `cos`, rows may have drafts: their queries are already rotated, and their keys stored.
    release_next(OVERLAP)
    split, kv_head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members = tl.arange(0, BLOCK_Q)  # the query heads that share this key-value head, for each token in turn
    channels = tl.arange(0, BLOCK_D)[None, :]
    HALF: tl.constexpr = G * D if BYTES is None else BYTES
    SLOT: tl.constexpr = 2 * HALF

    # No kernel writes the page table, so it is read while the one before ends.
    length, keys = tl.load(rows + 4 * row).to(tl.int32), _store_of(addresses, layer, query, BYTES) + kv_head * D
    pages += tl.load(rows + 4 * row + 1)
    token, count = row, 1
    if cos is None:
        token = tl.load(rows + 4 * row + 2).to(tl.int32)
        count = tl.load(rows + 4 * row + 3).to(tl.int32) - token
        members, split = members + split // splits * BLOCK_Q, split % splits
        if tl.min(members) >= count * GROUP:
            await_previous(OVERLAP)
            return
    live, places = members < count * GROUP, ((token + members // GROUP) * G + kv_head) * GROUP + members % GROUP
    parts, stored = places * splits + split, live[:, None] & (channels < D)
    oldest = tl.maximum(length - count + 1 - WINDOW, 0) if WINDOW else 0
    start = oldest // BLOCK_N * BLOCK_N
    share = tl.cdiv(tl.cdiv(length - start, splits), BLOCK_N) * BLOCK_N
    first = start + split * share
    stop = tl.minimum(first + share, length)
    page = tl.load(pages + first // PAGE, mask=first < stop, other=0)
    newest = tl.load(pages + (length - 1) // PAGE, mask=first < stop, other=0) + (length - 1) % PAGE
    await_previous(OVERLAP)
    if first >= stop:
        if splits > 1:
            tl.store(levels + parts, float("-inf"), mask=live)
        elif clears:
            tl.store(out + places[:, None] * D + channels, 0.0, mask=stored)
        return

    if cos is not None:
        cos, sin = cos + row * D, sin + row * D
    if key is not None:  # noqa: SIM102 (the first is decided when compiling)
        if stop == length:  # only this program reads the new token, so it alone writes it
            one = tl.zeros((1, 1), tl.int32)
            source = key + row * key_stride + kv_head * D + one
            new_key = load_rotated(source, one == 0, cos, sin, key_norm, eps, D, BLOCK_D, SPAN, OFFSET)
            new_value = tl.load(value + row * value_stride + kv_head * D + channels, mask=channels < D)
            if value_norm is not None:
                new_value = _normed(new_value, value_norm + channels, channels < D, eps, D)
            if BYTES is None:
                tl.store(keys + newest * SLOT + channels, new_key, mask=channels < D)
                tl.store(keys + newest * SLOT + HALF + channels, new_value, mask=channels < D)
            else:
                _store_bytes(keys + newest * SLOT + one, new_key, kv_head + one, G, D)
                _store_bytes(keys + newest * SLOT + HALF + one, new_value, kv_head + one, G, D)
    if cos is None:
        queries = tl.load(query + places[:, None] * D + channels, mask=stored, other=0)
    else:
        sources = query + row * query_stride + (kv_head * GROUP + members[:, None]) * D
        queries = load_rotated(sources, live[:, None], cos, sin, query_norm, eps, D, BLOCK_D, SPAN, OFFSET)
        queries = queries.to(query.dtype.element_ty)
    tl.debug_barrier()

    peak = tl.full((BLOCK_Q,), VERY_NEGATIVE, tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    summed = tl.zeros((BLOCK_Q, BLOCK_D), tl.float32)
    lanes = tl.arange(0, BLOCK_N)
    for block in range(first, stop, BLOCK_N):
        leading = keys + (page + block % PAGE) * SLOT
        tile = leading + (lanes[:, None] * SLOT + channels)
        page = tl.load(pages + (block + BLOCK_N) // PAGE, mask=block + BLOCK_N < stop, other=0)
        visible = block + lanes < stop
        if WINDOW:
            visible &= block + lanes >= oldest
        filled = visible[:, None] & (channels < D)
        scores = tl.dot(queries, tl.load(tile, mask=filled, other=0).to(queries.dtype).T, input_precision="ieee")
        if BYTES is not None:
            scores = _scaled(scores, leading + lanes * SLOT, kv_head, visible, G, D, 1.0)
        seen = visible[None, :]
        if cos is None:
            age = (length - count + members // GROUP)[:, None] - (block + lanes)[None, :]
            seen &= (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
        scores = tl.where(seen, scores, float("-inf"))
        weights, fade, peak, total = softmax_step(scores, scale, peak, total)
        if BYTES is not None:
            weights = _scaled(weights, leading + HALF + lanes * SLOT, kv_head, visible, G, D, _LIFT)
        values = tl.load(tile + HALF, mask=filled, other=0).to(queries.dtype)
        summed = tl.dot(weights.to(values.dtype), values, summed * fade, input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)  # a draft's early tokens may see none of the last split
    summed /= (total if BYTES is None else total * _LIFT)[:, None]
    if splits > 1:
        tl.store(levels + parts, peak + tl.log2(total), mask=live)
        tl.store(sums + parts[:, None] * D + channels, summed, mask=stored)
    else:
        tl.store(out + places[:, None] * D + channels, summed, mask=stored)


@triton.jit(do_not_specialize=["row_count", "splits", "clears"])
def _merge_kernel(
    sums, levels, rows, out, row_count, splits, clears,
    Q: tl.constexpr, D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # A token of padding gets zeros if `clears`. Otherwise its place in `out` is a prompt's.
    release_next(OVERLAP)
    head = tl.program_id(0)
    lanes = tl.arange(0, BLOCK_S)[:, None]
    channels = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    parts, is_real = head * splits + lanes, head // Q < tl.load(rows + 4 * row_count - 1)
    await_previous(OVERLAP)
    if not is_real:
        tl.store(out + head * D + channels, 0.0, mask=(channels < D) & (clears > 0))
        return
    level = tl.load(levels + parts, mask=lanes < splits, other=float("-inf"))
    values = tl.load(sums + parts * D + channels[None, :], mask=(lanes < splits) & (channels[None, :] < D), other=0)
    weights = tl.exp2(level - tl.max(level))
    weighted = tl.where(level == float("-inf"), 0.0, weights * values)  # an idle split wrote no sum
    tl.store(out + head * D + channels, tl.sum(weighted, axis=0) / tl.sum(weights), mask=channels < D)


@triton.jit(do_not_specialize=["layer"])
def _rotate_into_kernel(
    query, key, value, cos, sin, query_norm, key_norm, value_norm, addresses, layer,
    query_stride, key_stride, value_stride, eps,
    slots, out, Q: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BYTES: tl.constexpr,
    SPAN: tl.constexpr, OFFSET: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    cos, sin = cos + token * D, sin + token * D
    slot, store = tl.load(slots + token), _store_of(addresses, layer, query, BYTES)
    await_previous(OVERLAP)
    rotate_token(query + token * query_stride, cos, sin, query_norm, out + token * Q * D, eps, Q, D, SPAN, OFFSET)
    if key is not None and BYTES is not None:
        if slot >= 0:
            BLOCK_D: tl.constexpr = triton.next_power_of_2(D)
            heads, channels = tl.arange(0, triton.next_power_of_2(G))[:, None], tl.arange(0, BLOCK_D)[None, :]
            targets, inside = store + slot * (2 * BYTES) + heads * D, (heads < G) & (channels < D)
            sources = key + token * key_stride + heads * D
            keys = load_rotated(sources, heads < G, cos, sin, key_norm, eps, D, BLOCK_D, SPAN, OFFSET)
            _store_bytes(targets, keys, heads, G, D)
            values = tl.load(value + token * value_stride + heads * D + channels, mask=inside, other=0)
            if value_norm is not None:
                values = _normed(values, value_norm + channels, channels < D, eps, D)
            _store_bytes(targets + BYTES, values, heads, G, D)
    elif key is not None:  # noqa: SIM102 (the first is decided when compiling)
        if slot >= 0:
            target, lanes = store + slot * (2 * G * D), tl.arange(0, triton.next_power_of_2(G * D))
            rotate_token(key + token * key_stride, cos, sin, key_norm, target, eps, G, D, SPAN, OFFSET)
            if value_norm is None:
                values = tl.load(value + token * value_stride + lanes, mask=lanes < G * D)
                tl.store(target + G * D + lanes, values, mask=lanes < G * D)
            else:
                channels = tl.arange(0, triton.next_power_of_2(D))[None, :]
                places = tl.arange(0, triton.next_power_of_2(G))[:, None] * D + channels
                inside = (places < G * D) & (channels < D)
                heads = tl.load(value + token * value_stride + places, mask=inside, other=0)
                tl.store(
                    target + G * D + places, _normed(heads, value_norm + channels, channels < D, eps, D), mask=inside
                )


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
    HALF: tl.constexpr = G * D if BYTES is None else BYTES
    SLOT: tl.constexpr = 2 * HALF
    first, members = tl.load(tile + 2).to(tl.int32) + skipped, tl.arange(0, BLOCK_M)[:, None]
    pages += tl.load(tile + 3)
    keys = _store_of(addresses, layer, out, BYTES) + head // GROUP * D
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
                scores = _scaled(scores, leading + lanes * SLOT, head // GROUP, block + lanes < stop, G, D, 1.0)
            if masked:
                age = first + members - block - lanes[None, :]
                seen = (age >= youngest) & (age < WINDOW) if WINDOW else age >= youngest
                scores = tl.where(seen, scores, float("-inf"))
            weights, fade, peak, total = softmax_step(scores, scale, peak, total)
            if BYTES is not None:
                firsts = leading + HALF + lanes * SLOT
                weights = _scaled(weights, firsts, head // GROUP, block + lanes < stop, G, D, _LIFT)
            values = load_channels(slots + HALF, live, 0, BLOCK_D, D, masked).to(queries.dtype)
            summed = tl.dot(weights.to(values.dtype), values, summed * fade, input_precision="ieee")

    channels = tl.arange(0, BLOCK_D)[None, :]
    if BYTES is not None:
        total *= _LIFT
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

    kv_heads, rows, tiles = heads_in(store, width), table.rows.shape[0], table.tiles.shape[0]
    shape = kv_heads, heads // kv_heads, width, table.page_size, window or 0, size
    out, scale = given[0].new_empty(query.shape), score_scale(width, scale)
    if tiles or table.has_drafts:
        launch(_rotate_into_kernel, (tokens,), *inputs, table.slots, out, heads, kv_heads, width, size, *pairing)
    if tiles:
        blocks = attention_tiles(out, dot_width(width), warps=4)
        blocks["BLOCK_N"] = min(blocks["BLOCK_N"], table.page_size)
        grid, tensors = (heads, tiles, QUERY_TILE // blocks["BLOCK_M"]), (table.tiles, table.pages, ahead)
        launch(_prompt_kernel, grid, out, table.addresses, layer, *tensors, scale, *shape, dot_width(width), **blocks)
    if rows:
        splits = min(MAX_SPLITS, blocks_of(2 * limits(out.device).processors, rows * kv_heads))
        group, span, clears = heads // kv_heads, 1, int(not tiles)
        queries = dot_width(group)
        if table.has_drafts:
            inputs = out, *[None] * 7, table.addresses, layer, 0, 0, 0, eps
            span, queries = DRAFT_SPAN, max(16, min(dot_width(8 * group), _DRAFT_SUMS // dot_width(width)))
        merged = min(tokens, rows * span) if splits > 1 else 1
        sums = out.new_empty((merged, heads, splits, width), dtype=torch.float32)
        levels = out.new_empty((merged, heads, splits), dtype=torch.float32)
        launch(
            _partial_kernel, (splits * blocks_of(min(span, tokens) * group, queries), kv_heads, rows),
            *inputs, table.rows, table.pages, sums, levels, out, splits, clears, scale, *shape, *pairing,
            queries, dot_width(width), min(keys_in_a_block(out, dot_width(width)), table.page_size),
            num_stages=2 if size is None else 3,  # as many bytes in flight
        )  # fmt: skip
        if splits > 1:
            grid = merged * heads, blocks_of(width, 32), 1
            launch(
                _merge_kernel, grid, sums, levels, table.rows, out, rows, splits, clears, heads, width, MAX_SPLITS, 32
            )
    return out if out.dtype == query.dtype else out.to(query.dtype)
