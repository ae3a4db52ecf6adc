"""Reading quantised rows inside a kernel. `keenvl.kernels.packing` describes the bytes.

`rows` are pointers to the rows' first bytes, [rows, 1]. Columns past a row's end give finite rubbish.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.assembly import reader_of
from keenvl.kernels.fused.intrinsics import HAS_ASSEMBLY
from keenvl.kernels.fused.launch import blocks_of, launch
from keenvl.kernels.packing import Weight, levels_on

if HAS_ASSEMBLY:

    @triton.jit
    def _look_up(codes, PACKING: tl.constexpr):
        # The warp's lanes hold the table, twice, and a shuffle heeds only the low five bits of its index.
        own = tl.inline_asm_elementwise(PACKING.own_level, "=r", [], tl.int32, True, 1)
        return tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,r,r", [own, codes], tl.float32, True, 1
        )

else:

    @triton.jit
    def _look_up(codes, PACKING: tl.constexpr):
        table = tl.full((), levels_on(PACKING.kind, torch.device("cpu")).data_ptr(), tl.int64)
        return tl.load(table.to(tl.pointer_type(tl.float32)) + (codes & 15))


@triton.jit
def _from_e4m3(codes):
    # Ampere has no instruction for this. Sign, exponent and mantissa move into place, and the factor mends the bias.
    return ((codes << 24 >> 4) & -0x78100000).to(tl.float32, bitcast=True) * tl.full((), 2.0**120, tl.float32)


@triton.jit
def _levels(codes, PACKING: tl.constexpr):
    """As float32, from the low bits of int32 `codes`."""
    if PACKING.kind == "e4m3":
        levels = _from_e4m3(codes)
    elif PACKING.kind == "int8":  # in the mantissa of 2^23, as a conversion takes four times as long
        levels = (codes & 255 ^ 0x4B000080).to(tl.float32, bitcast=True) - (2.0**23 + 128)
    else:
        levels = _look_up(codes, PACKING)
    return levels


@triton.jit
def _load(pointers, IN_PLACE: tl.constexpr):
    """`IN_PLACE` loads into the threads that use the values. `tl.load` would choose others, and then move them."""
    dtype: tl.constexpr = pointers.dtype.element_ty
    if not (IN_PLACE and HAS_ASSEMBLY):
        values = tl.load(pointers)
    elif dtype == tl.uint8:
        values = tl.inline_asm_elementwise("ld.global.u8 $0, [$1];", "=r,l", [pointers], tl.int32, False, 1)
    elif dtype.primitive_bitwidth == 16:
        values = tl.inline_asm_elementwise(
            "ld.global.b16 $0, [$1];", "=h,l", [pointers], pointers.dtype.element_ty, False, 1
        )
    elif dtype.primitive_bitwidth == 32:
        values = tl.inline_asm_elementwise(
            "ld.global.b32 $0, [$1];", "=r,l", [pointers], pointers.dtype.element_ty, False, 1
        )
    else:
        values = tl.inline_asm_elementwise(
            "ld.global.b64 $0, [$1];", "=l,l", [pointers], pointers.dtype.element_ty, False, 1
        )
    return values


@triton.jit
def _for_groups(pointers, groups, IN_PLACE: tl.constexpr, PACKING: tl.constexpr):
    """As stored, the scales or the zero points that start at `pointers`."""
    kind: tl.constexpr = tl.uint8 if PACKING.scale_size == 1 else getattr(tl, PACKING.scales)
    return _load(pointers.to(tl.pointer_type(kind)) + groups, IN_PLACE)


@triton.jit
def _load_zeros(rows, groups, IN_PLACE: tl.constexpr, PACKING: tl.constexpr):
    return (
        _for_groups(rows + PACKING.zeros_at, groups, IN_PLACE, PACKING) if PACKING.zeros else tl.zeros((), tl.float32)
    )


@triton.jit
def _scales(stored, PACKING: tl.constexpr):
    """As float32, and without the row's factor."""
    if PACKING.scales == "root":
        roots = stored.to(tl.int32) & 255
        scales = (roots * roots).to(tl.float32) * (1 / 255**2)
    elif PACKING.scales == "e4m3":
        scales = _from_e4m3(stored.to(tl.int32))
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.jit
def load_factors(rows, IN_PLACE: tl.constexpr, PACKING: tl.constexpr):
    return (
        _load((rows + PACKING.code_bytes).to(tl.pointer_type(tl.float32)), IN_PLACE) if PACKING.scale_size == 1 else 1.0
    )


