"""Grouped matrix products: each pick (a token and one of its experts) times that expert's matrix.

Tensors of picks are [N * K, width], in the order of the routing's ids. Rows of another group's picks are never
written or read.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.gates import activated
from keenvl.kernels.fused.launch import (
    blocks_of,
    dot_width,
    is_warming_up,
    launch,
    power_of_two,
    stages_that_fit,
    take_turn,
)
from keenvl.kernels.fused.routing import Picks


@triton.jit
def find_tile(
    tile, order, counts, group, E: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr,
    FEWEST: tl.constexpr = 0, MOST: tl.constexpr = None,
):  # fmt: skip
    """A tile's expert, where its picks begin, and how many the expert has from there. With fewer than FEWEST picks or
    more than MOST, an expert has no tile.

    The host launches as many tiles as any routing could need. Those left over get an expert of E or more.
    """
    experts = tl.arange(0, BLOCK_E)
    if group > 0:
        order += tl.sum(tl.load(counts + experts, mask=experts < E, other=0))
        counts += E
    loads = tl.load(counts + experts, mask=experts < E, other=0)
    tiles = (loads + BLOCK_M - 1) // BLOCK_M
    if FEWEST > 0:
        tiles = tl.where(loads < FEWEST, 0, tiles)
    if MOST is not None:
        tiles = tl.where(loads > MOST, 0, tiles)
    before = tl.cumsum(tiles, axis=0) <= tile
    expert = tl.sum(before.to(tl.int32))
    done = (tile - tl.sum(tl.where(before, tiles, 0))) * BLOCK_M
    left = tl.load(counts + expert, mask=expert < E, other=0) - done
    return expert, order + tl.sum(tl.where(before, loads, 0)) + done, left


@triton.jit
def load_picks(order, left, BLOCK_M: tl.constexpr):
    """A tile's picks, and which of them exist."""
    places = tl.arange(0, BLOCK_M)
    return tl.load(order + places, mask=places < left, other=0).to(tl.int64), places < left


@triton.jit
def add_lora(result, low, up, expert, picks, live, columns, OUT: tl.constexpr, LORA: tl.constexpr):
    """`result + low[picks] @ up[expert, columns].T`. LORA is the rank, and then the strides of `up`."""
    RANK: tl.constexpr = LORA[0]
    up += expert.to(tl.int64) * LORA[1] + columns[None, :] * LORA[2]
    for start in range(0, RANK, 16):
        ranks = start + tl.arange(0, 16)
        lows = tl.load(low + picks[:, None] * RANK + ranks[None, :], live[:, None] & (ranks[None, :] < RANK), other=0)
        ups = tl.load(up + ranks[:, None] * LORA[3], (ranks[:, None] < RANK) & (columns[None, :] < OUT), other=0)
        result = tl.dot(lows, ups, result, input_precision="ieee")
    return result


def lora_arguments(lora: tuple[Tensor, Tensor] | None) -> tuple[Any, ...]:
    return (None, None, None) if lora is None else (*lora, (lora[1].shape[2], *lora[1].stride()))


