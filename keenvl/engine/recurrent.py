"""The state of recurrent layers, which has one size however long a request is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keenvl.engine.budget import Budget
from keenvl.engine.model import StateSpec
from keenvl.engine.pages import PagePool
from keenvl.engine.request import Request
from keenvl.kernels.recurrence import NO_SLOT

_FIRST_SLOTS = 4


@dataclass
class _Held:
    current: int = NO_SLOT  # the state at `request.computed`
    next: int = NO_SLOT  # that a step writes
    next_length: int = 0


class RecurrentState:
    """A `LayerState` in which each step reads one slot and writes another.

    So a failed step leaves the old state whole, and a slot at a page's end in a prompt can be shared as it is.
    """

    takes_drafts, has_snapshots = False, True

    def __init__(self, specs: Sequence[StateSpec | None], budget: Budget) -> None:
        own = {layer: spec for layer, spec in enumerate(specs) if spec is not None and spec.is_recurrent}
        self.pool, self._size = PagePool(own, budget.slots, _FIRST_SLOTS), budget.page_size
        self._held: dict[Request, _Held] = {}

    def resumable(self, request: Request) -> set[int]:
        pages = range(min(request.length - 1, request.prompt_length) // self._size)
        return {0} | {(page + 1) * self._size for page in pages if request.page_key(page, self._size) in self.pool}

    def fork(self, request: Request) -> None:
        page = request.computed // self._size - 1
        self._held[request] = _Held(self.pool.share(request.page_key(page, self._size)) if page >= 0 else NO_SLOT)

    def has_room(self, growth: Sequence[tuple[Request, int]]) -> bool:
        helds = [self._held[request] for request, _ in growth]
        return self.pool.has_room(
            2 * len(helds) - len({it for held in helds for it in (held.current, held.next)} - {NO_SLOT})
        )

    def reserve(self, request: Request, length: int, is_alone: bool) -> bool:
        held = self._held[request]
        if held.next == NO_SLOT:
            if (slots := self.pool.take(1, is_alone)) is None:
                return False
            [held.next] = slots
        held.next_length = length
        return True

    def commit(self, request: Request) -> None:
        held = self._held[request]
        if held.next == NO_SLOT or held.next_length != request.computed:
            return
        self._give_back(held.current)
        held.current, held.next = held.next, NO_SLOT
        pages, rest = divmod(request.computed, self._size)
        if not rest and request.computed <= request.prompt_length and request.weights is not None:
            self.pool.publish(held.current, request.page_key(pages - 1, self._size))

    def roll_back(self, request: Request) -> None:
        held = self._held[request]
        self._give_back(held.next)
        held.next = NO_SLOT

    def release(self, request: Request) -> None:
        self.roll_back(request)
        self._give_back(self._held.pop(request).current)

    def clear(self) -> None:
        self._held = {}
        self.pool.clear()

    def slots_of(self, requests: Sequence[Request]) -> np.ndarray:
        return np.array([(held.current, held.next) for held in map(self._held.__getitem__, requests)])

    def _give_back(self, slot: int) -> None:
        if slot != NO_SLOT:
            self.pool.give_back([slot])
