"""Experts for many tokens: two grouped matrix products, with the gather and the SiLU gate fused in."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import blocks_of, is_rehearsal, launch, power_of_two, stages_that_fit
from keenvl.kernels.fused.routing import sort_picks
from keenvl.kernels.operands import ExpertWeights, Routing


@triton.jit
def _grouped_kernel(
    x, weights, out, order, counts,
    E: tl.constexpr, K: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr, GATED: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # The host launches as many tiles as any routing could need. Each finds its expert from the counts.
    tile = tl.program_id(0) // tl.cdiv(OUT, BLOCK_N)
    experts = tl.arange(0, BLOCK_E)
    loads = tl.load(counts + experts, mask=experts < E, other=0)
    tiles = (loads + BLOCK_M - 1) // BLOCK_M
    before = tl.cumsum(tiles, axis=0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert >= E:
        return
    places = (tile - tl.sum(tl.where(before, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = places < tl.load(counts + expert)
    picks = tl.load(order + tl.sum(tl.where(before, loads, 0)) + places, mask=live, other=0).to(tl.int64)

    columns = tl.program_id(0) % tl.cdiv(OUT, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    lanes = tl.arange(0, BLOCK_K)
    inputs = x + (picks // K if GATED else picks)[:, None] * IN + lanes[None, :]
    weights += expert.to(tl.int64) * ((2 if GATED else 1) * OUT * IN)
    weights += (columns % OUT)[None, :] * IN + lanes[:, None]
    result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, IN, BLOCK_K):
        inside = lanes < (BLOCK_K if IN % BLOCK_K == 0 else IN - start)
        tokens = tl.load(inputs + start, mask=live[:, None] & inside[None, :], other=0)
        result = tl.dot(tokens, tl.load(weights + start, mask=inside[:, None], other=0), result, input_precision="ieee")
        if GATED:
            up_weights = tl.load(weights + OUT * IN + start, mask=inside[:, None], other=0)
            up = tl.dot(tokens, up_weights, up, input_precision="ieee")
    if GATED:
        result *= tl.sigmoid(result) * up
    tl.store(out + picks[:, None] * OUT + columns[None, :], result, mask=live[:, None] & (columns[None, :] < OUT))


@triton.jit
def _sum_picks_kernel(
    results, ids, weights, out, E: tl.constexpr, K: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(K):
        pick = token * K + slot
        values = tl.load(results + pick * H + columns, mask=(columns < H) & (tl.load(ids + pick) < E), other=0)
        total += values.to(tl.float32) * tl.load(weights + pick).to(tl.float32)
    tl.store(out + token * H + columns, total, mask=columns < H)


class _Tile(NamedTuple):
    most_picks: float  # for each expert, on average
    rows: int
    columns: int  # of weights; a gated product reads half of them from the gate and half from the up matrix
    depth: int
    warps: int


_TILES = (_Tile(8, 16, 64, 128, 4), _Tile(256, 64, 128, 64, 4), _Tile(math.inf, 128, 256, 64, 8))
_FLOAT32_TILES = (_Tile(math.inf, 16, 64, 32, 4),)  # no tensor cores


def _grouped_product(x: Tensor, weights: Tensor, order: Tensor, counts: Tensor, top_k: int, gated: bool) -> Tensor:
    """One output row for each pick. Rows of other groups' picks are left unwritten."""
    picks, experts, width = order.numel(), counts.numel(), weights.shape[1] // (2 if gated else 1)
    out = x.new_empty((picks, width))
    tiles = _FLOAT32_TILES if x.dtype == torch.float32 else _TILES
    # A rehearsal compiles every tile, so that no later prompt has to.
    for tile in tiles if is_rehearsal() else [next(tile for tile in tiles if picks <= tile.most_picks * experts)]:
        columns = tile.columns // 2 if gated else tile.columns
        stages = stages_that_fit(x.device, (tile.rows + tile.columns) * tile.depth * x.element_size(), most=4)
        programs = (picks // tile.rows + min(experts, picks)) * blocks_of(width, columns)
        launch(
            _grouped_kernel, (programs,), x, weights, out, order, counts, experts, top_k, width, x.shape[1], gated,
            power_of_two(experts), tile.rows, columns, tile.depth, num_warps=tile.warps, num_stages=stages,
        )  # fmt: skip
    return out


def experts(x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
    count, top_k, width = len(weights.down), routing.ids.shape[1], x.shape[1]
    order, counts = sort_picks(routing.ids, count)
    inner = _grouped_product(x.to(weights.down.dtype), weights.gate_up, order, counts, top_k, gated=True)
    results = _grouped_product(inner, weights.down, order, counts, top_k, gated=False)
    out = torch.empty_like(x)
    launch(_sum_picks_kernel, (len(x), blocks_of(width, 1024)), results, *routing, out, count, top_k, width, 1024)
    return out
