"""A rank's shard of a parameter, and reading no more than that from a checkpoint in any layout."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.distributed.utils import is_dtensor

from keenvl.modeling.checkpoint.layout import Stored


def shard_of(weight: Any) -> Tensor:
    """What this rank holds of `weight`, as a plain tensor."""
    return weight.to_local() if is_dtensor(weight) else weight


def shaped_as_whole(weight: Tensor) -> Tensor:
    """A plain tensor with the shape of all shards together. Taking views of a DTensor would involve every rank."""
    return torch.empty(weight.shape, dtype=weight.dtype, device="meta") if is_dtensor(weight) else weight


def read_shard(
    whole: Tensor, index: Sequence[slice], views: Sequence[Stored], tensors: Mapping[str, Any], device: Any
) -> Tensor:
    """`whole[index]`, where `whole` is on the meta device and the checkpoint's `tensors` are `views` of it.

    A view is a box in `whole`, perhaps transposed: its offset gives the corner, and its strides give the axes.
    """
    start, stop = np.array([part.indices(size)[:2] for part, size in zip(index, whole.shape, strict=True)]).T
    shard = torch.empty((stop - start).tolist(), dtype=whole.dtype, device=device)
    for stored in views:
        corner = np.array(np.unravel_index(int(stored.view.storage_offset()), whole.shape))
        axes = [whole.stride().index(stride) for stride in stored.view.stride()]
        sides = np.ones_like(corner)
        sides[axes] = stored.view.shape
        low, high = np.maximum(start, corner), np.minimum(stop, corner + sides)
        if (low < high).all():
            origin = corner[axes]
            origin[0] -= stored.part * len(stored.view)
            source = tensors[stored.name][_box(low[axes] - origin, high[axes] - origin)]
            target = shard[_box(low - start, high - start)]
            target.as_strided(source.shape, [target.stride(axis) for axis in axes]).copy_(source)
    return shard


def _box(low: np.ndarray, high: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, low.tolist(), high.tolist()))