@triton.jit
def _multiply_tile(
    x, weights, out, order, left, columns, scale, low, up, expert,
    REPEATS: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr, OUT_STRIDE: tl.constexpr, IN_STRIDE: tl.constexpr,
    GATE: tl.constexpr, LORA: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    picks, live = load_picks(order, left, BLOCK_M)
    lanes = tl.arange(0, BLOCK_K)
    inputs = x + (picks // REPEATS)[:, None] * IN + lanes[None, :]
    weights += columns[None, :] * OUT_STRIDE + lanes[:, None] * IN_STRIDE
    result = tl.zeros((BLOCK_M, columns.shape[0]), tl.float32)
    gated = tl.zeros_like(result)
    for start in range(0, IN, BLOCK_K):
        inside = lanes < (BLOCK_K if IN % BLOCK_K == 0 else IN - start)
        tokens = tl.load(inputs + start, mask=live[:, None] & inside[None, :], other=0)
        tile_weights, present = weights + start * IN_STRIDE, inside[:, None] & (columns[None, :] < OUT)
        result = tl.dot(tokens, tl.load(tile_weights, mask=present, other=0), result, input_precision="ieee")
        if GATE is not None:
            partners = tl.load(tile_weights + OUT * IN, mask=present, other=0)
            gated = tl.dot(tokens, partners, gated, input_precision="ieee")
    if GATE is not None:
        result = activated(result, GATE) * gated
    if low is not None:
        result = add_lora(result, low, up, expert, picks, live, columns, OUT, LORA)
    written = live[:, None] & (columns[None, :] < OUT)
    tl.store(out + picks[:, None] * OUT + columns[None, :], result * scale, mask=written)


@triton.jit(do_not_specialize=["group"])
def _product_kernel(
    x, weights, out, order, counts, group, scale, low, up, LORA: tl.constexpr,
    E: tl.constexpr, REPEATS: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr,
    OUT_STRIDE: tl.constexpr, IN_STRIDE: tl.constexpr, GATE: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, LOWEST: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    take_turn(OVERLAP)
    expert, order, left = find_tile(
        tl.program_id(0) // tl.cdiv(OUT, BLOCK_N), order, counts, group, E, BLOCK_E, BLOCK_M
    )
    if expert >= E:
        return
    columns = tl.program_id(0) % tl.cdiv(OUT, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    weights += expert.to(tl.int64) * ((1 if GATE is None else 2) * OUT * IN)
    tensors = x, weights, out, order, left, columns, scale
    if LOWEST < BLOCK_M and left <= LOWEST:  # an expert's last tile is half empty on average
        _multiply_tile(*tensors, low, up, expert, REPEATS, OUT, IN, OUT_STRIDE, IN_STRIDE, GATE, LORA, LOWEST, BLOCK_K)
    else:
        _multiply_tile(*tensors, low, up, expert, REPEATS, OUT, IN, OUT_STRIDE, IN_STRIDE, GATE, LORA, BLOCK_M, BLOCK_K)


class _Tile(NamedTuple):
    most_picks: float  # for each expert, on average
    rows: int
    columns: int  # of weights; a gated product reads half of them from the gate and half from the up matrix
    depth: int
    warps: int
    lowest: int = 64  # rows that do for a tile with no more picks: the fewest that Hopper's tensor cores take


_TILES = (_Tile(8, 16, 64, 128, 4), _Tile(128, 64, 128, 64, 4), _Tile(math.inf, 128, 256, 64, 8))
_FLOAT32_TILES = (_Tile(math.inf, 16, 64, 32, 4),)  # no tensor cores


def grouped_product(
    x: Tensor,
    weights: Tensor,
    picks: Picks,
    gate: str | None = None,
    out: Tensor | None = None,
    lora: tuple[Tensor, Tensor] | None = None,
    scale: float = 1.0,
    group: int = 0,
) -> Tensor:
    """`x @ weights[expert].T` for each pick. `x` has a row for each token or each pick; `weights` may be transposed.

    `gate` names an activation, and gives `gate(first half) * second half`. Where `picks` are those of two groups,
    `group` is the one that has these weights. With `lora`, `low @ up[expert].T` is added, and there is no `gate`.
    """
    count, (experts, height, depth) = picks.order.numel(), weights.shape
    height //= 2 if gate else 1
    out = x.new_empty((count, height)) if out is None else out
    tiles = _FLOAT32_TILES if x.dtype == torch.float32 else _TILES
    # A warm-up compiles every tile, so that no later prompt has to.
    for tile in tiles if is_warming_up() else [next(tile for tile in tiles if count <= tile.most_picks * experts)]:
        columns, step = min(tile.columns // (2 if gate else 1), dot_width(height)), min(tile.depth, dot_width(depth))
        stages = stages_that_fit(x.device, (tile.rows + tile.columns) * step * x.element_size(), most=4)
        launch(
            _product_kernel, ((count // tile.rows + min(experts, count)) * blocks_of(height, columns),),
            x, weights, out, *picks, group, scale, *lora_arguments(lora), experts, count // x.shape[0], height, depth,
            *weights.stride()[1:], gate, power_of_two(experts), tile.rows, columns, step, tile.lowest,
            num_warps=tile.warps, num_stages=stages,
        )  # fmt: skip
    return out


@triton.jit
def _outer_kernel(
    left, right, out, order, counts,
    LEFT: tl.constexpr, RIGHT: tl.constexpr, LEFT_REPEATS: tl.constexpr, RIGHT_REPEATS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_L: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    expert = tl.program_id(2)
    experts = tl.arange(0, BLOCK_E)
    order += tl.sum(tl.load(counts + experts, mask=experts < expert, other=0))
    count = tl.load(counts + expert)
    rows = tl.program_id(1) * BLOCK_L + tl.arange(0, BLOCK_L)
    columns = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)
    total = tl.zeros((BLOCK_L, BLOCK_R), tl.float32)
    for start in range(0, count, BLOCK_P):
        places = start + tl.arange(0, BLOCK_P)
        picks, live = (
            tl.load(order + places, mask=places < count, other=0).to(tl.int64)[:, None],
            places[:, None] < count,
        )
        lefts = tl.load(left + picks // LEFT_REPEATS * LEFT + rows[None, :], live & (rows[None, :] < LEFT), other=0)
        rights = tl.load(
            right + picks // RIGHT_REPEATS * RIGHT + columns[None, :], live & (columns[None, :] < RIGHT), 0
        )
        total = tl.dot(lefts.T, rights, total, input_precision="ieee")
    targets = out + expert.to(tl.int64) * EXPERT_STRIDE + rows[:, None] * ROW_STRIDE + columns[None, :] * COLUMN_STRIDE
    tl.store(targets, total, mask=(rows[:, None] < LEFT) & (columns[None, :] < RIGHT))


def grouped_outer(left: Tensor, right: Tensor, picks: Picks, like: Tensor) -> Tensor:
    """For each expert, the sum over its picks of their outer products, with the dtype and strides of `like`."""
    count, experts, widths = picks.order.numel(), picks.counts.numel(), (left.shape[1], right.shape[1])
    out = torch.empty_like(like)
    blocks = [min(256 // left.element_size(), dot_width(width)) for width in widths]
    launch(
        _outer_kernel, (blocks_of(widths[1], blocks[1]), blocks_of(widths[0], blocks[0]), experts),
        left, right, out, *picks, *widths, count // left.shape[0], count // right.shape[0],
        *out.stride(), power_of_two(experts), *blocks, 32, num_warps=8 if min(blocks) > 64 else 4,
    )  # fmt: skip
    return out


@triton.jit
def _sum_picks_kernel(
    results, ids, shares, shared, residual, out,
    E: tl.constexpr, K: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    take_turn(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(K):
        pick = token * K + slot
        values = tl.load(results + pick * H + columns, mask=(columns < H) & (tl.load(ids + pick) < E), other=0)
        total += values.to(tl.float32) * (1.0 if shares is None else tl.load(shares + pick).to(tl.float32))
    if shared is not None:
        total += tl.load(shared + token * H + columns, mask=columns < H, other=0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * H + columns, mask=columns < H, other=0).to(tl.float32)
    tl.store(out + token * H + columns, total, mask=columns < H)


def sum_picks(
    results: Tensor,
    ids: Tensor,
    shares: Tensor | None,
    experts: int,
    shared: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Each token's sum over its picks, weighted by `shares`, plus its contiguous `shared` and `residual`."""
    (tokens, top_k), width = ids.shape, results.shape[1]
    out = results.new_empty((tokens, width)) if residual is None else torch.empty_like(residual)
    tensors = results, ids, shares, shared, residual, out
    launch(_sum_picks_kernel, (tokens, blocks_of(width, 1024)), *tensors, experts, top_k, width, 1024)
    return out
