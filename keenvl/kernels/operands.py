"""The structured arguments that every back end takes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from keenvl.kernels.packing import Weight

QUERY_TILE = 128  # tokens of a prompt that one program attends for
DRAFT_SPAN = 16  # the most tokens of a decoding sequence in one step: its last, and a draft


def pinned(values: object, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Host data, in memory from which `device` can copy it later."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: object, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy host data to `device` without waiting for the work queued there."""
    return pinned(values, device, dtype).to(device, non_blocking=device.type == "cuda")


def product_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """What a matrix product of `dtype` runs in, which autocast may decide."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else dtype


def index_of(rows: list[int], device: torch.device) -> slice | Tensor:
    """A slice where they lie in a row, which saves a copy to the device and a gather there."""
    first, stop = rows[0], rows[0] + len(rows)
    return slice(first, stop) if rows == list(range(first, stop)) else upload(rows, device)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


def upload_meanwhile(tensor: Tensor, device: torch.device) -> Tensor:
    """`upload` for megabytes, which a GPU copies while it runs the work that is queued before them."""
    with torch.cuda.stream(_copy_stream(device)):
        copy = upload(tensor, device)
    (main := torch.cuda.current_stream(device)).wait_stream(_copy_stream(device))
    copy.record_stream(main)
    return copy


class Norm(NamedTuple):
    """An RMS norm, which scales by `weight + offset`."""

    weight: Tensor
    eps: float
    offset: float = 0.0


class Rotation(NamedTuple):
    """RoPE as `x * cos + partner(x) * sin`. The tables are float32 [N, D], and `sin` carries the sign."""

    cos: Tensor
    sin: Tensor
    adjacent: bool  # a channel's partner is its neighbour, not the one half a head away
    span: int = 0  # or half a run of so many channels away

    @property
    def pairing(self) -> int:
        """The length of the runs of channels whose two halves are partners."""
        return 2 if self.adjacent else self.span or self.cos.shape[1]

    def on(self, device: torch.device) -> "Rotation":
        return self if self.cos.device == device else self._replace(cos=self.cos.to(device), sin=self.sin.to(device))


class Routing(NamedTuple):
    """Each token's experts and their weights, both [N, K]. A token of another group has id E and weight 0."""

    ids: Tensor
    weights: Tensor


class LowRank(NamedTuple):
    """LoRA: a matrix plus `scale * up @ down`. For a stack of experts, both have a leading axis E."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class DenseWeights(NamedTuple):
    gate: Weight  # [W, H]
    up: Weight  # [W, H]
    down: Weight  # [H, W]
    activation: str = "silu"

    @property
    def matrices(self) -> tuple[Weight, Weight, Weight]:
        return self.gate, self.up, self.down


class ExpertWeights(NamedTuple):
    gate_up: Weight  # [E, 2W, H]
    down: Weight  # [E, H, W]
    gate_up_lora: LowRank | None = None
    down_lora: LowRank | None = None
    activation: str = "silu"

    @property
    def matrices(self) -> tuple[Weight, Weight]:
        return self.gate_up, self.down


class DrawParams(NamedTuple):
    """What sampling does to a row's scores before the draw, in this order."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def sharpness(self) -> float:
        """1 / temperature, within float32."""
        limits = torch.finfo(torch.float32)
        return min(max(1 / float(self.temperature), limits.tiny), limits.max / 2)


class Span(NamedTuple):
    """Columns of one row that attend to each other: a prompt less its padding, a packed document or a picture."""

    row: int
    start: int
    stop: int


class Segments(NamedTuple):
    """A row's spans and the gaps between them, on the device, so that one CUDA graph serves any."""

    edges: Tensor  # int32: where each begins, and where the last ends. It may end in empty ones
    in_span: Tensor  # [T]


@dataclass
class AttentionPlan:
    """Who attends to whom. Keys cover all L columns; queries are the last T of them."""

    spans: list[Span]
    causal: bool
    mask: Tensor | None = None  # [B, 1, T, L], in place of spans that cannot express it
    window: int | None = None  # a query sees this many keys, its own included
    scale: float | None = None  # of the scores, if not 1 / sqrt(D)
    ahead: Tensor | None = None  # [B, T]: how many of the keys after its own each query sees too
    is_callers: bool = False  # then `mask` is all there is to it, in every layer
    segments: Segments | None = None  # in place of the spans of a single row, with gradients
    _tables: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)

    def table(self, device: torch.device) -> Tensor:
        """The spans as int32 [spans, 3], uploaded once for all layers."""
        if device not in self._tables:
            self._tables[device] = upload(self.spans, device, torch.int32)
        return self._tables[device]


class Extent(NamedTuple):
    """One sequence's part of a batch."""

    start: int  # its first token among the batch's
    tokens: int  # new in this step
    length: int  # cached and new together
    first_page: int  # where its pages begin in the page table


@dataclass(frozen=True)
class PageTable:
    """Where the sequences of a batch keep their keys and values.

    A layer's store is a run of slots [2, G, D], one for each token, and a page is `page_size` slots in a row. Kernels
    read all of this from device memory, so one CUDA graph serves any cache, wherever it lies and however it grows.
    """

    stores: Sequence[Tensor]  # contiguous, one for each layer
    page_size: int
    extents: Sequence[Extent]
    host_pages: np.ndarray
    # int64, on the device. All but the first two may end in padding.
    addresses: Tensor  # [layers]: of the stores
    pages: Tensor  # each page's first slot
    slots: Tensor  # [N]: where each new token goes; -1 for padding
    rows: Tensor  # [rows, 4]: length, first page, start and end of the leading sequences, which decode
    tiles: Tensor  # [tiles, 4]: start, tokens, first column and first page of each QUERY_TILE of the others
    has_drafts: bool = False  # or each of `rows` has one token

    def on(self, device: torch.device) -> "PageTable":
        if self.slots.device == device:
            return self
        names = "addresses", "pages", "slots", "rows", "tiles"
        return replace(self, **{name: getattr(self, name).to(device) for name in names})

    @functools.cached_property
    def runs(self) -> list[tuple[slice, slice | Tensor, int]]:
        """For each run of equally shaped sequences: its tokens, the slots of all its keys, and how many they are."""
        found = []
        for (tokens, length), group in groupby(self.extents, lambda extent: (extent.tokens, extent.length)):
            extents, columns = list(group), np.arange(length)
            pages = np.array([[extent.first_page] for extent in extents]) + columns // self.page_size
            slots = (self.host_pages[pages] + columns % self.page_size).ravel()
            in_a_row = (np.diff(slots) == 1).all()
            keys = slice(slots[0], slots[-1] + 1) if in_a_row else upload(slots, self.slots.device)
            found.append((slice(extents[0].start, extents[-1].start + tokens), keys, len(extents)))
        return found