@triton.jit
def load_runs(rows, start, BLOCK: tl.constexpr, PACKING: tl.constexpr):
    """BLOCK columns in runs of 8, a run to a thread: their codes as one word, their scale and their zero point."""
    runs = tl.cast(start, tl.uint32) // 8 + tl.arange(0, BLOCK // 8)[None, :]
    if PACKING.padded_width % BLOCK:
        runs = tl.minimum(runs, PACKING.padded_width // 8 - 1)
    groups = runs // (PACKING.group // 8) if PACKING.groups > 1 else tl.zeros_like(runs)
    words = _load(rows.to(tl.pointer_type(tl.int32 if PACKING.bits == 4 else tl.int64)) + runs, True)
    return words, _for_groups(rows + PACKING.scales_at, groups, True, PACKING), _load_zeros(rows, groups, True, PACKING)


@triton.jit
def multiply_runs(runs, values, PACKING: tl.constexpr):
    """Each of `load_runs`' runs times its part of `values` [1, BLOCK], in float32 and without the row's factor."""
    words, scales, zeros = runs
    values, places = values.reshape(1, words.shape[1], 8), tl.arange(0, 8)[None, None, :]
    shifts = (places ^ 1) * 4 if PACKING.bits == 4 else places * 8
    sums = tl.sum(_levels((words[:, :, None] >> shifts).to(tl.int32), PACKING) * values, axis=2)
    if PACKING.zeros:
        sums -= zeros.to(tl.float32) * tl.sum(values, axis=2)
    return sums * _scales(scales, PACKING)


@triton.constexpr_function
def _span(packing, block):
    return math.gcd(packing.group or block, block)


@triton.jit
def _load_spans(rows, start, COUNT: tl.constexpr, SPAN: tl.constexpr, PACKING: tl.constexpr):
    """The scale and the zero point of each of COUNT spans of columns. No span lies in two groups."""
    if PACKING.group == SPAN:  # in this form, the compiler sees that they are neighbours
        groups = start // SPAN + tl.arange(0, COUNT)[None, :]
    else:
        groups = (start + tl.arange(0, COUNT)[None, :] * SPAN) // (PACKING.group or PACKING.padded_width)
    if PACKING.padded_width % (COUNT * SPAN):
        groups = tl.minimum(groups, PACKING.groups - 1)
    if PACKING.scale_size == 1 and PACKING.group == SPAN and COUNT >= 4:  # only whole words are fetched ahead
        places = tl.minimum(start // (4 * SPAN) + tl.arange(0, COUNT // 4)[None, :], (PACKING.groups - 1) // 4)
        words = tl.load((rows + PACKING.scales_at).to(tl.pointer_type(tl.int32)) + places)
        stored = tl.interleave(tl.interleave(words, words >> 16), tl.interleave(words >> 8, words >> 24))
    else:
        stored = _for_groups(rows + PACKING.scales_at, groups, False, PACKING)
    return _scales(stored, PACKING) * load_factors(rows, False, PACKING), _load_zeros(rows, groups, False, PACKING)


@triton.jit
def _repeat(values, WIDTH: tl.constexpr):
    ROWS: tl.constexpr = values.shape[0]
    COUNT: tl.constexpr = values.shape[1]
    return tl.broadcast_to(values[:, :, None], (ROWS, COUNT, WIDTH // COUNT)).reshape(ROWS, WIDTH)


@triton.jit
def _with_each_group(pairs, values, ASSEMBLY: tl.constexpr):
    both = _repeat(values.to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001, pairs.shape[1])
    return tl.inline_asm_elementwise(ASSEMBLY, "=r,r,r", [pairs, both], tl.int32, True, 1)


@triton.jit
def _in_16_bits(codes, scales, zeros, dtype: tl.constexpr, PACKING: tl.constexpr):
    """Two weights to a register all the way, so that taking them apart at the end costs no instruction."""
    registers: tl.constexpr = "=r,=r,=r,=r,r" if PACKING.bits == 4 else "=r,=r,r"
    pairs = tl.inline_asm_elementwise(PACKING.widen, registers, [codes], tl.int32, True, 16 // PACKING.bits)
    if PACKING.zeros:
        pairs = _with_each_group(pairs, zeros.to(dtype), tl.constexpr(PACKING.subtract))
    scales *= tl.full((), PACKING.missing_factor, tl.float32)
    pairs = _with_each_group(pairs, scales.to(dtype), tl.constexpr(PACKING.multiply))
    return tl.interleave(pairs.to(tl.int16).to(dtype, bitcast=True), (pairs >> 16).to(tl.int16).to(dtype, bitcast=True))


@triton.jit
def load_tile(rows, start, BLOCK: tl.constexpr, dtype: tl.constexpr, PACKING: tl.constexpr):
    """BLOCK columns of weights, as float32 or as the packing's dtype."""
    SPAN: tl.constexpr = _span(PACKING, BLOCK)
    pairs = start // 2 + tl.arange(0, BLOCK // 2)[None, :]
    pointers = (rows if PACKING.bits == 4 else rows.to(tl.pointer_type(tl.int16))) + pairs
    if PACKING.padded_width % BLOCK:
        codes = tl.load(pointers, mask=pairs < PACKING.padded_width // 2, other=0)
    else:
        codes = tl.load(pointers)
    scales, zeros = _load_spans(rows, start, BLOCK // SPAN, SPAN, PACKING)
    if HAS_ASSEMBLY and dtype != tl.float32:
        weights = _in_16_bits(codes, scales, zeros, dtype, PACKING)
    else:
        codes = codes.to(tl.int32)
        levels = _levels(
            tl.interleave(codes >> 4, codes) if PACKING.bits == 4 else tl.interleave(codes, codes >> 8), PACKING
        )
        if PACKING.zeros:
            levels -= _repeat(zeros.to(tl.float32), BLOCK)
        weights = (levels * _repeat(scales, BLOCK)).to(dtype)
    return weights


@triton.jit
def true_columns(matrix, columns, HEIGHT: tl.constexpr, PACKING: tl.constexpr):
    """Where the stored `columns` of the matrix at `matrix` belong."""
    if PACKING.ordered:
        order = (matrix + HEIGHT * PACKING.row_bytes).to(tl.pointer_type(tl.int32))
        columns = tl.load(order + columns, mask=columns < PACKING.width, other=0)
    return columns


@triton.jit
def _unpack_kernel(data, out, HEIGHT: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PACKING: tl.constexpr):
    matrix = tl.program_id(2).to(tl.int64)
    data += matrix * ((HEIGHT + PACKING.order_rows) * PACKING.row_bytes)
    rows = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None], HEIGHT - 1).to(tl.int64)
    start = tl.program_id(0) * BLOCK
    columns = start + tl.arange(0, BLOCK)[None, :]
    targets = out + (matrix * HEIGHT + rows) * PACKING.width + true_columns(data, columns, HEIGHT, PACKING)
    tl.store(
        targets, load_tile(data + rows * PACKING.row_bytes, start, BLOCK, tl.float32, PACKING), columns < PACKING.width
    )


def unpack(weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    *stack, height, width = weight.shape
    out = weight.data.new_empty(weight.shape, dtype=weight.dtype)
    grid = blocks_of(width, 512), blocks_of(height, 8), stack[0] if stack else 1
    launch(_unpack_kernel, grid, weight.data, out, height, 8, 512, PACKING=reader_of(weight))
    return out
