"""Picking each token's experts, and sorting the picks by expert."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import (
    await_previous,
    blocks_of,
    dot_width,
    launch,
    power_of_two,
    release_next,
    take_turn,
)
from keenvl.kernels.operands import Routing

_SORTED_BLOCKS, _SORTING_WARPS = (256, 4096), 8  # the best of five settings on an H100


@triton.jit(do_not_specialize=["tokens"])
def _score_kernel(
    x, weight, out, tokens,
    H: tl.constexpr, E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    experts, lanes = tl.program_id(1) * BLOCK_E + tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_E), tl.float32)
    for start in range(0, H, BLOCK_K):
        inside = lanes < (BLOCK_K if H % BLOCK_K == 0 else H - start)
        values = tl.load(x + rows * H + start + lanes[None, :], mask=(rows < tokens) & inside[None, :], other=0)
        rest = tl.load(weight + experts * H + start + lanes[:, None], mask=(experts < E) & inside[:, None], other=0)
        # A float32 weight is exactly the sum of three in bfloat16, which the tensor cores take.
        for _ in tl.static_range(3 if weight.dtype.element_ty == tl.float32 else 1):
            part = rest.to(values.dtype)
            total = tl.dot(values, part, total, input_precision="ieee")
            rest -= part.to(rest.dtype)
    tl.store(out + rows * E + experts, total, mask=(rows < tokens) & (experts < E))


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in float32, for `x` in the weight's dtype, or else in bfloat16."""
    (tokens, width), count = x.shape, weight.shape[0]
    out, step = x.new_empty((tokens, count), dtype=torch.float32), min(dot_width(width), 512 // weight.element_size())
    grid = blocks_of(tokens, 32), blocks_of(count, 16)
    launch(_score_kernel, grid, x, weight, out, tokens, width, count, 32, 16, step, num_warps=2, num_stages=4)
    return out


@triton.jit
def _route_kernel(
    logits, bias, members, second_logits, second_bias, in_second, gains, ids, weights, floor, SCALE: tl.constexpr,
    E: tl.constexpr, K: tl.constexpr, BLOCK_E: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, BLOCK_E)
    first_id = 0
    if in_second is not None:
        await_previous(OVERLAP)
        if tl.load(in_second + token):
            logits, first_id = second_logits, E
            if bias is not None:
                bias = second_bias
    offset = tl.zeros((BLOCK_E,), tl.float32)
    if bias is not None:
        offset = tl.load(bias + experts, mask=experts < E, other=0).to(tl.float32)
    if gains is not None:
        gain = tl.load(gains + experts, mask=experts < E, other=0).to(tl.float32)
    await_previous(OVERLAP)
    values = tl.load(logits + token * E + experts, mask=experts < E, other=float("-inf"))
    if SCALE != 1:
        values *= SCALE
    probabilities = tl.exp(values - tl.max(values))
    probabilities /= tl.sum(probabilities)

    # The K best in turn. Ties go to the lower id and NaN ranks last, so that exactly K valid ids are written whatever
    # the input. Scores become integers in the same order, of which a warp finds the largest in one instruction.
    scores = probabilities + offset
    bits = tl.where((experts < E) & (scores == scores), scores, float("-inf")).to(tl.int32, bitcast=True)
    keys, ranks = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), tl.full((BLOCK_E,), K, tl.int32)
    for rank in range(K):
        is_next = experts == tl.min(tl.where(keys == tl.max(keys), experts, E))
        keys, ranks = tl.where(is_next, -0x7FFFFFFF, keys), tl.where(is_next, rank, ranks)
    picked = ranks < K
    shares = probabilities / tl.maximum(tl.sum(tl.where(picked, probabilities, 0.0)), floor)
    if gains is not None:
        shares *= gain
    if members is not None:
        member = tl.load(members + token)
        experts, shares = tl.where(member, experts, E), tl.where(member, shares, 0.0)
    tl.store(ids + token * K + ranks, first_id + experts, mask=picked)
    tl.store(weights + token * K + ranks, shares, mask=picked)


