"""Flash attention over packed spans of any length, for the towers and for a plain forward pass."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.intrinsics import exp2
from keenvl.kernels.fused.launch import blocks_of, dot_width, launch, limits, stages_that_fit, with_dense_heads
from keenvl.kernels.operands import AttentionPlan

# Finite, so that a row with no visible key yet gives no NaN.
VERY_NEGATIVE = tl.constexpr(-1.0e30)


def score_scale(head_width: int, scale: float | None = None) -> float:
    """The softmax scale, for exponentials in base 2."""
    return math.log2(math.e) * (scale or head_width**-0.5)


@triton.jit
def softmax_step(scores, scale, peak, total):
    """Fold a block of scores into a running softmax. `fade` rescales what was summed before."""
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
    weights = exp2(scores * scale - new_peak[:, None])
    fade = exp2(peak - new_peak)
    return weights, fade[:, None], new_peak, total * fade + tl.sum(weights, axis=1)


@triton.jit
def load_channels(
    tokens, live, FIRST: tl.constexpr, BLOCK: tl.constexpr, D: tl.constexpr, MASKED: tl.constexpr
):  # fmt: skip
    channels = FIRST + tl.arange(0, BLOCK)[None, :]
    if MASKED:
        tile = tl.load(tokens + channels, mask=live & (channels < D), other=0)
    elif FIRST + BLOCK > D:
        tile = tl.load(tokens + channels, mask=channels < D, other=0)
    else:
        tile = tl.load(tokens + channels)
    return tile


@triton.jit(do_not_specialize=["past"])
def _attention_kernel(
    query, key, value, out, spans, past, scale,
    query_row, query_token, key_row, key_token, value_row, value_token, out_row,
    Q: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    # A head is MAIN channels and TAIL more: the towers' widths of 72 and 80 run as 64 + 16, not as 128.
    head, span = tl.program_id(1), spans + 3 * tl.program_id(2)
    row, start, stop = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
    # The last queries of a causal span have the most keys, so they go first.
    first = tl.maximum(start, past) + (tl.num_programs(0) - 1 - tl.program_id(0)) * BLOCK_M
    if first >= stop:
        return

    columns = first + tl.arange(0, BLOCK_M)[:, None]
    tokens = (columns - past).to(tl.int64)
    queries = query + row * query_row + tokens * query_token + head * D
    q_main = load_channels(queries, columns < stop, 0, MAIN, D, True)
    sum_main = tl.zeros((BLOCK_M, MAIN), tl.float32)
    if TAIL > 0:
        q_tail = load_channels(queries, columns < stop, MAIN, TAIL, D, True)
        sum_tail = tl.zeros((BLOCK_M, TAIL), tl.float32)
    peak = tl.full((BLOCK_M,), VERY_NEGATIVE, tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)

    key += row * key_row + head // GROUP * D
    value += row * value_row + head // GROUP * D
    lanes = tl.arange(0, BLOCK_N)
    end = tl.minimum(first + BLOCK_M, stop) if CAUSAL else stop
    unmasked_end = start + ((first if CAUSAL else stop) - start) // BLOCK_N * BLOCK_N
    for masked in tl.static_range(2):
        for block in range(unmasked_end if masked else start, end if masked else unmasked_end, BLOCK_N):
            keys = key + tl.cast(block, tl.int64) * key_token + lanes[:, None] * key_token
            values = value + tl.cast(block, tl.int64) * value_token + lanes[:, None] * value_token
            live = block + lanes[:, None] < stop
            scores = tl.dot(q_main, load_channels(keys, live, 0, MAIN, D, masked).T, input_precision="ieee")
            if TAIL > 0:
                k_tail = load_channels(keys, live, MAIN, TAIL, D, masked)
                scores = tl.dot(q_tail, k_tail.T, scores, input_precision="ieee")
            if masked:
                visible = block + lanes[None, :] < stop
                if CAUSAL:
                    visible = visible & (block + lanes[None, :] <= columns)
                scores = tl.where(visible, scores, float("-inf"))
            weights, fade, peak, total = softmax_step(scores, scale, peak, total)
            weights = weights.to(q_main.dtype)
            v_main = load_channels(values, live, 0, MAIN, D, masked)
            sum_main = tl.dot(weights, v_main, sum_main * fade, input_precision="ieee")
            if TAIL > 0:
                v_tail = load_channels(values, live, MAIN, TAIL, D, masked)
                sum_tail = tl.dot(weights, v_tail, sum_tail * fade, input_precision="ieee")

    results = out + row * out_row + (tokens * Q + head) * D
    channels = tl.arange(0, MAIN)[None, :]
    tl.store(results + channels, sum_main / total[:, None], mask=(columns < stop) & (channels < D))
    if TAIL > 0:
        rest = MAIN + tl.arange(0, TAIL)[None, :]
        tl.store(results + rest, sum_tail / total[:, None], mask=(columns < stop) & (rest < D))


def keys_in_a_block(query: Tensor, padded_width: int) -> int:
    """64 up to heads of 128 in 16 bits, and fewer as keys grow, unless the card has shared memory to spare."""
    block_bytes = 2**15 if padded_width > 128 and limits(query.device).shared_bytes > 200 * 1024 else 2**14
    return max(16, block_bytes // (max(padded_width, 128) * query.element_size()))


def attention_tiles(query: Tensor, padded_width: int, warps: int) -> dict[str, int]:
    if query.dtype == torch.float32:  # no tensor cores
        side = 32 if padded_width <= 128 else 16
        return {"BLOCK_M": side, "BLOCK_N": side, "num_warps": 4, "num_stages": 1}
    rows, keys, token_bytes = 16 * warps, 64, 2 * padded_width
    if padded_width > 128:  # the sums must fit in registers, and a block of keys in shared memory
        rows, keys, warps = 16384 // padded_width, keys_in_a_block(query, padded_width), 4
    stages = stages_that_fit(query.device, 2 * keys * token_bytes, most=3, other_bytes=rows * token_bytes)
    return {"BLOCK_M": rows, "BLOCK_N": keys, "num_warps": warps, "num_stages": stages}


def attend(query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
    query, key, value = map(with_dense_heads, (query, key, value))
    rows, new, heads, width = query.shape
    past = key.shape[1] - new
    lengths = [max(0, stop - max(start, past)) for _, start, stop in plan.spans]
    out = query.new_empty(query.shape) if sum(lengths) == rows * new else query.new_zeros(query.shape)
    if not any(lengths):
        return out

    main = max(16, 1 << (width.bit_length() - 1))
    tail = dot_width(width - main) if width > main else 0
    tiles = attention_tiles(query, main + tail, warps=8)
    if main == 64 and query.element_size() == 2 and limits(query.device).overlaps:
        tiles["maxnreg"] = 128  # so that two programs share a processor: on an H100, a fifth faster at 72 and 80
    grid = blocks_of(max(lengths), tiles["BLOCK_M"]), heads, len(lengths)
    strides = *query.stride()[:2], *key.stride()[:2], *value.stride()[:2], out.stride(0)
    tensors = query, key, value, out, plan.table(query.device)
    shape = heads, heads // key.shape[2], width, plan.causal, main, tail
    launch(_attention_kernel, grid, *tensors, past, score_scale(width, plan.scale), *strides, *shape, **tiles)
    return out
