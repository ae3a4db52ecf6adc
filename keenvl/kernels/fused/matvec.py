"""Projections and MLPs for a few tokens, where the whole cost is reading the weights once.

The norm before a projection and the residual after it are fused in, and quantised weights are read as they are. A
program handles a few weight rows for one token; neighbouring programs take the same rows for the other tokens, and so
find them in the L2 cache. Matrices that one kernel reads side by side must be in one format.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.assembly import reader_of
from keenvl.kernels.fused.dequantize import load_factors, load_runs, multiply_runs
from keenvl.kernels.fused.gates import activated
from keenvl.kernels.fused.launch import await_previous, launch, power_of_two, release_next
from keenvl.kernels.operands import DenseWeights, ExpertWeights, LowRank, Norm, Routing
from keenvl.kernels.packing import Packed, Weight, format_of, stored


@triton.jit
def _no_sums(ROWS: tl.constexpr, BLOCK: tl.constexpr, PACKING: tl.constexpr):
    """A sum for each column of a step, or for each run of quantised ones."""
    return tl.zeros((ROWS, BLOCK if PACKING is None else BLOCK // 8), tl.float32)


@triton.jit
def _load_inputs(x, norm, start, OFFSET: tl.constexpr, IN: tl.constexpr, BLOCK: tl.constexpr):
    columns = start + tl.arange(0, BLOCK)[None, :]
    values = tl.load(x + columns, mask=columns < IN, other=0).to(tl.float32)
    if norm is not None:
        scales = tl.load(norm + columns, mask=columns < IN, other=0).to(tl.float32)
        values *= scales + OFFSET if OFFSET != 0 else scales
    return values


@triton.jit
def _load_steps(rows, FIRST: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr, PACKING: tl.constexpr):
    steps = ()
    for start in tl.static_range(FIRST, STOP, BLOCK):
        steps += (load_runs(rows, start, BLOCK, PACKING),)  # type: ignore[assignment]
    return steps


@triton.jit
def _accumulate(
    total, rows, x, norm, factor,
    OFFSET: tl.constexpr, IN: tl.constexpr, BLOCK: tl.constexpr, PACKING: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Add `rows * x * (norm + OFFSET) * factor` to `total`. The first weights are fetched before `x` is ready."""
    if PACKING is None:
        for start in tl.static_range(0, IN, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            weights = tl.load(rows + columns, mask=columns < IN, other=0).to(tl.float32)
            if start == 0:
                await_previous(OVERLAP)
            total += weights * (_load_inputs(x, norm, start, OFFSET, IN, BLOCK) * factor)
    elif IN > 0:
        AHEAD: tl.constexpr = 6 * BLOCK  # codes take few registers, so most matrices' rows come whole
        factors, sums = load_factors(rows, True, PACKING), tl.zeros_like(total)
        for first in tl.static_range(0, IN, AHEAD):
            steps = _load_steps(rows, first, min(IN, first + AHEAD), BLOCK, PACKING)
            if first == 0:
                await_previous(OVERLAP)
            for step in tl.static_range(len(steps)):
                values = _load_inputs(x, norm, first + step * BLOCK, OFFSET, IN, BLOCK)
                sums += multiply_runs(steps[step], values, PACKING)
        total += sums * (factors * factor)
    return total


@triton.jit
def _reduce(total, x, norm, eps, IN: tl.constexpr, BLOCK: tl.constexpr):
    """The sums of `total`'s rows, divided by the size of `x` if there is a `norm`."""
    scale = 1.0
    if norm is not None:  # after the sum, this would take a thread past 128 registers, and fewer would run at once
        squares = tl.zeros((1, BLOCK), tl.float32)
        for start in tl.static_range(0, IN, BLOCK):
            columns = start + tl.arange(0, BLOCK)[None, :]
            values = tl.load(x + columns, mask=columns < IN, other=0).to(tl.float32)
            squares += values * values
        scale = tl.rsqrt(tl.sum(squares) / IN + eps)  # `intrinsics.rsqrt` would too, at a width of 2,560
    return tl.sum(total, axis=1) * scale


@triton.jit
def _load_up(up, rows, HEIGHT: tl.constexpr, RANK: tl.constexpr, START: tl.constexpr, BLOCK: tl.constexpr):
    """Those of `rows` that one LoRA's second factor has, moved to the columns from `START` of [rows, BLOCK]."""
    columns = tl.arange(0, BLOCK)[None, :] - START
    inside = (rows >= 0) & (rows < HEIGHT) & (columns >= 0) & (columns < RANK)
    return tl.load(up + rows * RANK + columns, mask=inside, other=0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _project_kernel(
    x, norm, first, second, third, residual, out, tokens, eps, OFFSET: tl.constexpr,
    lows, first_up, second_up, third_up, first_scale, second_scale, third_scale,
    R1: tl.constexpr, R2: tl.constexpr, R3: tl.constexpr, RANKS: tl.constexpr,
    IN: tl.constexpr, X_STRIDE: tl.constexpr, STRIDE: tl.constexpr, OUT: tl.constexpr, FIRST_END: tl.constexpr,
    SECOND_END: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PACKING: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # `lows` is `x` times the first factors of the matrices' LoRAs, side by side. Their ranks are R1, R2 and R3.
    release_next(OVERLAP)
    token, row = tl.program_id(0) % tokens, (tl.program_id(0) // tokens * ROWS).to(tl.int64)
    if row < FIRST_END:
        weights = first + row * STRIDE
    elif row < SECOND_END:
        weights = second + (row - FIRST_END) * STRIDE
    else:
        weights = third + (row - SECOND_END) * STRIDE
    lanes = tl.arange(0, ROWS)
    if lows is not None:
        outputs = row + lanes[:, None]
        ups = first_scale * _load_up(first_up, outputs, FIRST_END, R1, 0, RANKS)
        ups += second_scale * _load_up(second_up, outputs - FIRST_END, SECOND_END - FIRST_END, R2, R1, RANKS)
        ups += third_scale * _load_up(third_up, outputs - SECOND_END, OUT - SECOND_END, R3, R1 + R2, RANKS)
    rows, x = weights + lanes[:, None] * STRIDE, x + token * X_STRIDE
    total = _accumulate(_no_sums(ROWS, BLOCK, PACKING), rows, x, norm, 1.0, OFFSET, IN, BLOCK, PACKING, OVERLAP)
    # No load moves ahead of a sum's barrier, so all come first.
    added = 0.0 if residual is None else tl.load(residual + token * OUT + row + lanes).to(tl.float32)
    if lows is not None:
        ranks = tl.arange(0, RANKS)[None, :]
        added += tl.sum(ups * tl.load(lows + token * (R1 + R2 + R3) + ranks, ranks < R1 + R2 + R3, other=0), axis=1)
    tl.store(out + token * OUT + row + lanes, _reduce(total, x, norm, eps, IN, BLOCK) + added)


@triton.jit(do_not_specialize=["tokens"])
def _gate_up_kernel(
    x, norm, dense_gate, dense_up, experts, ids, out, tokens, eps, OFFSET: tl.constexpr,
    H: tl.constexpr, DENSE: tl.constexpr, K: tl.constexpr, W: tl.constexpr, STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr, ALIGNED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PACKING: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    # A token's output is the dense MLP's inner vector, then each picked expert's.
    release_next(OVERLAP)
    token, row = tl.program_id(0) % tokens, tl.program_id(0) // tokens * ROWS
    if row < DENSE:
        gate, up = dense_gate + row * STRIDE, dense_up + row * STRIDE
    else:
        await_previous(OVERLAP)
        expert = tl.load(ids + token * K + (row - DENSE) // W).to(tl.int64)
        gate = experts + (expert * 2 * W + (row - DENSE) % W) * STRIDE
        up = gate + W * STRIDE
    lanes = tl.arange(0, 2 * ROWS)[:, None]
    rows = tl.where(lanes % 2 == 0, gate, up) + lanes // 2 * STRIDE
    if ALIGNED:  # which Triton 3.8 forgets in `where`, and then reads a weight at a time
        rows = tl.multiple_of(rows, (16, 16))
    x += token * H
    total = _accumulate(_no_sums(2 * ROWS, BLOCK, PACKING), rows, x, norm, 1.0, OFFSET, H, BLOCK, PACKING, OVERLAP)
    gates, ups = _reduce(total, x, norm, eps, H, BLOCK).reshape(ROWS, 2).split()
    tl.store(out + token * (DENSE + K * W) + row + tl.arange(0, ROWS), activated(gates, ACTIVATION) * ups)


@triton.jit(do_not_specialize=["tokens"])
def _down_kernel(
    inner, dense, experts, ids, shares, dense_gate, residual, out, tokens,
    H: tl.constexpr, DENSE: tl.constexpr, K: tl.constexpr, W: tl.constexpr, DENSE_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, DENSE_PACKING: tl.constexpr, PACKING: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    token = tl.program_id(0) % tokens
    rows = tl.program_id(0) // tokens * ROWS + tl.arange(0, ROWS)
    inner += token * (DENSE + K * W)
    total, weights = _no_sums(ROWS, BLOCK, PACKING), dense + rows[:, None] * DENSE_STRIDE
    total = _accumulate(total, weights, inner, None, 1.0, 0, DENSE, BLOCK, DENSE_PACKING, OVERLAP)
    await_previous(OVERLAP)
    if dense_gate is not None:
        total *= tl.sigmoid(tl.load(dense_gate + token))
    for slot in tl.static_range(K):
        weights = experts + (tl.load(ids + token * K + slot).to(tl.int64) * H + rows[:, None]) * STRIDE
        share = tl.load(shares + token * K + slot)
        total = _accumulate(total, weights, inner + DENSE + slot * W, None, share, 0, W, BLOCK, PACKING, False)
    offsets = token * H + rows
    added = 0.0 if residual is None else tl.load(residual + offsets).to(tl.float32)
    tl.store(out + offsets, added + tl.sum(total, axis=1))


def _tiles(rows: int, heights: list[int], weight: Weight, step: int = 512) -> dict[str, Any]:
    """`rows` weight rows a program, or as many as divide every matrix.

    On an H100, steps of 512 columns over 2 to 4 rows stream 2.8 TB/s, and suit quantised rows best too.
    """
    reader = reader_of(weight)
    block = min(step, power_of_two(weight.shape[-1] if reader is None else reader.padded_width))
    rows = min(128, rows * max(1, 512 // block) ** 2)  # or a narrow matrix's programs would not be worth starting
    warps = min(8, max(1, block // 256))
    return {"ROWS": math.gcd(rows, *heights), "BLOCK": block, "PACKING": reader, "num_warps": warps}


# By a layer's width, where a search within whole decode steps on an H100 found better for 16-bit weights: 1 to 3% each.
_PROJECTION_TILES, _GATE_UP_TILES = {1024: (2, 512), 2048: (8, 1024)}, {2048: (2, 1024)}
_EXPERTS_DOWN = {"ROWS": 1, "BLOCK": 256, "num_warps": 1, "maxnreg": 96}  # for experts that are whole steps wide
_LAYER_ROWS = 2**15  # a matrix with more is a head, which takes the GPU many rounds


def _is_16_bits(weight: Weight) -> bool:
    return isinstance(weight, Tensor) and weight.element_size() == 2


def _lora_arguments(x: Tensor, norm: Norm | None, adapters: Sequence[LowRank | None]) -> tuple[object, ...]:
    """`_project_kernel`'s arguments from `lows` to `RANKS`. A matrix without a LoRA has one of rank zero."""
    if not any(adapters):
        return (None,) * 11
    lows = project(x, [lora.down for lora in adapters if lora], norm, dtype=torch.float32)
    three = (*adapters, None, None)[:3]
    parts = [(lora.up, float(lora.scale), len(lora.down)) if lora else (lows, 0.0, 0) for lora in three]
    ups, scales, ranks = zip(*parts, strict=True)
    return lows, *ups, *scales, *ranks, power_of_two(sum(ranks))


def project(
    x: Tensor,
    weights: Sequence[Weight],
    norm: Norm | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    adapters: Sequence[LowRank | None] = (),
) -> Tensor:
    """`residual + norm(x) @ cat(weights).T` for up to three matrices, each with its LoRA if it has one."""
    tokens, width = x.shape
    heights = [weight.shape[0] for weight in weights]
    out = x.new_empty((tokens, sum(heights)), dtype=dtype)
    loras, first = _lora_arguments(x, norm, adapters), weights[0]
    if isinstance(first, Packed) and first.packing.ordered:  # and so the only one
        x, norm = x[:, first.order], norm and norm._replace(weight=norm.weight[first.order])
    # A router or a LoRA factor costs latency, not bandwidth. Read in one step, its rows are in before the input is.
    rows, step = 4 if sum(heights) > 1024 else 1, 4096 if sum(heights) <= 256 and isinstance(first, Tensor) else 512
    if 1024 < sum(heights) <= _LAYER_ROWS and _is_16_bits(first):
        rows, step = _PROJECTION_TILES.get(width, (rows, step))
    tiles = _tiles(rows, heights, first, step)
    norm_weight, eps, offset = norm or (None, 0.0, 0.0)
    matrices = [stored(weight) for weight in (*weights, *weights, *weights)[:3]]
    launch(
        _project_kernel, (out.numel() // tiles["ROWS"],),
        x, norm_weight, *matrices, residual, out, tokens, eps, offset, *loras,
        width, x.stride(0), matrices[0].shape[1], sum(heights), heights[0], sum(heights[:2]), **tiles,
    )  # fmt: skip
    return out


def feed_forward(
    x: Tensor,
    norm: Norm,
    dense: DenseWeights | None,
    routed: tuple[ExpertWeights, Routing] | None = None,
    adds_input: bool = True,
    dense_gate: Tensor | None = None,
) -> Tensor:
    """`x + dense(norm(x)) + routed(norm(x))` in two kernels, or four if the two parts' formats differ.

    Every token must belong to the routed group, no matrix may be `ordered`, and both parts have one activation. The
    dense part is multiplied by the sigmoid of `dense_gate`, float32 [tokens].
    """
    residual = x if adds_input else None
    if dense and routed and [*map(format_of, (dense.up, dense.down))] != [*map(format_of, routed[0].matrices)]:
        residual, dense, dense_gate = _feed_forward(x, norm, dense, None, residual, dense_gate), None, None
    return _feed_forward(x, norm, dense, routed, residual, dense_gate)


class _Parts(NamedTuple):
    """A part that is absent has size zero, and any pointer of the right type stands in for it."""

    dense: DenseWeights
    experts: ExpertWeights
    routing: Routing
    widths: tuple[int, int, int, int]  # the kernels' H, DENSE, K and W

    @classmethod
    def of(cls, x: Tensor, dense: DenseWeights | None, routed: tuple[ExpertWeights, Routing] | None) -> "_Parts":
        if routed is None:
            assert dense is not None
            routed, top_k = (ExpertWeights(dense.gate, dense.down, activation=dense.activation), Routing(x, x)), 0
        else:
            top_k = routed[1].ids.shape[1]
        experts, dense_width = routed[0], 0 if dense is None else dense.up.shape[0]
        dense = dense or DenseWeights(experts.gate_up, experts.gate_up, experts.down)
        return cls(dense, *routed, (x.shape[1], dense_width, top_k, experts.down.shape[-1]))


def gate_up(x: Tensor, norm: Norm, dense: DenseWeights) -> Tensor:
    """The first half of a dense `feed_forward`."""
    return _gate_up(x, norm, _Parts.of(x, dense, None))


def _gate_up(x: Tensor, norm: Norm, parts: _Parts) -> Tensor:
    """Each token's inner vectors, end to end."""
    dense, experts, routing, widths = parts
    (_, dense_width, top_k, expert_width), tokens = widths, len(x)
    gate, up, gates_ups = map(stored, (dense.gate, dense.up, experts.gate_up))
    inner = x.new_empty((tokens, dense_width + top_k * expert_width))
    aligned = not (gate.data_ptr() | up.data_ptr() | gates_ups.data_ptr() | gate.shape[-1] * gate.element_size()) % 16
    rows, step = _GATE_UP_TILES.get(x.shape[1], (2, 512)) if _is_16_bits(experts.gate_up) else (2, 512)
    tiles = _tiles(rows, [dense_width, expert_width], experts.gate_up, step)
    launch(
        _gate_up_kernel, (inner.numel() // tiles["ROWS"],),
        x, norm.weight, gate, up, gates_ups, routing.ids, inner, tokens, norm.eps, norm.offset,
        *widths, gates_ups.shape[-1], experts.activation, aligned, **tiles,
    )  # fmt: skip
    return inner


def _feed_forward(
    x: Tensor,
    norm: Norm,
    dense: DenseWeights | None,
    routed: tuple[ExpertWeights, Routing] | None,
    residual: Tensor | None,
    dense_gate: Tensor | None,
) -> Tensor:
    dense, experts, routing, widths = parts = _Parts.of(x, dense, routed)
    inner, out = _gate_up(x, norm, parts), torch.empty_like(x)
    down, downs, tiles = stored(dense.down), stored(experts.down), _tiles(2, [x.shape[1]], experts.down)
    if routed is not None and _is_16_bits(experts.down) and experts.down.shape[-1] % _EXPERTS_DOWN["BLOCK"] == 0:
        tiles |= _EXPERTS_DOWN
    launch(
        _down_kernel, (out.numel() // tiles["ROWS"],),
        inner, down, downs, *routing, dense_gate, residual, out, len(x),
        *widths, down.shape[-1], downs.shape[-1], DENSE_PACKING=reader_of(dense.down), **tiles,
    )  # fmt: skip
    return out
