"""Projections of up to 16 tokens in bfloat16, with the norm before them and the gate or the residual after.

Reading the weights is still the whole cost. So a program takes only 8 of their rows, its warps share the columns, and
weights go to the tensor cores in the registers that they were loaded into. `tl.dot` would pass them through shared
memory, and take half as long again. Hence the PTX, in which each tensor has one value for each thread.
"""

# Tuples grow while a kernel is compiled, where Triton takes no annotation for them.
# mypy: disable-error-code="assignment, var-annotated"

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.gates import activated
from keenvl.kernels.fused.intrinsics import rsqrt
from keenvl.kernels.fused.launch import await_previous, launch, release_next
from keenvl.kernels.fused.matvec import feed_forward as matvec_feed_forward
from keenvl.kernels.fused.matvec import gate_up
from keenvl.kernels.fused.matvec import project as matvec_project
from keenvl.kernels.operands import DRAFT_SPAN, DenseWeights, ExpertWeights, LowRank, Norm, Routing
from keenvl.kernels.packing import Weight

ROWS, RUN = tl.constexpr(8), tl.constexpr(32)  # a warp's tile, which is 16 bytes for each thread
# The best of seven settings on an H100, at which 8 tokens take 1.07 times as long as one does on `matvec`.
_TILES_AHEAD, _REGISTERS, _FEW_OUTPUTS = 8, 128, 2048
_LOAD = tl.constexpr(
    "{ .reg .pred live; setp.ne.b32 live, $5, 0; mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    "@live ld.global.v4.b32 {$0, $1, $2, $3}, [$4]; }"
)
_MMA = tl.constexpr(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)
_TIMES = tl.constexpr("{ .reg .b32 zeros; mov.b32 zeros, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zeros; }")


@triton.jit
def _load(places, live):
    """Each thread's 8 values, as four words."""
    given = [places.to(tl.int64), live.to(tl.int32)]
    return tl.inline_asm_elementwise(
        _LOAD, "=&r,=&r,=&r,=&r,l,r", given, (tl.int32, tl.int32, tl.int32, tl.int32), False, 1
    )


@triton.jit
def _scaled(tile, scales):
    words = ()
    for at in tl.static_range(4):
        words += (tl.inline_asm_elementwise(_TIMES, "=r,r,r", [tile[at], scales[at]], tl.int32, True, 1),)
    return words


@triton.jit
def _multiply(top, bottom, tile, sums):
    """Add [16, 32] times [8, 32].T to `sums`. Both hold their columns in one order, and a sum takes any."""
    for at in tl.static_range(0, 4, 2):
        sums = tl.inline_asm_elementwise(
            _MMA, "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f",
            [top[at], bottom[at], top[at + 1], bottom[at + 1], tile[at], tile[at + 1],
             sums[0], sums[1], sums[2], sums[3]],
            (tl.float32, tl.float32, tl.float32, tl.float32), False, 1,
        )  # fmt: skip
    return sums


