"""Quantised weights. Whatever format they came in, each row of a matrix is one self-contained run of bytes:

    codes | the row's factor, float32, if the scales are bytes | a scale for each group | a zero point for each group

A weight is `(level - zero point) * scale`, where the level is what its code stands for. Codes of 4 bits go two to a
byte, the first in the high half. A row is padded to whole blocks of 64 weights, and then to a multiple of 16 bytes. So
a quantised matrix is one plain uint8 tensor, which every tool can count, move and save.

Where the groups are not runs of neighbouring columns (GPTQ's act-order), the columns are stored sorted by group. A few
more rows then follow the matrix, which hold each stored column's true index as int32.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 64
RUN = 8  # a group is a multiple of this many weights, which one thread reads at a time
_FP4 = (0, 0.0625, 8, 12, 4, 6, 2, 3)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# What each 4-bit code stands for. The first two kinds are bitsandbytes'.
LEVELS = {
    "nf4": (
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634,
        0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": tuple(sign * level / 12 for sign in (1, -1) for level in _FP4),
    "e2m1": tuple(sign * level for sign in (1.0, -1.0) for level in _E2M1),
    "int4": tuple(map(float, range(-8, 8))),
}  # fmt: skip
BYTE_KINDS = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn}
# How a scale is stored. The two kinds of byte are multiplied by the row's factor, and a root q stands for (q / 255)^2.
SCALES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "root": torch.uint8,
}
CHUNK = 2**24  # weights converted at a time, which bounds the temporaries


@dataclass(frozen=True)
class Packing:
    """How a matrix is stored."""

    kind: str  # of code: one of LEVELS or BYTE_KINDS
    width: int  # of an unpacked row
    dtype: torch.dtype  # that the weights unpack to, and that products with them are computed in
    group: int | None = BLOCK  # weights to a scale; None for a whole row
    scales: str = "float32"
    zeros: bool = False  # whether there are zero points, which have the scales' type
    ordered: bool = False  # whether the columns are sorted by group

    @functools.cached_property
    def bits(self) -> int:
        return 4 if self.kind in LEVELS else 8

    @functools.cached_property
    def padded_width(self) -> int:
        return -(-self.width // BLOCK) * BLOCK

    @functools.cached_property
    def groups(self) -> int:
        return -(-self.padded_width // self.group) if self.group else 1

    @functools.cached_property
    def scale_size(self) -> int:
        return SCALES[self.scales].itemsize

    @functools.cached_property
    def code_bytes(self) -> int:
        return self.padded_width * self.bits // 8

    @functools.cached_property
    def scales_at(self) -> int:
        return self.code_bytes + (4 if self.scale_size == 1 else 0)

    @functools.cached_property
    def zeros_at(self) -> int:
        return self.scales_at + self.groups * self.scale_size

    @functools.cached_property
    def row_bytes(self) -> int:
        return -(-(self.zeros_at + self.zeros * self.groups * self.scale_size) // 16) * 16

    @functools.cached_property
    def order_rows(self) -> int:
        return -(-4 * self.width // self.row_bytes) if self.ordered else 0

    def stored_shape(self, shape: torch.Size) -> tuple[int, ...]:
        return *shape[:-2], shape[-2] + self.order_rows, self.row_bytes


class Packed(NamedTuple):
    data: Tensor  # uint8 [..., rows, row_bytes]
    packing: Packing

    @property
    def shape(self) -> torch.Size:
        *stack, rows, _ = self.data.shape
        return torch.Size((*stack, rows - self.packing.order_rows, self.packing.width))

    @property
    def dtype(self) -> torch.dtype:
        return self.packing.dtype

    @property
    def order(self) -> Tensor:
        """[..., width]: a view of each stored column's true index, where the packing is `ordered`."""
        return self.data[..., self.shape[-2] :, :].flatten(-2).view(torch.int32)[..., : self.packing.width]


Weight = Tensor | Packed


@functools.cache
def levels_on(kind: str, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(LEVELS[kind], dtype=torch.float32, device=device)


def _unpack_rows(rows: Tensor, packing: Packing) -> Tensor:
    def for_each_group(start: int) -> Tensor:
        return rows[:, start : start + packing.groups * packing.scale_size].view(SCALES[packing.scales]).float()

    codes, scales = rows[:, : packing.code_bytes], for_each_group(packing.scales_at)
    if packing.scale_size == 1:
        factor = rows[:, packing.code_bytes : packing.scales_at].view(torch.float32)
        scales = factor * ((scales / 255).square() if packing.scales == "root" else scales)
    if packing.bits == 8:
        levels = codes.view(BYTE_KINDS[packing.kind]).float()
    else:
        table = levels_on(packing.kind, rows.device)
        levels = torch.cartesian_prod(table, table)[codes.int()].flatten(1)
    if packing.group and (missing := -packing.padded_width % packing.group):
        levels = torch.nn.functional.pad(levels, (0, missing))
    levels = levels.view(len(rows), packing.groups, -1)
    if packing.zeros:
        levels -= for_each_group(packing.zeros_at)[..., None]
    return levels.mul_(scales[..., None]).flatten(1)[:, : packing.width]


def unpack(weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    (data, packing), (height, width) = weight, weight.shape[-2:]
    out, step = data.new_empty(weight.shape, dtype=weight.dtype), max(1, CHUNK // width)
    for matrix, target in zip(data.reshape(-1, *data.shape[-2:]), out.view(-1, height, width), strict=True):
        columns = Packed(matrix, packing).order.argsort() if packing.ordered else slice(None)
        for rows, part in zip(matrix[:height].split(step), target.split(step), strict=True):
            part.copy_(_unpack_rows(rows, packing)[:, columns])
    return out


def stored(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.data


def is_ordered(weight: Weight) -> bool:
    return isinstance(weight, Packed) and weight.packing.ordered


def format_of(weight: Weight) -> object:
    """Equal for matrices that one kernel can read side by side. One with an order of its own is like no other."""
    if isinstance(weight, Tensor):
        return weight.dtype
    packing = weight.packing
    return object() if packing.ordered else (packing.kind, packing.group, packing.scales, packing.zeros)


def with_data(weight: Weight, data: Tensor) -> Weight:
    """Other matrices in the same format."""
    return data if isinstance(weight, Tensor) else Packed(data, weight.packing)
