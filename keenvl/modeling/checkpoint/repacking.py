"""Loading a checkpoint that another library quantised. Its codes and scales are moved into our rows, unchanged."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keenvl.kernels.packing import RUN, Packed, Packing
from keenvl.modeling.checkpoint.layout import Layout, Stored, store_by_expert
from keenvl.quantization.format import QuantisedWeight


def with_experts_as_stored(layout: Layout, tensors: Mapping[str, Any]) -> Layout:
    """Quantisers take a stack of experts apart into linear layers, whatever the 16-bit checkpoint does."""

    def adapted(name: str, tensor: Tensor) -> list[Stored]:
        views = layout(name, tensor)
        if len(views) != 1 or views[0].name in tensors:
            return views
        apart = store_by_expert(views[0].name, tensor)
        return apart if apart[0].name in tensors else views

    return adapted


class _Piece(NamedTuple):
    """One of the checkpoint's matrices, and its place in a parameter."""

    weight: QuantisedWeight
    place: tuple[int, ...]  # in the checkpoint's stack
    transposed: bool
    stored: Stored
    first_row: int  # among those of all the parameter's matrices
    height: int


def _pieces(name: str, shape: torch.Size, layout: Layout, tensors: Mapping[str, Any]) -> Iterator[_Piece | None]:
    """None for any that is not quantised, or is not a run of the parameter's rows."""
    numbers = torch.arange(shape[:-1].numel(), device="cpu").view(*shape[:-1], 1).expand(shape)
    for stored in layout(name, numbers):
        weight, view = tensors[stored.name], stored.view
        transposed = view.stride()[-2:] == (0, 1)
        is_rows = view.stride()[-2:] == (1, 0) and (stored.parts == 1 or view.ndim == 2)
        if not isinstance(weight, QuantisedWeight) or not (is_rows or (transposed and stored.parts == 1)):
            yield None
            continue
        rows = view[..., 0, :] if transposed else view[..., 0]
        for index in [(expert,) for expert in range(len(rows))] if view.ndim == 3 else [()]:
            yield _Piece(weight, index, transposed, stored, int(rows[index][0]), rows.shape[-1])


def _share_an_order(pieces: list[_Piece], height: int) -> bool:
    """Whether those that are one matrix to us do, as a gate and its partner should."""
    orders: dict[int, Any] = {}
    given: list[Any] = [piece.weight.order for piece in pieces]
    firsts = [orders.setdefault(piece.first_row // height, piece.weight.order) for piece in pieces]
    return all(map(torch.equal, firsts, given))


def shared_packing(name: str, shape: torch.Size, layout: Layout, tensors: Mapping[str, Any]) -> Packing | None:
    """That of a parameter's matrices in the checkpoint. None, for floats, unless they share one that kernels read."""
    found = list(_pieces(name, shape, layout, tensors))
    if not (pieces := [piece for piece in found if piece is not None]):
        return None
    packing, *others = {piece.weight.packing(piece.transposed) for piece in pieces}
    if others or len(pieces) < len(found):
        reason = "its matrices are not all quantised alike"
    elif (packing.group or 0) % RUN:
        reason = f"its groups of {packing.group} weights are not a multiple of {RUN}"
    elif packing.ordered and not _share_an_order(pieces, shape[-2]):
        reason = "a gate's columns are in another order than its partner's"
    else:
        return packing
    warnings.warn(f"{name} is held as floats, because {reason}.", stacklevel=2)
    return None


@dataclass
class RepackedParameter:
    """Looks to transformers' loader like a safetensors slice. Reading it fills the rows one matrix at a time."""

    name: str
    like: Tensor  # as floats
    device: Any
    layout: Layout
    tensors: Mapping[str, Any]
    packing: Packing

    def get_shape(self) -> list[int]:
        return list(self.packing.stored_shape(self.like.shape))

    def __getitem__(self, index: Any) -> Tensor:
        """The index is `...`, or a rank's run of a stack."""
        shape, height = self.get_shape(), self.like.shape[-2]
        wanted = range(self.like.shape[:-2].numel())
        if index is not Ellipsis:
            shape[0] = len(wanted := wanted[index[0]])
        data = torch.zeros(shape, dtype=torch.uint8, device=self.device)
        matrices = data.view(-1, *data.shape[-2:])
        for piece in filter(None, _pieces(self.name, self.like.shape, self.layout, self.tensors)):
            matrix, row = divmod(piece.first_row - wanted.start * height, height)
            if not 0 <= matrix < len(wanted):
                continue
            rows = piece.weight.rows(piece.place, self.device, piece.transposed)
            matrices[matrix, row : row + piece.height] = rows.chunk(piece.stored.parts)[piece.stored.part]
            if piece.weight.order is not None:
                Packed(matrices[matrix], self.packing).order.copy_(piece.weight.order)
        return data
