"""Reading quantised rows inside a kernel. `keenvl.kernels.packing` describes the bytes."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.launch import blocks_of, launch
from keenvl.kernels.packing import Weight, levels_on


class Reader(NamedTuple):
    """What a kernel needs to read a weight."""

    data: Tensor
    levels: Tensor | None
    format: str


def reader_of(weight: Weight) -> Reader:
    if isinstance(weight, Tensor):
        return Reader(weight, None, "float")
    kind, double = weight.packing[:2]
    if kind == "int8":
        return Reader(weight.data, None, "int8")
    return Reader(weight.data, levels_on(kind, weight.data.device), "double" if double else "single")


@triton.jit
def _load_float32(pointers, mask):
    return tl.load(pointers.to(tl.pointer_type(tl.float32)), mask=mask, other=0)


@triton.jit
def load_weights(rows, start, levels, IN: tl.constexpr, BLOCK: tl.constexpr, FORMAT: tl.constexpr):
    """BLOCK columns of `rows` (pointers, [rows, 1]) from `start` on, as float32. Those past IN are zero."""
    BLOCKS: tl.constexpr = (IN + 63) // 64
    if FORMAT == "float":
        columns = start + tl.arange(0, BLOCK)[None, :]
        weights = tl.load(rows + columns, mask=columns < IN, other=0).to(tl.float32)
    elif FORMAT == "int8":
        columns = start + tl.arange(0, BLOCK)[None, :]
        codes = tl.load(rows + columns, mask=columns < BLOCKS * 64, other=0).to(tl.int8, bitcast=True)
        weights = codes.to(tl.float32) * _load_float32(rows + BLOCKS * 64, True)
    else:
        pairs = start // 2 + tl.arange(0, BLOCK // 2)[None, :]
        codes = tl.load(rows + pairs, mask=pairs < BLOCKS * 32, other=0).to(tl.int32)
        blocks, rest = start // 64 + tl.arange(0, BLOCK // 64)[None, :], rows + BLOCKS * 32
        if FORMAT == "double":
            roots = tl.load(rest + 4 + blocks, mask=blocks < BLOCKS, other=0).to(tl.float32) * (1 / 255)
            scales = _load_float32(rest, True) * (roots * roots)
        else:
            scales = _load_float32(rest + 4 * blocks, blocks < BLOCKS)
        weights = tl.interleave(_look_up(levels, codes >> 4), _look_up(levels, codes & 15))
        weights = (weights.reshape(rows.shape[0], BLOCK // 64, 64) * scales[:, :, None]).reshape(rows.shape[0], BLOCK)
    return weights


if triton.knobs.runtime.interpret:

    @triton.jit
    def _look_up(levels, codes):
        return tl.load(levels + codes)

else:

    @triton.jit
    def _look_up(levels, codes):
        # As assembly, so that the values stay in the threads that hold the codes. `tl.load` would rearrange both.
        addresses = (levels + codes).to(tl.int64)
        return tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=f,l", [addresses], tl.float32, True, 1)


@triton.jit(do_not_specialize_on_alignment=["counts"])
def _unpack_kernel(
    data, levels, counts, out,
    HEIGHT: tl.constexpr, IN: tl.constexpr, STRIDE: tl.constexpr, FORMAT: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    matrix = tl.program_id(2).to(tl.int64)
    if counts is not None:  # noqa: SIM102 (the outer test is made at compile time)
        if tl.load(counts + matrix) == 0:
            return
    rows = matrix * HEIGHT + tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], HEIGHT - 1)
    start = tl.program_id(0) * BLOCK
    columns = start + tl.arange(0, BLOCK)[None, :]
    tl.store(
        out + rows * IN + columns, load_weights(data + rows * STRIDE, start, levels, IN, BLOCK, FORMAT), columns < IN
    )


def unpack(weight: Weight, counts: Tensor | None = None) -> Tensor:
    """Of a stack of experts, those whose count is zero are left unwritten."""
    if isinstance(weight, Tensor):
        return weight
    data, levels, format = reader_of(weight)
    *stack, height, width = weight.shape
    out = data.new_empty(weight.shape, dtype=weight.dtype)
    grid = blocks_of(width, 512), blocks_of(height, 8), stack[0] if stack else 1
    launch(_unpack_kernel, grid, data, levels, counts, out, height, width, data.shape[-1], format, 8, 512)
    return out