def _route(logits: Tensor, *others: Tensor | None, top_k: int, floor: float, scale: float = 1.0) -> Routing:
    tokens, count = logits.shape
    routing = Routing(logits.new_empty((tokens, top_k), dtype=torch.int64), logits.new_empty((tokens, top_k)))
    shape = scale, count, top_k, power_of_two(count)
    launch(_route_kernel, (tokens,), logits, *others, *routing, floor, *shape, num_warps=1)
    return routing


def route(logits: Tensor, bias: Tensor | None, top_k: int, floor: float, members: Tensor | None) -> Routing:
    return _route(logits, bias, members, None, None, None, None, top_k=top_k, floor=floor)


def route_scaled(logits: Tensor, scale: float, top_k: int, gains: Tensor) -> Routing:
    """Route by `logits * scale`, and multiply each pick's weight by its expert's gain."""
    return _route(logits, *[None] * 5, gains, top_k=top_k, floor=0.0, scale=scale)


def route_groups(
    scores: Sequence[tuple[Tensor, Tensor | None]], top_k: int, floor: float, in_second: Tensor | None
) -> Routing:
    """Route each token within its own of one or two groups, given their logits and biases.

    The second group's ids follow the first's.
    """
    first, second, *_ = *scores, (None, None)
    return _route(*first, None, *second, in_second, None, top_k=top_k, floor=floor)


@triton.jit
def _gather_own(ids, order, counts, picks, BLOCK: tl.constexpr):
    expert = tl.program_id(0)
    lanes = tl.arange(0, BLOCK)
    lower = tl.zeros((BLOCK,), tl.int32)
    for block in range(0, picks, BLOCK):
        lower += (tl.load(ids + block + lanes, mask=block + lanes < picks, other=expert) < expert).to(tl.int32)
    first = tl.sum(lower)
    cursor = first
    for block in range(0, picks, BLOCK):
        mine = tl.load(ids + block + lanes, mask=block + lanes < picks, other=-1) == expert
        tl.store(order + cursor + tl.cumsum(mine.to(tl.int32), axis=0) - 1, block + lanes, mask=mine)
        cursor += tl.sum(mine.to(tl.int32))
    tl.store(counts + expert, cursor - first)


@triton.jit(do_not_specialize=["picks"])
def _sort_kernel(ids, order, counts, picks, FEW: tl.constexpr, MANY: tl.constexpr, OVERLAP: tl.constexpr):
    # Each block waits for its sums, so many picks go in few blocks.
    take_turn(OVERLAP)
    if picks <= 2 * FEW:
        _gather_own(ids, order, counts, picks, FEW)
    else:
        _gather_own(ids, order, counts, picks, MANY)


class Picks(NamedTuple):
    order: Tensor  # flat indices into the routing's ids, ordered by expert; other groups' picks are left out
    counts: Tensor  # [E]


def sort_picks(ids: Tensor, experts: int) -> Picks:
    order, counts = ids.new_empty(ids.numel(), dtype=torch.int32), ids.new_empty(experts, dtype=torch.int32)
    launch(_sort_kernel, (experts,), ids, order, counts, ids.numel(), *_SORTED_BLOCKS, num_warps=_SORTING_WARPS)
    return Picks(order, counts)


@triton.jit
def _route_backward_kernel(
    ids, shares, d_shares, d_logits, E: tl.constexpr, K: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr
):  # fmt: skip
    # The shares are a softmax over the picked logits alone, so no other logit has a gradient.
    token = tl.program_id(0).to(tl.int64)
    slots, experts = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_E)
    picked = tl.load(ids + token * K + slots, mask=slots < K, other=E)
    share = tl.load(shares + token * K + slots, mask=slots < K, other=0)
    incoming = tl.load(d_shares + token * K + slots, mask=slots < K, other=0).to(tl.float32)
    outgoing = share * (incoming - tl.sum(share * incoming))
    spread = tl.sum(tl.where(picked[:, None] == experts[None, :], outgoing[:, None], 0.0), axis=0)
    tl.store(d_logits + token * E + experts, spread, mask=experts < E)


def route_backward(routing: Routing, d_shares: Tensor, experts: int) -> Tensor:
    tokens, top_k = routing.ids.shape
    d_logits, blocks = routing.weights.new_empty((tokens, experts)), (power_of_two(experts), power_of_two(top_k))
    launch(_route_backward_kernel, (tokens,), *routing, d_shares, d_logits, experts, top_k, *blocks, num_warps=1)
    return d_logits
