"""Quantised weights. Each row of a matrix is one self-contained run of bytes:

    4-bit                codes, two to a byte | a float32 scale for each block of 64
    4-bit, double        codes, two to a byte | the row's largest scale, float32 | a byte q for each block,
                                                whose scale is the largest times (q / 255)^2
    8-bit                int8 codes           | one float32 scale

A row is padded with zeros to whole blocks before it is quantised, and to a multiple of 16 bytes after. So a quantised
matrix is one plain uint8 tensor, which every tool can count, move, slice by row and save.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 64
_FP4 = (0, 0.0625, 8, 12, 4, 6, 2, 3)
# What each 4-bit code stands for. The codes are bitsandbytes' own, the first of a pair in the high half of its byte.
LEVELS = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634,
        0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": tuple(sign * level / 12 for sign in (1, -1) for level in _FP4),
}  # fmt: skip
KINDS = (*LEVELS, "int8")
CHUNK = 2**24  # weights converted at a time, which bounds the temporaries


class Packing(NamedTuple):
    kind: str
    double: bool  # the scales of 4-bit blocks are quantised too
    width: int  # of an unpacked row
    dtype: torch.dtype  # that the weights unpack to, and that products with them are computed in

    @property
    def blocks(self) -> int:
        return -(-self.width // BLOCK)

    @property
    def code_bytes(self) -> int:
        return self.blocks * (BLOCK if self.kind == "int8" else BLOCK // 2)

    @property
    def row_bytes(self) -> int:
        scale_bytes = 4 if self.kind == "int8" else 4 + self.blocks if self.double else 4 * self.blocks
        return -(-(self.code_bytes + scale_bytes) // 16) * 16


class Packed(NamedTuple):
    data: Tensor  # uint8 [..., rows, row_bytes]
    packing: Packing

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.data.shape[:-1], self.packing.width))

    @property
    def dtype(self) -> torch.dtype:
        return self.packing.dtype


Weight = Tensor | Packed


@functools.cache
def levels_on(kind: str, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(LEVELS[kind], dtype=torch.float32, device=device)


def _unpack_rows(rows: Tensor, packing: Packing) -> Tensor:
    codes, rest = rows[:, : packing.code_bytes], rows[:, packing.code_bytes :]
    first = rest[:, :4].view(torch.float32)
    if packing.kind == "int8":
        return (codes.view(torch.int8) * first)[:, : packing.width]
    if packing.double:
        scales = first * (rest[:, 4 : 4 + packing.blocks] / 255).square()
    else:
        scales = rest[:, : 4 * packing.blocks].view(torch.float32)
    levels = levels_on(packing.kind, rows.device)
    pairs = torch.cartesian_prod(levels, levels)[codes.int()]
    return (pairs.view(len(rows), -1, BLOCK) * scales[..., None]).flatten(1)[:, : packing.width]


def unpack(weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    out = weight.data.new_empty(weight.shape, dtype=weight.dtype)
    step = max(1, CHUNK // weight.packing.width)
    for source, target in zip(weight.data.flatten(0, -2).split(step), out.flatten(0, -2).split(step), strict=True):
        target.copy_(_unpack_rows(source, weight.packing))
    return out


def stored(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.data


def with_data(weight: Weight, data: Tensor) -> Weight:
    """Other rows in the same format."""
    return data if isinstance(weight, Tensor) else Packed(data, weight.packing)
