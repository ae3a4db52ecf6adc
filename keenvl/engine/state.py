"""What the layers remember of each request between steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from keenvl.engine.batch import Pages
from keenvl.engine.budget import Budget
from keenvl.engine.model import StateSpec
from keenvl.engine.pages import PagePool
from keenvl.engine.request import Request


class LayerState(Protocol):
    """The state of all layers of one kind. The scheduler knows no more of it than this.

    A step writes only where `reserve` made room, and the state still stands at `request.computed` until `commit`. So a
    step that fails can be run again. A state that is overwritten in place, as a recurrent one is, keeps two copies.
    """

    takes_drafts: bool  # `commit` may stand at any token of the last step, and not only at its end
    has_snapshots: bool  # others can fork only from a page's end at which a step has stopped

    def resumable(self, request: Request) -> set[int]:
        """The lengths of `request`'s prefixes, 0 included, whose state other requests have left."""

    def fork(self, request: Request) -> None:
        """Start from the state at `request.computed`, which is one of those lengths."""

    def has_room(self, growth: Sequence[tuple[Request, int]]) -> bool:
        """Whether each of these requests could reach that length, all at once."""

    def reserve(self, request: Request, length: int, is_alone: bool) -> bool:
        """Make room for a step that ends at `length`, or say that there is none."""

    def commit(self, request: Request) -> None:
        """The state now stands at `request.computed`, and others may fork from it."""

    def roll_back(self, request: Request) -> None:
        """Give up whatever lies beyond `request.computed`."""

    def release(self, request: Request) -> None: ...

    def clear(self) -> None:
        """Free all memory, and forget every request."""


@dataclass
class _Held:
    pages: list[int] = field(default_factory=list)
    dropped: int = 0  # pages at the front, which the window has left behind
    published: int = 0
    starts: np.ndarray | None = None  # `pages` as a batch takes them


class PagedState:
    """Keys and values in pages. Layers with a window give a page back once no query can see it."""

    takes_drafts, has_snapshots = True, False

    def __init__(self, specs: dict[int, StateSpec], budget: Budget) -> None:
        self.pool, self.layers = PagePool(specs, budget), tuple(specs)
        self._window, self._budget, self._size = specs[self.layers[0]].window, budget, budget.page_size
        self._held: dict[Request, _Held] = {}

    @classmethod
    def for_layers(cls, specs: Sequence[StateSpec | None], budget: Budget) -> list["PagedState"]:
        """One for each size of window."""
        groups: dict[int | None, dict[int, StateSpec]] = {}
        for layer, spec in enumerate(specs):
            if spec is not None and not spec.is_recurrent:
                groups.setdefault(spec.window, {})[layer] = spec
        return [cls(group, budget) for group in groups.values()]

    def _pages_for(self, length: int) -> int:
        return -(-length // self._size)

    def _out_of_sight(self, length: int) -> int:
        """How many pages no token after the first `length` can see."""
        return 0 if self._window is None else max(0, length + 1 - self._window) // self._size

    def resumable(self, request: Request) -> set[int]:
        lengths, first_held = {0}, 0
        for page in range((request.length - 1) // self._size):  # the last token always runs, for its logits
            if request.page_key(page, self._size) not in self.pool:
                first_held = page + 1
                if self._window is None:
                    break
            if first_held <= self._out_of_sight(length := (page + 1) * self._size):
                lengths.add(length)
        return lengths

    def fork(self, request: Request) -> None:
        dropped, count = self._out_of_sight(request.computed), request.computed // self._size
        shared = [self.pool.share(request.page_key(page, self._size)) for page in range(dropped, count)]
        self._held[request] = _Held([0] * dropped + shared, dropped, count)

    def has_room(self, growth: Sequence[tuple[Request, int]]) -> bool:
        def missing(request: Request, length: int) -> int:
            count = max(0, self._pages_for(length) - len(self._held[request].pages))
            return count if self._window is None else min(count, self._pages_for(self._window + self._budget.tokens))

        return self.pool.has_room(sum(missing(*pair) for pair in growth))

    def reserve(self, request: Request, length: int, is_alone: bool) -> bool:
        held = self._held[request]
        if (missing := self._pages_for(length) - len(held.pages)) > 0:
            if (pages := self.pool.take(missing, is_alone)) is None:
                return False
            held.pages += pages
            held.starts = None
        return True

    def commit(self, request: Request) -> None:
        held = self._held[request]
        if request.weights is not None:
            full = min(request.computed, request.known) // self._size
            for page in range(max(held.published, held.dropped), full):
                self.pool.publish(held.pages[page], request.page_key(page, self._size))
            held.published = full
        if (dropped := self._out_of_sight(request.computed)) > held.dropped:
            self.pool.give_back(held.pages[held.dropped : dropped])
            held.dropped = dropped

    def roll_back(self, request: Request) -> None:
        held, kept = self._held[request], self._pages_for(request.computed)
        self.pool.give_back(reversed(held.pages[kept:]))
        held.pages, held.starts = held.pages[:kept], None

    def release(self, request: Request) -> None:
        held = self._held.pop(request)
        self.pool.give_back(reversed(held.pages[held.dropped :]))  # a prefix is of use without its end

    def clear(self) -> None:
        self._held = {}
        self.pool.clear()

    def pages_of(self, requests: Sequence[Request]) -> Pages:
        starts = []
        for held in map(self._held.__getitem__, requests):
            if held.starts is None:
                held.starts = np.array(held.pages, np.int64) * self._size
            starts.append(held.starts)
        return Pages(self.layers, starts)
