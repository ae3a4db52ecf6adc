"""One call of the decoder: flat tokens of any number of sequences, and where each keeps its keys and values.

Prefill, a chunk of one, decoding and checking several tokens at once are all this call. What the device needs of it is
packed into one array of integers, whose layout depends on a `Shape` alone. So a step takes one copy, and a CUDA graph
serves every batch that fits its shape.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from keenvl.kernels.operands import QUERY_TILE, Extent, PageTable
from keenvl.kernels.recurrence import StateTable

PAGE_SIZE = 64  # tokens: one block of keys for the attention kernels


class Pages(NamedTuple):
    """The pages of the layers that keep the same tokens."""

    layers: tuple[int, ...]
    starts: Sequence[np.ndarray]  # for each sequence, each page's first slot


class Shape(NamedTuple):
    tokens: int
    rows: int  # sequences that take the decode kernel
    tiles: int  # of the other sequences' queries
    wanted: int | None  # None: every token
    levels: int  # of picture features; 0 without any
    has_visual_tokens: bool
    groups: tuple[tuple[int, ...], ...]  # the layers of each page table
    depth: int
    page_size: int
    has_drafts: bool = False  # or each of `rows` has one token
    is_recurrent: bool = False
    caches_bytes: bool = False

    @functools.lru_cache(maxsize=1024)  # noqa: B019 (a shape is a few numbers)
    def rounded_up(self, sequences: int, step: int = 1) -> "Shape":
        """One of few shapes that holds this one, with room for `sequences`, and a multiple of `step` prompt tokens."""
        if not self.tiles and self.has_drafts:
            rows = _power_of_two(self.rows) if self.rows <= 64 else _multiple(self.rows, 256)
            return self._replace(tokens=min(_power_of_two(self.tokens), _multiple(self.tokens, 256)), rows=rows)
        if not self.tiles:
            rows = self.rows if self.rows <= 4 else min(_power_of_two(self.rows), _multiple(self.rows, 64))
            return self._replace(tokens=rows, rows=rows, wanted=None if self.wanted is None else rows)
        tokens = _multiple(self.tokens, max(step, 32 if self.tokens <= 128 else 64))
        most = sequences if self.has_drafts else max(sequences, self.wanted or 1)
        seats = 1 if most == 1 else next(16 * 4**power for power in range(16) if 16 * 4**power >= most)
        tiles = -(-tokens // QUERY_TILE) + min(seats, tokens) - 1
        wanted = tokens if self.has_drafts else seats
        return self._replace(tokens=tokens, rows=min(seats, tokens) if self.rows else 0, tiles=tiles, wanted=wanted)

    def holds(self, other: "Shape") -> bool:
        same_cache = (self.groups, self.depth, self.page_size) == (other.groups, other.depth, other.page_size)
        same_cache &= self.caches_bytes == other.caches_bytes
        same_kind = bool(self.tiles) == bool(other.tiles) and (self.wanted is None) == (other.wanted is None)
        same_kind &= self.has_drafts == other.has_drafts
        sizes = "tokens", "rows", "tiles", "wanted", "has_visual_tokens"
        is_larger = all((getattr(self, size) or 0) >= (getattr(other, size) or 0) for size in sizes)
        return same_cache and same_kind and is_larger and other.levels in (0, self.levels)


def _multiple(size: int, step: int) -> int:
    return size + -size % step


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


@functools.lru_cache(maxsize=256)
def _sections(shape: Shape) -> tuple[dict[str, tuple[slice, tuple[int, ...]]], int]:
    """Where each array lies, and where the pages begin, which run to the end."""
    tokens = shape.tokens
    sizes: dict[str, tuple[int, ...]] = {"ids": (tokens,), "positions": (tokens, 3), "addresses": (shape.depth,)}
    sizes |= {"is_visual": (tokens,), "ahead": (tokens,), "feature": (tokens,), "wanted": (shape.wanted or 0,)}
    if shape.is_recurrent:
        sizes["sequences"] = min(shape.rows + shape.tiles, tokens), 4
    for group in range(len(shape.groups)):
        sizes |= {f"slots{group}": (tokens,), f"rows{group}": (shape.rows, 4), f"tiles{group}": (shape.tiles, 4)}
    # Each begins on 16 bytes, or Triton would compile its kernels again.
    *starts, end = accumulate((_multiple(prod(size), 2) for size in sizes.values()), initial=0)
    places = zip(sizes.items(), starts, strict=True)
    return {name: (slice(start, start + prod(size)), size) for (name, size), start in places}, end


def _split(packed: Any, shape: Shape) -> dict[str, Any]:
    sections, end = _sections(shape)
    return {name: packed[place].reshape(size) for name, (place, size) in sections.items()} | {"pages": packed[end:]}


@dataclass
class DeviceBatch:
    ids: Tensor  # [N]
    positions: Tensor  # [N, 3]
    is_visual: Tensor | None  # [N]; None if no token is
    ahead: Tensor | None  # [N]; None if every sequence decodes
    features: Tensor | None  # [levels, tokens, H]
    feature: Tensor  # [N]: each token's index in `features`, or -1
    wanted: Tensor | None  # the tokens whose hidden states are wanted; None for all
    tables: dict[int, PageTable]  # by layer
    states: StateTable | None


@dataclass
class Batch:
    tokens: np.ndarray  # TOKEN [N]. Sequences that decode go first, to get the decode kernel
    counts: list[int]  # of each sequence's tokens here
    lengths: list[int]  # of each sequence, these tokens included
    stores: Sequence[Tensor]  # for each layer, contiguous [..., 2, G, D]
    pages: Sequence[Pages]
    page_size: int
    wanted: Sequence[int]  # the tokens whose logits are wanted, in order
    features: Tensor | None = None
    feature: np.ndarray | None = None
    sampled_ids: Tensor | None = None  # those of the first tokens, which have not reached the host
    decoding: int = 0  # where some have a draft after their token, how many sequences decode
    state_slots: np.ndarray | None = None  # [sequences, 2]: the recurrent state that each reads, and the one it writes

    @functools.cached_property
    def shape(self) -> Shape:
        rows = self.decoding or sum(takewhile((1).__eq__, self.counts))
        return Shape(
            tokens=len(self.tokens),
            rows=rows,
            tiles=sum(-(-count // QUERY_TILE) for count in self.counts[rows:]),
            wanted=None if rows == len(self.counts) and len(self.wanted) == len(self.tokens) else len(self.wanted),
            levels=0 if self.features is None else len(self.features),
            has_visual_tokens=bool(np.count_nonzero(self.tokens["is_visual"])),
            groups=tuple(group.layers for group in self.pages),
            depth=len(self.stores),
            page_size=self.page_size,
            has_drafts=bool(self.decoding),
            is_recurrent=self.state_slots is not None,
            caches_bytes=torch.int8 in map(attrgetter("dtype"), self.stores),
        )

    @functools.cached_property
    def _first_pages(self) -> list[list[int]]:
        """For each group and sequence, where its pages begin among all."""
        firsts = accumulate((len(starts) for group in self.pages for starts in group.starts), initial=0)
        return [[next(firsts) for _ in group.starts] for group in self.pages]

    def pack(self, shape: Shape) -> np.ndarray:
        """`shape` is this batch's, or one that holds it. Few rows decode sooner on lists than on NumPy's calls."""
        (sections, end), rows, size = _sections(shape), self.shape.rows, self.page_size
        packed = np.concatenate([np.zeros(end, np.int64), *(it for group in self.pages for it in group.starts)])

        def fill(name: str, values: Any) -> None:
            first = sections[name][0].start
            packed[first : first + len(values)] = values

        fill("ids", self.tokens["id"])
        fill("positions", self.tokens["position"].ravel())
        fill("addresses", list(map(Tensor.data_ptr, self.stores)))
        if shape.has_visual_tokens:
            fill("is_visual", self.tokens["is_visual"])
        if shape.levels:
            packed[sections["feature"][0]] = -1
        if self.feature is not None:
            fill("feature", self.feature)
        if shape.wanted:
            fill("wanted", self.wanted)

        edges = [0, *accumulate(self.counts)]
        if self.state_slots is not None:
            fill("sequences", np.column_stack([edges[:-1], self.counts, self.state_slots]).ravel())
        decoding = list(zip(self.lengths[:rows], edges, edges[1:], strict=False))
        for group, firsts in enumerate(self._first_pages):
            slots, table = list[int](), list[int]()
            for starts, first, (length, start, stop) in zip(self.pages[group].starts, firsts, decoding, strict=False):
                slots += [starts.item(at // size) + at % size for at in range(length - stop + start, length)]
                table += length, first, start, stop
            packed[sections[f"slots{group}"][0]] = -1
            fill(f"slots{group}", slots)
            # Rows of padding begin and end where the last real one ends.
            fill(f"rows{group}", table + [0, 0, edges[rows], edges[rows]] * (shape.rows - rows))
        if rows < len(self.counts):
            self._pack_prompts(_split(packed, shape), edges)
        return packed

    def _pack_prompts(self, parts: dict[str, np.ndarray], edges: list[int]) -> None:
        rows, lengths, bounds = self.shape.rows, np.array(self.lengths), np.array(edges)
        own, tokens = slice(edges[rows], edges[-1]), np.arange(edges[rows], edges[-1])
        sequence = np.arange(rows, len(self.counts)).repeat(self.counts[rows:])
        left = bounds[sequence + 1] - tokens  # of its sequence, from each token on
        columns = lengths[sequence] - left
        parts["ahead"][own] = np.minimum(self.tokens["ahead"][own], left - 1)
        heads = np.flatnonzero((tokens - bounds[sequence]) % QUERY_TILE == 0)
        heads = heads[np.argsort(-columns[heads])]  # those with the most keys go first
        tiles = np.stack([tokens[heads], np.minimum(left[heads], QUERY_TILE), columns[heads]], 1)
        page, offset = np.divmod(columns, self.page_size)
        for group, firsts in enumerate(self._first_pages):
            first_pages = np.array(firsts)[sequence]
            parts[f"slots{group}"][own] = parts["pages"][first_pages + page] + offset
            parts[f"tiles{group}"][: len(tiles)] = np.column_stack([tiles, first_pages[heads]])

    def view(self, shape: Shape, packed: np.ndarray, on_device: Tensor, features: Tensor | None) -> DeviceBatch:
        """The batch as layers take it, over a copy of `packed`."""
        parts, tables = _split(on_device, shape), dict[int, PageTable]()
        sequences = list(zip(accumulate(self.counts, initial=0), self.counts, self.lengths, strict=False))
        for group, firsts in enumerate(self._first_pages):
            extents = [Extent(*sequence, first) for sequence, first in zip(sequences, firsts, strict=True)]
            own = {name: parts[f"{name}{group}"] for name in ("slots", "rows", "tiles")}
            host = self.stores, self.page_size, extents, packed[_sections(shape)[1] :]
            table = PageTable(*host, parts["addresses"], parts["pages"], **own, has_drafts=shape.has_drafts)
            tables |= dict.fromkeys(shape.groups[group], table)
        states = None
        if shape.is_recurrent:
            listed = _split(packed, shape)["sequences"][: len(self.counts)]
            states = StateTable(self.stores, listed, parts["addresses"], parts["sequences"], not shape.tiles)
        return DeviceBatch(
            ids=parts["ids"],
            positions=parts["positions"],
            is_visual=parts["is_visual"] if shape.has_visual_tokens else None,
            ahead=parts["ahead"] if shape.tiles else None,
            features=features,
            feature=parts["feature"],
            wanted=None if shape.wanted is None else parts["wanted"],
            tables=tables,
            states=states,
        )

    def fill_in_sampled(self, on_device: Tensor) -> None:
        if self.sampled_ids is not None:
            on_device[: len(self.sampled_ids)].copy_(self.sampled_ids)  # the ids come first
