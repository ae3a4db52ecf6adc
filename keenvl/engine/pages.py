"""A pool of pages, and the index that finds a page by what it holds."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable

import torch

from keenvl.engine.budget import Budget, SlotBudget
from keenvl.engine.model import StateSpec

_FIRST_TOKENS = 4096


class PagePool:
    """Its stores start small and double, so a few requests take little memory, and none is reserved ahead.

    A page is in use, free, or idle: in use by no request, but still in the index until its room is needed.
    """

    def __init__(
        self, specs: dict[int, StateSpec], budget: Budget | SlotBudget, first_pages: int | None = None
    ) -> None:
        self._specs, self._budget = specs, budget
        self._first_pages = first_pages or _FIRST_TOKENS // budget.page_size
        self.clear()

    def clear(self) -> None:
        """Give all memory back."""
        self.stores = {layer: self._allocate(spec, 0) for layer, spec in self._specs.items()}
        self._users: list[int] = []
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # the least recently used first
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def capacity(self) -> int:
        return len(self._users)

    @property
    def in_use(self) -> int:
        return self.capacity - len(self._free) - len(self._idle)

    def has_room(self, count: int) -> bool:
        """Whether `count` more pages can be in use."""
        return self._budget.pages_allowed(self.in_use + count) == self.in_use + count

    def take(self, count: int, is_alone: bool) -> list[int] | None:
        """A request that `is_alone` may go beyond the budget, since no other could make room for it."""
        if not is_alone and not self.has_room(count):
            return None
        self._evict(min(count - len(self._free), len(self._idle) - self._budget.idle_pages))
        if (missing := count - len(self._free)) > 0:
            least = self.capacity + missing - len(self._idle)
            doubled = max(2 * self.capacity, self.capacity + missing, self._first_pages)
            try:
                self._grow(max(least, self._budget.pages_allowed(doubled)))
            except torch.OutOfMemoryError:
                self._budget.hold_back(max(self.capacity, least if is_alone else 0))
                if least > self.capacity and not is_alone:
                    self._grow(self.capacity)
                    return None
                self._grow(least)
        self._evict(count - len(self._free))
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._users[page] = 1
        return pages

    def give_back(self, pages: Iterable[int]) -> None:
        """Of these, the first will be evicted first."""
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def publish(self, page: int, key: Hashable) -> None:
        """Let other requests share a full page. It is never written again."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key

    def __contains__(self, key: Hashable) -> bool:
        return key in self._page_of

    def share(self, key: Hashable) -> int:
        page = self._page_of[key]
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def _evict(self, count: int) -> None:
        for _ in range(count):
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
            self._free.append(page)

    def _allocate(self, spec: StateSpec, pages: int) -> torch.Tensor:
        return torch.empty((pages * self._budget.page_size, *spec.shape), dtype=spec.dtype, device=spec.device)

    def _grow(self, capacity: int) -> None:
        """A layer at a time, so that the copy takes little memory."""
        capacity = max(capacity, self.capacity)  # which also shrinks the layers that grew before memory ran out
        kept = self.capacity * self._budget.page_size
        for layer, spec in self._specs.items():
            if len(self.stores[layer]) != capacity * self._budget.page_size:
                grown = self._allocate(spec, capacity)
                grown[:kept] = self.stores[layer][:kept]
                self.stores[layer] = grown
        self._free[:0] = reversed(range(self.capacity, capacity))
        self._users += [0] * (capacity - self.capacity)
