"""Projections and MLPs for a few tokens, where the whole cost is reading the weights once.

The norm before a projection and the residual after it are fused in. A program handles a few weight rows for one
token; neighbouring programs take the same rows for the other tokens, and so find them in the L2 cache.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import await_previous, launch, power_of_two, release_next
from keenvl.kernels.operands import DenseWeights, ExpertWeights, Norm, Routing


@triton.jit
def _accumulate(total, rows, x, norm, factor, IN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Add `rows * x * norm * factor` to `total` [rows, BLOCK]. The first weights are fetched before `x` is ready."""
    for start in tl.static_range(0, IN, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        weights = tl.load(rows + columns, mask=columns < IN, other=0)
        if start == 0:
            await_previous(OVERLAP)
        values = tl.load(x + columns, mask=columns < IN, other=0).to(tl.float32) * factor
        if norm is not None:
            values *= tl.load(norm + columns, mask=columns < IN, other=0).to(tl.float32)
        total += weights.to(tl.float32) * values
    return total


@triton.jit
def _products(rows, x, norm, eps, IN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """The dot product of each of `rows` (pointers, [rows, 1]) with `x`, normalised if there is a `norm`."""
    total = _accumulate(tl.zeros((rows.shape[0], BLOCK), tl.float32), rows, x, norm, 1.0, IN, BLOCK, OVERLAP)
    if norm is not None:
        squares = tl.zeros((1, BLOCK), tl.float32)
        for start in tl.static_range(0, IN, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            values = tl.load(x + columns, mask=columns < IN, other=0).to(tl.float32)
            squares += values * values
        total *= tl.rsqrt(tl.sum(squares) / IN + eps)
    return tl.sum(total, axis=1)


@triton.jit(do_not_specialize=["tokens"])
def _project_kernel(
    x, norm, first, second, third, residual, out, tokens, eps,
    IN: tl.constexpr, FIRST_END: tl.constexpr, SECOND_END: tl.constexpr, OUT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    token, row = tl.program_id(0) % tokens, (tl.program_id(0) // tokens * ROWS).to(tl.int64)
    if row < FIRST_END:
        weights = first + row * IN
    elif row < SECOND_END:
        weights = second + (row - FIRST_END) * IN
    else:
        weights = third + (row - SECOND_END) * IN
    lanes = tl.arange(0, ROWS)
    result = _products(weights + lanes[:, None] * IN, x + token * IN, norm, eps, IN, BLOCK, OVERLAP)
    if residual is not None:
        result += tl.load(residual + token * OUT + row + lanes).to(tl.float32)
    tl.store(out + token * OUT + row + lanes, result)


@triton.jit(do_not_specialize=["tokens"])
def _gate_up_kernel(
    x, norm, dense_gate, dense_up, experts, ids, out, tokens, eps,
    H: tl.constexpr, DENSE: tl.constexpr, K: tl.constexpr, W: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # A token's output is the dense MLP's inner vector, then each picked expert's.
    release_next(OVERLAP)
    token, row = tl.program_id(0) % tokens, tl.program_id(0) // tokens * ROWS
    if row < DENSE:
        gate, up = dense_gate + row * H, dense_up + row * H
    else:
        await_previous(OVERLAP)
        expert = tl.load(ids + token * K + (row - DENSE) // W).to(tl.int64)
        gate = experts + (expert * 2 * W + (row - DENSE) % W) * H
        up = gate + W * H
    lanes = tl.arange(0, 2 * ROWS)[:, None]
    rows = tl.where(lanes % 2 == 0, gate, up) + lanes // 2 * H
    gates, ups = _products(rows, x + token * H, norm, eps, H, BLOCK, OVERLAP).reshape(ROWS, 2).split()
    tl.store(out + token * (DENSE + K * W) + row + tl.arange(0, ROWS), gates * tl.sigmoid(gates) * ups)


@triton.jit(do_not_specialize=["tokens"])
def _down_kernel(
    inner, dense, experts, ids, shares, residual, out, tokens,
    H: tl.constexpr, DENSE: tl.constexpr, K: tl.constexpr, W: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    token = tl.program_id(0) % tokens
    rows = tl.program_id(0) // tokens * ROWS + tl.arange(0, ROWS)
    inner += token * (DENSE + K * W)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    total = _accumulate(total, dense + rows[:, None] * DENSE, inner, None, 1.0, DENSE, BLOCK, OVERLAP)
    await_previous(OVERLAP)
    for slot in tl.static_range(K):
        weights = experts + (tl.load(ids + token * K + slot).to(tl.int64) * H + rows[:, None]) * W
        share = tl.load(shares + token * K + slot)
        total = _accumulate(total, weights, inner + DENSE + slot * W, None, share, W, BLOCK, False)
    offsets = token * H + rows
    tl.store(out + offsets, tl.sum(total, axis=1) + tl.load(residual + offsets).to(tl.float32))


def _tiles(rows: int, heights: list[int], width: int) -> dict[str, int]:
    """`rows` weight rows a program, or as many as divide every matrix, read 16 bytes a thread at a time."""
    block = min(512, power_of_two(width))
    rows *= (512 // block) ** 2  # narrow matrices would make programs too small to be worth starting
    return {"ROWS": math.gcd(rows, *heights), "BLOCK": block, "num_warps": max(1, block // 256)}


def project(
    x: Tensor,
    weights: list[Tensor],
    norm: Norm | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`residual + norm(x) @ cat(weights).T` for up to three matrices, which stay where they are."""
    tokens, width = x.shape
    heights = [len(weight) for weight in weights]
    out = x.new_empty((tokens, sum(heights)), dtype=dtype)
    tiles = _tiles(4 if sum(heights) > 1024 else 1, heights, width)
    scale, eps = norm or (None, 0.0)
    matrices = (weights * 3)[:3]
    ends = heights[0], sum(heights[:2]), sum(heights)
    grid = (tokens * sum(heights) // tiles["ROWS"],)
    launch(_project_kernel, grid, x, scale, *matrices, residual, out, tokens, eps, width, *ends, **tiles)
    return out


def feed_forward(
    x: Tensor, norm: Norm, dense: DenseWeights | None, routed: tuple[ExpertWeights, Routing] | None = None
) -> Tensor:
    """`x + dense(norm(x)) + routed(norm(x))` in two kernels. Every token must belong to the routed group."""
    tokens, width = x.shape
    # A part that is absent has size zero, and any pointer of the right type stands in for it.
    if routed is None:
        assert dense is not None
        experts, routing, top_k, expert_width = ExpertWeights(dense.gate, dense.down), Routing(x, x), 0, len(dense.up)
    else:
        experts, routing = routed
        top_k, expert_width = routing.ids.shape[1], experts.down.shape[2]
    dense_width = 0 if dense is None else len(dense.up)
    dense = dense or DenseWeights(experts.gate_up, experts.gate_up, experts.down)
    shape = width, dense_width, top_k, expert_width

    inner = x.new_empty((tokens, dense_width + top_k * expert_width))
    tiles = _tiles(2, [dense_width, expert_width], width)
    tensors = x, norm.weight, dense.gate, dense.up, experts.gate_up, routing.ids, inner
    launch(_gate_up_kernel, (inner.numel() // tiles["ROWS"],), *tensors, tokens, norm.eps, *shape, **tiles)

    out = torch.empty_like(x)
    tiles = _tiles(2, [width], expert_width)
    tensors = inner, dense.down, experts.down, *routing, x, out
    launch(_down_kernel, (out.numel() // tiles["ROWS"],), *tensors, tokens, *shape, **tiles)
    return out
