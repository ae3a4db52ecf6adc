"""The PTX that turns codes into their levels. Every instruction here exists from Ampere on.

For the tensor cores, a register holds a pair of 16-bit floats, the first in its low half.
"""

import functools
from dataclasses import asdict, dataclass, replace

import torch
from torch import Tensor

from keenvl.kernels.packing import LEVELS, Packing, Weight


def _both(value: float, dtype: torch.dtype) -> str:
    return hex(int(torch.tensor([value, value], dtype=dtype, device="cpu").view(torch.uint32)))


def _fma(dtype: torch.dtype) -> str:
    return "fma.rn.bf16x2" if dtype == torch.bfloat16 else "fma.rn.f16x2"


def _look_up(kind: str, dtype: torch.dtype) -> str:
    """`prmt` picks four of eight bytes by four nibbles, so three of them pick from a table of sixteen."""
    table = torch.tensor(LEVELS[kind], dtype=dtype, device="cpu").view(torch.uint8)
    lows, highs = (table[byte::2].contiguous().view(torch.uint32).tolist() for byte in (0, 1))
    # An instruction takes one constant. Were the other known to be one too, it would be copied in before each use.
    held = "".join(f"or.b32 t{index}, zero, {word};" for index, word in enumerate(lows[::2] + highs[::2]))
    two_bytes = (
        f"prmt.b32 a, t0, {lows[1]}, within; prmt.b32 b, t1, {lows[3]}, within; prmt.b32 low, a, b, half;"
        f"prmt.b32 a, t2, {highs[1]}, within; prmt.b32 b, t3, {highs[3]}, within; prmt.b32 high, a, b, half;"
    )
    return (
        ".reg .b32 a, b, zero, t<4>, within, half, low, high;"
        f"mov.b32 a, %lanemask_eq; mov.b32 b, %lanemask_lt; and.b32 zero, a, b; {held}"
        "and.b32 within, codes, 0x77777777; shr.u32 half, codes, 1; lop3.b32 half, half, 0x44444444, 0x32103210, 0xea;"
        f"{two_bytes} prmt.b32 $0, low, high, 0x4051; prmt.b32 $1, low, high, 0x6273;"
        "shr.u32 within, within, 16; shr.u32 half, half, 16;"
        f"{two_bytes} prmt.b32 $2, low, high, 0x4051; prmt.b32 $3, low, high, 0x6273;"
    )


def _whole_numbers(dtype: torch.dtype) -> float:
    """The power of two from which the mantissa counts in ones."""
    return 1 / torch.finfo(dtype).eps


def _int4(dtype: torch.dtype) -> str:
    base = _whole_numbers(dtype)
    return (
        f".reg .b32 a, firsts, one, bias; mov.b32 one, {_both(1, dtype)}; mov.b32 bias, {_both(-base - 8, dtype)};"
        "shr.u32 firsts, codes, 4;"
    ) + "".join(
        f"prmt.b32 a, firsts, codes, {0x4400 + 0x1111 * byte}; lop3.b32 a, a, 0x000f000f, {_both(base, dtype)}, 0xea;"
        f"{_fma(dtype)} ${byte}, a, one, bias;"
        for byte in range(4)
    )


def _signed(pair: int, dtype: torch.dtype) -> str:
    """The low byte of each half of `a`: seven bits less the eighth, each put in the mantissa of the same number."""
    base = _both(_whole_numbers(dtype), dtype)
    return (
        f"{{.reg .b32 b, minus; mov.b32 minus, {_both(-1, dtype)}; lop3.b32 b, a, 0x00800080, {base}, 0xea;"
        f"lop3.b32 a, a, 0x007f007f, {base}, 0xea; {_fma(dtype)} ${pair}, b, minus, a;}}"
    )


def _int8(dtype: torch.dtype) -> str:
    return ".reg .b32 a;" + "".join(
        f"prmt.b32 a, codes, 0, {places}; {_signed(pair, dtype)}" for pair, places in enumerate((0x4140, 0x4342))
    )


def byte_of_pairs(byte: int, dtype: torch.dtype) -> str:
    """Widens the first or the second int8 in each half of a register."""
    return f"{{.reg .b32 a; shr.u32 a, $1, {8 * byte}; {_signed(0, dtype)}}}"


def _e4m3(dtype: torch.dtype) -> str:
    """The bits are moved into place, and the exponent keeps its bias: `missing_factor` makes up for that."""
    shift, mask = (4, 0x87F087F0) if dtype == torch.bfloat16 else (7, 0xBF80BF80)
    return ".reg .b32 a;" + "".join(
        f"prmt.b32 a, codes, 0, {with_signs}; shl.b32 a, a, {shift}; and.b32 ${pair}, a, {mask};"
        for pair, with_signs in enumerate((0x9180, 0xB3A2))
    )


def _own_level(kind: str) -> str:
    """Lanes i and i + 16 of a warp get level i, as float32."""
    levels = torch.tensor(LEVELS[kind], dtype=torch.float32, device="cpu").view(torch.uint32).tolist()
    choices = (f"setp.eq.u32 mine, lane, {code}; selp.b32 $0, {bits}, $0, mine;" for code, bits in enumerate(levels))
    lane = "mov.b32 lane, %laneid; and.b32 lane, lane, 15;"
    return f"{{.reg .b32 lane; .reg .pred mine; {lane} mov.b32 $0, 0; {''.join(choices)}}}"


@dataclass(frozen=True, kw_only=True, eq=False)
class Reader(Packing):
    """A packing with the PTX for it. Kernels take it as one constant, all of which Triton's cache goes by."""

    own_level: str
    widen: str  # a register of codes to their levels, in pairs
    missing_factor: float  # which those levels must still be multiplied by
    subtract: str  # of pairs
    multiply: str


_WIDENERS = {"int4": _int4, "int8": _int8, "e4m3": _e4m3}


@functools.cache
def _reader(packing: Packing, dtype: torch.dtype) -> Reader:
    kind, half = packing.kind, torch.float16 if dtype == torch.float16 else torch.bfloat16
    widen = _WIDENERS[kind](half) if kind in _WIDENERS else _look_up(kind, half)
    return Reader(
        **asdict(replace(packing, dtype=dtype)),
        own_level=_own_level(kind) if kind in LEVELS else "",
        widen=f"{{.reg .b32 codes; mov.b32 codes, ${16 // packing.bits}; {widen}}}",
        missing_factor=1.0 if kind != "e4m3" else 2.0**120 if half == torch.bfloat16 else 2.0**8,
        subtract=f"{{.reg .b32 c; mov.b32 c, {_both(-1.0, half)}; {_fma(half)} $0, $2, c, $1;}}",
        multiply=f"{{.reg .b32 c; mov.b32 c, {_both(-0.0, half)}; {_fma(half)} $0, $1, $2, c;}}",
    )


def reader_of(weight: Weight, dtype: torch.dtype | None = None) -> Reader | None:
    """None for floats. `dtype` is that of the product, where autocast makes it another than the weight's."""
    return None if isinstance(weight, Tensor) else _reader(weight.packing, dtype or weight.dtype)
