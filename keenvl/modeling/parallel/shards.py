"""A rank's shard of a parameter, and reading no more than that from a checkpoint in any layout."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from keenvl.kernels.packing import Packed, Packing, Weight, stored, unpack
from keenvl.modeling.checkpoint.layout import Stored
from keenvl.modeling.layers.weights import weight_of
from keenvl.quantization.cutting import cut_columns, packing_of_columns


class Shard(NamedTuple):
    whole: Weight  # on the meta device
    own: Weight  # likewise
    axis: int
    runs: tuple[range, ...]  # along it, side by side. Without any, the rank holds zeros


def hold_shard(module: Any, name: str, axis: int, runs: tuple[range, ...]) -> Shard:
    """Replace a parameter that is not loaded yet with room for a part of it."""
    shape = list((whole := weight_of(module, name)).shape)
    shape[axis] = sum(map(len, runs)) or shape[axis]
    packing: Packing | None = whole.packing if isinstance(whole, Packed) else None
    if packing is not None and axis == len(shape) - 1 and (packing := packing_of_columns(packing, runs[0])) is None:
        warnings.warn(
            "A quantised matrix in act-order, or with very few columns, cannot be cut between its columns. Each rank "
            "holds its part of those as floats. With ep_size, experts stay whole and packed.",
            stacklevel=1,
        )
    if packing is None:
        room = torch.empty(shape, dtype=whole.dtype, device="meta")
    else:
        room = torch.empty(packing.stored_shape(torch.Size(shape)), dtype=torch.uint8, device="meta")
        module.packings = module.packings | {name: packing}
    setattr(module, name, nn.Parameter(room, requires_grad=False))
    return Shard(whole, weight_of(module, name), axis, runs)


@dataclass
class LazyShard:
    """Looks to transformers' loader like a safetensors slice, as the `source` of the whole parameter does."""

    source: Any
    shard: Shard

    def get_shape(self) -> list[int]:
        return list(stored(self.shard.own).shape)

    def __getitem__(self, unused: Any) -> Tensor:
        whole, own, axis, runs = self.shard
        if not runs:
            return torch.zeros_like(self.source[...])
        is_in_stack = len(whole.shape) == 3 and axis == 0
        if isinstance(whole, Tensor) or is_in_stack:
            parts = [self.source[(*[slice(None)] * axis, slice(run.start, run.stop))] for run in runs]
            return parts[0] if len(parts) == 1 else torch.cat(parts, axis)

        # The whole is quantised first, so that every scale is the one that a whole model has.
        data = self.source[...]
        if axis < data.ndim - 1:
            order = range(whole.shape[-2], data.shape[-2])
            return torch.cat([data.narrow(axis, run.start, len(run)) for run in (*runs, order)], axis)
        out, columns = torch.empty_like(stored(own), device=data.device), runs[0]
        for rows, target in zip(data.view(-1, *data.shape[-2:]), out.view(-1, *out.shape[-2:]), strict=True):
            matrix = Packed(rows, whole.packing)
            if isinstance(own, Packed):
                target.copy_(cut_columns(matrix, columns, own.packing))
            else:
                target.copy_(unpack(matrix)[:, columns.start : columns.stop])
        return out


def read_shard(
    whole: Tensor, index: Sequence[slice], views: Sequence[Stored], tensors: Mapping[str, Any], device: Any
) -> Tensor:
    """`whole[index]`, where `whole` is on the meta device and the checkpoint's `tensors` are `views` of it.

    A view is a box in `whole`, perhaps transposed: its offset gives the corner, and its strides give the axes.
    """
    index = (*index, *[slice(None)] * (whole.ndim - len(index)))
    start, stop = np.array([part.indices(size)[:2] for part, size in zip(index, whole.shape, strict=True)]).T
    shard = torch.empty((stop - start).tolist(), dtype=whole.dtype, device=device)
    for item in views:
        corner = np.array(np.unravel_index(int(item.view.storage_offset()), whole.shape))
        strides = item.view.stride()  # an axis of one shares its stride with the axis before it
        axes = list(range(whole.ndim)) if strides == whole.stride() else list(map(whole.stride().index, strides))
        sides = np.ones_like(corner)
        sides[axes] = item.view.shape
        low, high = np.maximum(start, corner), np.minimum(stop, corner + sides)
        if (low < high).all():
            origin = corner[axes]
            origin[0] -= item.part * len(item.view)
            source = tensors[item.name][_box(low[axes] - origin, high[axes] - origin)]
            target = shard[_box(low - start, high - start)]
            target.as_strided(source.shape, [target.stride(axis) for axis in axes]).copy_(source)
    return shard


def _box(low: np.ndarray, high: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, low.tolist(), high.tolist()))
