"""Attention of decoding sequences over their pages, with the QK norm, RoPE and the cache write.

A sequence cannot fill a GPU, so its keys are split among programs and a second kernel merges their sums. A draft's
queries share a program with its sequence's, so checking it reads no key again. A block of keys never crosses a page.

With few sequences, the time is that of the trips to memory that wait for each other. So all that the kernel before does
not write is fetched while that one ends, and the new token is never read back.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.attention import VERY_NEGATIVE, keys_in_a_block, softmax_step
from keenvl.kernels.fused.codes import add_codes, as_integers, score_codes
from keenvl.kernels.fused.intrinsics import exp2, log2
from keenvl.kernels.fused.launch import await_previous, blocks_of, dot_width, launch, limits, release_next
from keenvl.kernels.fused.rotary import channels_of, load_gains, load_paired, load_turn, turned
from keenvl.kernels.fused.slots import LIFT, load_slot_scales, load_values, scale_of, store_of, write_heads
from keenvl.kernels.operands import DRAFT_SPAN, PageTable

MAX_SPLITS = 64
_DRAFT_SUMS = 8192  # the queries' running sums that fit in a program's registers


@triton.jit
def _load_block(leading, visible, head, G: tl.constexpr, D: tl.constexpr, BYTES: tl.constexpr):
    """One head's keys and values from the slots that begin at `leading`, and their scales."""
    keys, channels = leading + tl.arange(0, visible.shape[0]) * (2 * G * D if BYTES is None else BYTES), channels_of(D)
    tile, filled = keys[:, None] + channels, visible[:, None] & (channels < D)
    if BYTES is None:
        block = tl.load(tile, mask=filled, other=0), tl.load(tile + G * D, mask=filled, other=0), 1.0
    else:
        pairs = tl.arange(0, channels.shape[1] // 2)[None, :]
        words = (leading + G * D).to(tl.pointer_type(tl.int16))
        if D % 16 == 0:  # which the cast forgets
            words = tl.multiple_of(words, 16)
        words += tl.arange(0, visible.shape[0])[:, None] * (BYTES // 2) + pairs
        scales = load_slot_scales(keys, head, visible, G, D)
        block = tl.load(tile, filled, other=0), tl.load(words, visible[:, None] & (pairs < D // 2), other=0), scales
    return block


@triton.jit
def _fold(
    state, queries, integers, block, columns, oldest, stop, own, scale, WINDOW: tl.constexpr, BYTES: tl.constexpr
):  # fmt: skip
    """The running softmax after a block of keys at `columns`. With drafts, `own` is each query's column."""
    peak, total, summed = state
    keys, values, scales = block
    if integers is None:
        scores = tl.dot(queries, keys.to(queries.dtype).T, input_precision="ieee")
    else:
        scores = score_codes(integers, keys)
    if BYTES is not None:
        scores *= scale_of(scales, 0)
    seen = ((columns < stop) & (columns >= oldest))[None, :]
    if own is not None:
        age = own[:, None] - columns[None, :]
        seen &= (age >= 0) & (age < WINDOW) if WINDOW else age >= 0
    weights, fade, peak, total = softmax_step(tl.where(seen, scores, float("-inf")), scale, peak, total)
    if BYTES is not None:
        summed = add_codes(summed, fade, (weights * (scale_of(scales, 1) * LIFT)).to(queries.dtype), values)
    else:
        summed = tl.dot(weights.to(queries.dtype), values, summed * fade, input_precision="ieee")
    return peak, total, summed


@triton.jit(do_not_specialize=["layer", "splits", "clears"])
def _partial_kernel(
    query, key, value, cos, sin, query_norm, key_norm, value_norm, addresses, layer,
    query_stride, key_stride, value_stride, eps,
    rows, pages, sums, lse, out, splits, clears, scale,
    G: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    BYTES: tl.constexpr, PAIRING: tl.constexpr, OFFSET: tl.constexpr,
    INTEGERS: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # Without `cos`, rows may have drafts: their queries are already rotated, and their keys stored.
    release_next(OVERLAP)
    split, kv_head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members = tl.arange(0, BLOCK_Q)  # the query heads that share this key-value head, for each token in turn
    channels, lanes = channels_of(D), tl.arange(0, BLOCK_N)
    SLOT: tl.constexpr = 2 * G * D if BYTES is None else BYTES

    length, store = tl.load(rows + 4 * row).to(tl.int32), store_of(addresses, layer, query, BYTES) + kv_head * D
    pages += tl.load(rows + 4 * row + 1)
    token, count = row, 1
    if cos is None:
        token = tl.load(rows + 4 * row + 2).to(tl.int32)
        count = tl.load(rows + 4 * row + 3).to(tl.int32) - token
        skipped, split = split // splits * BLOCK_Q, split % splits
        members += skipped
        if skipped >= count * GROUP:
            await_previous(OVERLAP)
            return
    live, places = members < count * GROUP, ((token + members // GROUP) * G + kv_head) * GROUP + members % GROUP
    parts, stored = places * splits + split, live[:, None] & (channels < D)
    oldest = tl.maximum(length - count + 1 - WINDOW, 0) if WINDOW else 0
    start, end, readers, has_new = oldest // BLOCK_N * BLOCK_N, length, splits, False
    if key is not None:  # the last program takes the new token, and no more unless it is alone
        end, readers, has_new = length - 1, tl.maximum(splits - 1, 1), (split == splits - 1) & (length > 0)
    share = tl.cdiv(tl.cdiv(tl.maximum(end - start, 0), readers), BLOCK_N) * BLOCK_N
    first = start + split * share
    stop = tl.minimum(first + share, end)
    if (first >= stop) & (has_new == 0):
        await_previous(OVERLAP)
        if splits > 1:
            tl.store(lse + parts, float("-inf"), mask=live)
        elif clears:
            tl.store(out + places[:, None] * D + channels, 0.0, mask=stored)
        return

    leading = store + (tl.load(pages + first // PAGE, mask=first < stop, other=0) + first % PAGE) * SLOT
    page = tl.load(pages + (first + BLOCK_N) // PAGE, mask=first + BLOCK_N < stop, other=0)
    if key is None and first + BLOCK_N > length - count:  # an earlier kernel of this step writes there
        await_previous(OVERLAP)
    early = _load_block(leading, (first + lanes < stop) & (first + lanes >= oldest), kv_head, G, D, BYTES)
    if cos is None:
        await_previous(OVERLAP)
        queries = tl.load(query + places[:, None] * D + channels, mask=stored, other=0)
    else:
        gains, head = load_gains(query_norm, D, PAIRING, OFFSET), kv_head + tl.zeros((1, 1), tl.int32)
        if key is not None:
            key_gains, last_page = load_gains(key_norm, D, PAIRING, OFFSET), tl.load(pages + end // PAGE, has_new, 0)
        await_previous(OVERLAP)
        turn = load_turn(cos + row * D, sin + row * D, gains, D)
        sources = query + row * query_stride + (kv_head * GROUP + members[:, None]) * D
        pair = load_paired(sources, live[:, None], D, PAIRING)
        if key is not None:
            key_turn = load_turn(cos + row * D, sin + row * D, key_gains, D)
            key_pair = load_paired(key + row * key_stride + head * D, has_new, D, PAIRING)
            new_value = load_values(value + row * value_stride + head * D, has_new, value_norm, eps, D)
        queries = turned(pair, turn, query_norm, eps, D).to(query.dtype.element_ty)

    peak = tl.full((BLOCK_Q,), VERY_NEGATIVE, tl.float32)
    total, summed = tl.zeros_like(peak), tl.zeros(queries.shape, tl.float32)
    if key is not None:  # noqa: SIM102 (the first is decided when compiling)
        if has_new:
            target = store + (last_page + end % PAGE) * SLOT + tl.zeros_like(head)
            new_key = write_heads(target, 0, turned(key_pair, key_turn, key_norm, eps, D), head, G, D)
            score = tl.sum(queries.to(tl.float32) * new_key, axis=1, keep_dims=True)
            weight, _, peak, total = softmax_step(score, scale, peak, total)
            summed += weight * write_heads(target, 1, new_value, head, G, D)
    if first < stop:
        so_far = summed if BYTES is None else (summed * LIFT).reshape(BLOCK_Q, summed.shape[1] // 2, 2).split()
        state, own = (peak, total, so_far), length - count + members // GROUP if cos is None else None
        integers = as_integers(queries) if INTEGERS else None
        state = _fold(state, queries, integers, early, first + lanes, oldest, stop, own, scale, WINDOW, BYTES)
        for column in range(first + BLOCK_N, stop, BLOCK_N):
            block = _load_block(store + (page + column % PAGE) * SLOT, column + lanes < stop, kv_head, G, D, BYTES)
            page = tl.load(pages + (column + BLOCK_N) // PAGE, mask=column + BLOCK_N < stop, other=0)
            state = _fold(state, queries, integers, block, column + lanes, oldest, stop, own, scale, WINDOW, BYTES)
        peak, total, so_far = state
        summed = so_far if BYTES is None else tl.interleave(so_far[0], so_far[1]) * (1 / LIFT)
    total = tl.where(total == 0, 1.0, total)  # a draft's early tokens may see none of the last split
    summed /= total[:, None]
    if splits > 1:
        tl.store(lse + parts, peak + log2(total), mask=live)
        tl.store(sums + parts[:, None] * D + channels, summed, mask=stored)
    else:
        tl.store(out + places[:, None] * D + channels, summed, mask=stored)


@triton.jit
def _merge(sums, lse, out, splits, is_real, clears, channels, D: tl.constexpr, BLOCK_S: tl.constexpr):
    """A token of padding gets zeros if `clears`. Otherwise its place in `out` is a prompt's."""
    lanes = tl.arange(0, BLOCK_S)[:, None]
    written = (lanes < splits) & is_real
    own_lse = tl.load(lse + lanes, mask=written, other=VERY_NEGATIVE)
    values = tl.load(sums + lanes * D + channels[None, :], mask=written & (channels[None, :] < D), other=0)
    weights = exp2(own_lse - tl.max(own_lse))
    weighted = tl.where(own_lse == float("-inf"), 0.0, weights * values)  # an idle split wrote no sum
    merged = tl.sum(weighted, axis=0) / tl.sum(weights)
    tl.store(out + channels, merged, mask=(channels < D) & (is_real | (clears > 0)))


@triton.jit(do_not_specialize=["row_count", "splits", "clears"])
def _merge_kernel(
    sums, lse, rows, out, row_count, splits, clears,
    Q: tl.constexpr, D: tl.constexpr, FEW: tl.constexpr, MOST: tl.constexpr, BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    # With FEW splits a program takes a whole head, and otherwise BLOCK_D channels of one.
    release_next(OVERLAP)
    head = tl.program_id(0)
    is_real = head // Q < tl.load(rows + 4 * row_count - 1)
    own = sums + head * splits * D, lse + head * splits, out + head * D, splits, is_real, clears
    await_previous(OVERLAP)
    if splits <= FEW:
        _merge(*own, tl.arange(0, triton.next_power_of_2(D)), D, FEW)
    else:
        _merge(*own, tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D), D, MOST)


class _Tile(NamedTuple):
    keys: int  # at most, in a block
    warps: int
    stages: int
    programs: int  # that a processor runs at once
    rounds: int  # of those in a large batch, so that the last ones leave little of the GPU idle


_TILE = _Tile(64, 4, 2, 3, 3)
_BYTES_TILE = _Tile(64, 2, 2, 4, 3)  # the best of four on an H100, but it holds only a few narrow heads
_FEW_SPLITS, _MERGED_CHANNELS = 8, 16


def attend_decoding(
    inputs: tuple[Any, ...], out: Tensor, table: PageTable, scale: float, constants: tuple[Any, ...]
) -> None:
    """Fill the rows of `out` that decode. The tuples are `_partial_kernel`'s arguments up to `eps`, and G to OFFSET."""
    (tokens, heads, width), (kv_heads, group, _, _, _, size, *_), rows = out.shape, constants, table.rows.shape[0]
    span, queries, clears = 1, dot_width(group), int(not table.tiles.shape[0])
    if table.has_drafts:
        span, queries = DRAFT_SPAN, max(16, min(dot_width(8 * group), _DRAFT_SUMS // dot_width(width)))
    tile = _BYTES_TILE if size is not None and queries * width * out.element_size() <= 4096 else _TILE
    at_once = tile.programs * limits(out.device).processors
    filling, evening = (blocks_of(rounds * at_once, rows * kv_heads) for rounds in (1, tile.rounds))
    splits = min(MAX_SPLITS - 1, max(filling, min(evening, _FEW_SPLITS - 1)))
    splits += splits > 1 and inputs[1] is not None  # for the new token
    integers = size is not None and out.element_size() == 2 and width > 16  # `tl.dot` takes 32 int8 or more
    merged = min(tokens, rows * span) if splits > 1 else 1
    sums = out.new_empty((merged, heads, splits, width), dtype=torch.float32)
    lse = out.new_empty((merged, heads, splits), dtype=torch.float32)
    launch(
        _partial_kernel, (splits * blocks_of(min(span, tokens) * group, queries), kv_heads, rows),
        *inputs, table.rows, table.pages, sums, lse, out, splits, clears, scale, *constants,
        integers, queries, min(keys_in_a_block(out, dot_width(width)), table.page_size, tile.keys),
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        launch(
            _merge_kernel, (merged * heads, 1 if splits <= _FEW_SPLITS else blocks_of(width, _MERGED_CHANNELS)),
            sums, lse, table.rows, out, rows, splits, clears,
            heads, width, _FEW_SPLITS, MAX_SPLITS, _MERGED_CHANNELS, num_warps=1,
        )  # fmt: skip
