"""Taking a run of columns from a quantised matrix, with no weight changed."""

from dataclasses import replace
from math import gcd

import torch
from torch import Tensor

from keenvl.kernels.packing import RUN, SCALES, Packed, Packing
from keenvl.quantization.rows import Parts, nibbles, rows_of


def packing_of_columns(packing: Packing, columns: range) -> Packing | None:
    """A cut inside a group makes the groups smaller. None if they would be too small, or are scattered."""
    group = packing.group and gcd(packing.group, columns.start)
    if packing.ordered or (group or 0) % RUN:
        return None
    cut = replace(packing, width=len(columns), group=group)
    return replace(cut, group=None) if (group or 0) > cut.padded_width else cut


def cut_columns(matrix: Packed, columns: range, cut: Packing) -> Tensor:
    data, packing = matrix
    firsts = columns.start + torch.arange(cut.groups, device=data.device) * (cut.group or 0)
    groups = (firsts // (packing.group or packing.padded_width)).clamp(max=packing.groups - 1)

    def for_each_group(start: int) -> Tensor:
        field = data[:, start : start + packing.groups * packing.scale_size].unflatten(1, (packing.groups, -1))
        return field[:, groups].flatten().view(SCALES[packing.scales]).view(len(data), -1)

    codes = data[:, : packing.code_bytes]
    codes = (codes if packing.bits == 8 else nibbles(codes, (1, 0)))[:, columns.start : columns.stop]
    factor = data[:, packing.code_bytes : packing.scales_at].view(torch.float32) if packing.scale_size == 1 else None
    zeros = for_each_group(packing.zeros_at) if packing.zeros else None
    return rows_of(Parts(codes, for_each_group(packing.scales_at), zeros, factor), cut)