@triton.jit
def _over_warps(sums):
    """The total, by token within its half, pair of outputs, output within its pair, and half of the tokens."""
    joined = tl.join(tl.join(sums[0], sums[1]), tl.join(sums[2], sums[3]))
    return tl.sum(joined.reshape(joined.shape[0] // 32, ROWS, 4, 2, 2), axis=0)


@triton.jit(do_not_specialize=["tokens"])
def _few_rows_kernel(
    x, norm, first, second, third, residual, out, tokens, eps,
    IN: tl.constexpr, X_STRIDE: tl.constexpr, H1: tl.constexpr, H2: tl.constexpr, OUT: tl.constexpr, GATE: tl.constexpr,
    WARPS: tl.constexpr, AHEAD: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    release_next(OVERLAP)
    SPAN: tl.constexpr = WARPS * RUN
    row, thread = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, WARPS * 32)
    if row < H1:
        weights = first + row * IN
    elif row < H1 + H2:
        weights = second + (row - H1) * IN
    else:
        weights = third + (row - H1 - H2) * IN
    member, column = thread % 32 // 4, thread // 32 * RUN + thread % 4 * 8
    weights, ups = weights + member * IN + column, second + (row + member) * IN + column
    inputs, zero = x + member * X_STRIDE + column, tl.zeros_like(thread).to(tl.float32)
    sums = zero, zero, zero, zero
    up_sums, squares, lower_squares = sums, sums, sums
    token = tl.arange(0, ROWS)[:, None, None, None] + tl.arange(0, 2)[None, None, None, :] * ROWS
    output = tl.arange(0, 4)[None, :, None, None] * 2 + tl.arange(0, 2)[None, None, :, None]
    places, added = token * OUT + row + output, 0.0
    for start in tl.static_range(0, IN, AHEAD * SPAN):
        tiles, up_tiles, scales, tops, bottoms = (), (), (), (), ()
        for at in tl.static_range(start, min(start + AHEAD * SPAN, IN), SPAN):
            tiles += (_load(weights + at, at + column < IN),)
            if GATE is not None:
                up_tiles += (_load(ups + at, at + column < IN),)
            if norm is not None:
                scales += (_load(norm + column + at, at + column < IN),)
        if start == 0:
            await_previous(OVERLAP)
            if residual is not None:
                added = tl.load(residual + places, mask=token < tokens, other=0).to(tl.float32)
        for at in tl.static_range(start, min(start + AHEAD * SPAN, IN), SPAN):
            tops += (_load(inputs + at, (at + column < IN) & (member < tokens)),)
            bottoms += (_load(inputs + ROWS * X_STRIDE + at, (at + column < IN) & (member + ROWS < tokens)),)
        for step in tl.static_range(len(tiles)):
            top, bottom = tops[step], bottoms[step]
            sums = _multiply(top, bottom, tiles[step] if norm is None else _scaled(tiles[step], scales[step]), sums)
            if GATE is not None:
                up_sums = _multiply(top, bottom, _scaled(up_tiles[step], scales[step]), up_sums)
            if norm is not None:  # the tokens times themselves have their squares on the diagonal
                squares = _multiply(top, bottom, top, squares)
                lower_squares = _multiply(top, bottom, bottom, lower_squares)
    result = _over_warps(sums)
    if norm is not None:
        square = _over_warps((squares[0], squares[1], lower_squares[2], lower_squares[3]))
        square = tl.sum(tl.sum(tl.where(token % ROWS == output, square, 0.0), 2, keep_dims=True), 1, keep_dims=True)
        scale = rsqrt(square / IN + eps)
        result *= scale
        if GATE is not None:
            result = activated(result, GATE) * _over_warps(up_sums) * scale
    tl.store(out + places, result + added, mask=token < tokens)


def _is_readable(x: Weight) -> bool:
    """In loads of 16 bytes."""
    if not isinstance(x, Tensor):
        return False
    return x.is_cuda and x.dtype == torch.bfloat16 and x.data_ptr() % 16 == 0 and x.shape[-1] % 8 == 0


def suits(x: Tensor, norm: Norm | None, weights: Sequence[Weight], adapters: Sequence[LowRank | None] = ()) -> bool:
    if not 0 < len(x) <= DRAFT_SPAN or x.stride(0) % 8 or any(adapters) or (norm is not None and norm.offset):
        return False
    has_whole_tiles = all(weight.shape[0] % ROWS.value == 0 for weight in weights)
    return has_whole_tiles and all(map(_is_readable, (x, *weights, *([norm.weight] if norm else []))))


def _project(
    x: Tensor, weights: Sequence[Any], norm: Norm | None, residual: Tensor | None = None, gate: str | None = None
) -> Tensor:
    """With `gate`, an activation, the first matrix gates the second, and there must be a `norm`."""
    (tokens, width), heights = x.shape, [len(weight) for weight in weights]
    out = x.new_empty((tokens, heights[0] if gate else sum(heights)))
    warps = 4 if out.shape[1] > _FEW_OUTPUTS else 8  # few programs need more each to fill the GPU
    norm_weight, eps = norm[:2] if norm else (None, 0.0)
    launch(
        _few_rows_kernel, (out.shape[1] // ROWS.value,),
        x, norm_weight, *(*weights, *weights, *weights)[:3], residual, out, tokens, eps,
        width, x.stride(0), *(*heights, 0)[:2], out.shape[1], gate, warps, _TILES_AHEAD // (2 if gate else 1),
        num_warps=warps, maxnreg=_REGISTERS,
    )  # fmt: skip
    return out


def project(
    x: Tensor,
    weights: Sequence[Weight],
    norm: Norm | None = None,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    adapters: Sequence[LowRank | None] = (),
) -> Tensor:
    """`matvec.project`, on this kernel where it `suits`. One token gains only where a block ends."""
    if dtype is None and (len(x) > 1 or residual is not None) and suits(x, norm, weights, adapters):
        return _project(x, weights, norm, residual)
    return matvec_project(x, weights, norm, residual, dtype, adapters)


def feed_forward(
    x: Tensor,
    norm: Norm,
    dense: DenseWeights | None,
    routed: tuple[ExpertWeights, Routing] | None = None,
    adds_input: bool = True,
    dense_gate: Tensor | None = None,
) -> Tensor:
    """`matvec.feed_forward`, on this kernel for a dense MLP that it `suits`."""
    if dense is None or routed is not None or dense_gate is not None or not suits(x, norm, dense.matrices):
        return matvec_feed_forward(x, norm, dense, routed, adds_input, dense_gate)
    inner = gate_up(x, norm, dense) if len(x) == 1 else _project(x, dense.matrices[:2], norm, gate=dense.activation)
    return _project(inner, [dense.down], None, x if adds_input else None)
