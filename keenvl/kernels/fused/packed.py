"""Products with quantised matrices. Each tile of weights is widened on its way to the tensor cores."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.assembly import reader_of
from keenvl.kernels.fused.dequantize import load_tile, true_columns
from keenvl.kernels.fused.gates import activated
from keenvl.kernels.fused.grouped import add_lora, find_tile, load_picks, lora_arguments
from keenvl.kernels.fused.launch import (
    blocks_of,
    is_warming_up,
    launch,
    power_of_two,
    stages_that_fit,
)
from keenvl.kernels.fused.routing import Picks
from keenvl.kernels.packing import BLOCK, Packed

# For more, a dense matrix is unpacked for cuBLAS. On an H100 that takes 43 us for 2,048 tokens by 2,560 x 2,560
# weights, and this kernel 81.
MOST_DENSE_TOKENS = 64
WIDEST_TILE = 64  # of a dense product. Matrices that it takes side by side must be multiples of this high.


@triton.jit
def _times_rows(inputs, live, rows, BLOCK_K: tl.constexpr, PACKING: tl.constexpr):
    """The `live` rows at `inputs` [M, 1] times those at `rows` [N, 1], as [M, N]."""
    IN: tl.constexpr = PACKING.width
    M: tl.constexpr = inputs.shape[0]
    N: tl.constexpr = rows.shape[0]
    # The tensor cores take their left operand from registers and 16 rows high, and their right one 8 columns wide.
    WEIGHTS_LEFT: tl.constexpr = M < 64
    total = tl.zeros((N, M) if WEIGHTS_LEFT else (M, N), tl.float32)
    for step in range(tl.cdiv(IN, BLOCK_K)):
        lanes = step * BLOCK_K + tl.arange(0, BLOCK_K)
        inside = live[:, None] if IN % BLOCK_K == 0 else live[:, None] & (lanes < IN)[None, :]
        tokens = tl.load(inputs + lanes[None, :], mask=inside, other=0)
        weights = load_tile(rows, step * BLOCK_K, BLOCK_K, tokens.dtype, PACKING)
        if WEIGHTS_LEFT:
            total = tl.dot(weights, tokens.T, total, input_precision="ieee")
        else:
            total = tl.dot(tokens, weights.T, total, input_precision="ieee")
    return total.T if WEIGHTS_LEFT else total


@triton.jit(do_not_specialize=["tokens"])
def _dense_kernel(
    x, first, second, third, out, tokens, FIRST_END: tl.constexpr, SECOND_END: tl.constexpr, OUT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PACKING: tl.constexpr,
):  # fmt: skip
    start = tl.program_id(1) * BLOCK_N
    if start < FIRST_END:
        matrix, row = first, start
    elif start < SECOND_END:
        matrix, row = second, start - FIRST_END
    else:
        matrix, row = third, start - SECOND_END
    places, columns = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), start + tl.arange(0, BLOCK_N)
    rows = matrix + (tl.minimum(columns, OUT - 1) - start + row).to(tl.int64)[:, None] * PACKING.row_bytes
    result = _times_rows(x + places[:, None] * PACKING.width, places < tokens, rows, BLOCK_K, PACKING)
    tl.store(
        out + places[:, None] * OUT + columns[None, :], result, (places[:, None] < tokens) & (columns[None, :] < OUT)
    )


@triton.jit(do_not_specialize=["group"])
def _experts_kernel(
    x, data, out, order, counts, group, low, up, LORA: tl.constexpr,
    E: tl.constexpr, REPEATS: tl.constexpr, HEIGHT: tl.constexpr, GATE: tl.constexpr, BACKWARD: tl.constexpr,
    FEWEST: tl.constexpr, MOST: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, PACKING: tl.constexpr,
):  # fmt: skip
    OUT: tl.constexpr = PACKING.width if BACKWARD else HEIGHT if GATE is None else HEIGHT // 2
    COLUMNS: tl.constexpr = BLOCK_N if GATE is None else BLOCK_N // 2
    tile, first = tl.program_id(0) // tl.cdiv(OUT, COLUMNS), tl.program_id(0) % tl.cdiv(OUT, COLUMNS) * COLUMNS
    expert, order, left = find_tile(tile, order, counts, group, E, BLOCK_E, BLOCK_M, FEWEST, MOST)
    if expert >= E:
        return
    picks, live = load_picks(order, left, BLOCK_M)
    data += expert.to(tl.int64) * ((HEIGHT + PACKING.order_rows) * PACKING.row_bytes)
    inputs, columns = (
        x + (picks // REPEATS)[:, None] * (HEIGHT if BACKWARD else PACKING.width),
        first + tl.arange(0, COLUMNS),
    )
    written = live[:, None] & (columns[None, :] < OUT)
    if BACKWARD:
        result = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(HEIGHT, BLOCK_K)):
            lanes = step * BLOCK_K + tl.arange(0, BLOCK_K)
            inside = live[:, None] if HEIGHT % BLOCK_K == 0 else live[:, None] & (lanes < HEIGHT)[None, :]
            tokens = tl.load(inputs + lanes[None, :], mask=inside, other=0)
            rows = (
                data + (lanes if HEIGHT % BLOCK_K == 0 else tl.minimum(lanes, HEIGHT - 1))[:, None] * PACKING.row_bytes
            )
            result = tl.dot(
                tokens, load_tile(rows, first, BLOCK_N, tokens.dtype, PACKING), result, input_precision="ieee"
            )
        columns = true_columns(data, columns, HEIGHT, PACKING)
    else:
        lanes = tl.arange(0, BLOCK_N)
        if GATE is None:
            indices = tl.minimum(first + lanes, OUT - 1)
        else:  # a gate's row, and then its partner
            indices = tl.minimum(first + lanes // 2, OUT - 1) + lanes % 2 * OUT
        result = _times_rows(inputs, live, data + indices[:, None] * PACKING.row_bytes, BLOCK_K, PACKING)
        if GATE is not None:
            gates, ups = result.reshape(BLOCK_M, COLUMNS, 2).split()
            result = activated(gates, GATE) * ups
    if low is not None:
        result = add_lora(result, low, up, expert, picks, live, columns, OUT, LORA)
    tl.store(out + picks[:, None] * OUT + columns[None, :], result, mask=written)


@triton.jit(do_not_specialize=["group"])
def _reorder_kernel(
    x, data, out, order, counts, group, E: tl.constexpr, REPEATS: tl.constexpr, HEIGHT: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PACKING: tl.constexpr,
):  # fmt: skip
    # Each pick's input, in the order of its expert's columns.
    expert, order, left = find_tile(tl.program_id(0), order, counts, group, E, BLOCK_E, BLOCK_M)
    if expert < E:
        picks, live = load_picks(order, left, BLOCK_M)
        data += expert.to(tl.int64) * ((HEIGHT + PACKING.order_rows) * PACKING.row_bytes)
        lanes = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        inside, rows = live[:, None] & (lanes < PACKING.width), picks[:, None]
        values = tl.load(x + rows // REPEATS * PACKING.width + true_columns(data, lanes, HEIGHT, PACKING), inside)
        tl.store(out + rows * PACKING.width + lanes, values, inside)


class _Tile(NamedTuple):
    most_tokens: float  # for each matrix, on average
    tokens: int
    outputs: int  # rows of weights, or columns in the backward pass
    depth: int
    warps: int
    stages: int

    def settings(self, x: Tensor, weight: Packed, outputs: int, depth: int) -> dict[str, Any]:
        # Rows are padded to whole blocks, and Triton 3.6 fails on some tiles that are smaller than one.
        outputs = min(self.outputs, max(BLOCK, power_of_two(outputs)))
        depth = min(self.depth, max(BLOCK, power_of_two(depth)))
        stage_bytes = depth * (self.tokens * x.element_size() + outputs * weight.packing.bits // 8)
        widened_bytes = depth * outputs * x.element_size() if self.tokens >= 64 else 0
        stages = stages_that_fit(x.device, stage_bytes, self.stages, widened_bytes)
        blocks = {"BLOCK_M": self.tokens, "BLOCK_N": outputs, "BLOCK_K": depth}
        return blocks | {"PACKING": reader_of(weight, x.dtype), "num_warps": self.warps, "num_stages": stages}


# The fastest on an H100. With few tokens, long runs of each row count for most.
_DENSE_TILES = (_Tile(8, 8, 32, 512, 2, 3), _Tile(32, 16, 32, 512, 2, 3), _Tile(math.inf, 32, 64, 256, 4, 3))
_FEW = _Tile(14, 16, 32, 256, 2, 3)
_EXPERT_TILES = (_Tile(5, 8, 32, 512, 2, 3), _FEW, _Tile(56, 64, 128, 64, 4, 4), _Tile(math.inf, 128, 128, 64, 8, 4))
_BACKWARD_TILES = _EXPERT_TILES[2:]
_FLOAT32_TILES = (_Tile(math.inf, 16, 32, 64, 4, 4),)  # no tensor cores


def _choose(tiles: Sequence[_Tile], x: Tensor, tokens: float) -> Sequence[_Tile]:
    """One of them. A warm-up compiles them all, so that no later prompt has to."""
    tiles = _FLOAT32_TILES if x.dtype == torch.float32 else tiles
    return tiles if is_warming_up() else [next(tile for tile in tiles if tokens <= tile.most_tokens)]


def dense_product(x: Tensor, weights: Sequence[Packed]) -> Tensor:
    """`x @ cat(weights).T` for up to three matrices in one format, and a few contiguous tokens in its dtype."""
    if weights[0].packing.ordered:
        x = x[:, weights[0].order]
    (tokens, depth), heights = x.shape, [weight.shape[0] for weight in weights]
    matrices, ends = [weight.data for weight in (*weights, *weights, *weights)[:3]], [*accumulate([*heights, 0, 0][:3])]
    out = x.new_empty((tokens, ends[2]))
    for tile in _choose(_DENSE_TILES, x, tokens):
        settings = tile.settings(x, weights[0], ends[2], depth)
        grid = blocks_of(tokens, tile.tokens), blocks_of(ends[2], settings["BLOCK_N"])
        launch(_dense_kernel, grid, x, *matrices, out, tokens, *ends, **settings)
    return out


def experts_product(
    x: Tensor,
    weight: Packed,
    picks: Picks,
    gate: str | None = None,
    out: Tensor | None = None,
    group: int = 0,
    backward: bool = False,
    uneven: bool = False,
    lora: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """As `grouped_product`, or if `backward`, by the matrices' transposes.

    `uneven` spends a second launch on experts with few picks, whose tiles would be nearly empty.
    """
    count, (experts, height, width) = picks.order.numel(), weight.shape
    outputs, depth = (width, height) if backward else (height, width)
    out = x.new_empty((count, outputs // 2 if gate else outputs)) if out is None else out
    if weight.packing.ordered and not backward:
        tokens, x = x, x.new_empty((count, width))
        launch(
            _reorder_kernel, (count // 8 + min(experts, count), blocks_of(width, 256)),
            tokens, weight.data, x, *picks, group, experts, count // len(tokens), height, power_of_two(experts), 8, 256,
            PACKING=reader_of(weight),
        )  # fmt: skip

    def run(tile: _Tile, tiles: int, fewest: int = 0, most: int | None = None) -> None:
        settings = tile.settings(x, weight, outputs, depth)
        launch(
            _experts_kernel, (tiles * blocks_of(outputs, settings["BLOCK_N"]),),
            x, weight.data, out, *picks, group, *lora_arguments(lora), experts, count // x.shape[0], height, gate,
            backward, fewest, most, power_of_two(experts), **settings,
        )  # fmt: skip

    for tile in _choose(_BACKWARD_TILES if backward else _EXPERT_TILES, x, count / experts):
        splits = uneven and tile.tokens > _FEW.tokens
        run(tile, count // tile.tokens + min(experts, count), fewest=_FEW.tokens + 1 if splits else 0)
        if splits:
            run(_FEW, experts, most=_FEW.tokens)
    return out
