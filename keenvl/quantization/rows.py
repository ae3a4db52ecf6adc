"""A quantised matrix in its parts, as every format is read, and the rows of bytes that the kernels take it in."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from keenvl.kernels.packing import SCALES, Packing


class Parts(NamedTuple):
    """Of a matrix [N, K]. `keenvl.kernels.packing` says what they mean."""

    codes: Tensor  # [N, K], a byte for each
    scales: Tensor  # [N, groups]
    zeros: Tensor | None = None  # [N, groups]
    factor: Tensor | None = None  # [N, 1]


def _bytes(tensor: Tensor, count: int) -> Tensor:
    """Each row's, padded with zeros to `count`."""
    data = tensor.flatten().contiguous().view(torch.uint8).view(len(tensor), -1)
    return F.pad(data, (0, count - data.shape[1]))


def rows_of(parts: Parts, packing: Packing) -> Tensor:
    """uint8 [N, row_bytes]."""
    codes = _bytes(parts.codes, packing.padded_width)
    fields = [codes if packing.bits == 8 else codes[:, ::2] << 4 | codes[:, 1::2]]
    if parts.factor is not None:
        fields.append(_bytes(parts.factor.float(), 4))
    for values in (parts.scales, parts.zeros):
        if values is not None:
            fields.append(_bytes(values.to(SCALES[packing.scales]), packing.groups * packing.scale_size))
    return _bytes(torch.cat(fields, dim=1), packing.row_bytes)


def bytes_of(words: Tensor) -> Tensor:
    """Along the last axis, from each word's low end."""
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def nibbles(words: Tensor, places: Sequence[int] = (0, 1)) -> Tensor:
    """The 4-bit codes along the last axis, a byte for each. Code i of a run is its nibble `places[i]`, the lowest 0."""
    data = bytes_of(words).unflatten(-1, (-1, len(places) // 2))
    halves = data & 15, data >> 4
    return torch.stack([halves[place % 2][..., place // 2] for place in places], dim=-1).flatten(-2)


def unsigned(words: Tensor, bits: int) -> Tensor:
    """The codes along the last axis, from each word's low end."""
    return nibbles(words) if bits == 4 else bytes_of(words)


def integer_parts(codes: Tensor, scales: Tensor, zeros: Tensor | None, bits: int) -> Parts:
    """From `unsigned` codes and zero points, whose middle value is our level 0."""
    middle = 1 << bits - 1
    return Parts(codes if bits == 4 else codes ^ middle, scales, None if zeros is None else zeros.short() - middle)
