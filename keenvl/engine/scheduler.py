"""Which requests run in a step, and how many tokens of each.

Every request that is decoding gets its token and its draft, and prompts fill what is left of the step, oldest first. A
request starts when its prompt fits beside the others. If pages run out all the same, the youngest is preempted: it
gives up its state, keeps its tokens, and later computes that state again.
"""

import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from transformers.generation.continuous_batching.requests import RequestStatus

from keenvl.engine.budget import Budget
from keenvl.engine.request import Request
from keenvl.engine.reuse import REWRITTEN_TOKENS
from keenvl.engine.state import LayerState

HEADROOM = 128  # tokens of each answer that must fit before another request starts, or it would soon be preempted
_LOOK_AHEAD = 256  # waiting requests


class Chunk(NamedTuple):
    request: Request
    tokens: int
    draft: Sequence[int] = ()  # guessed tokens, which run after those


Drafting = Callable[[Sequence[Request]], dict[Request, list[int]]]  # for some of the requests that decode in a step


def _next_chunk(request: Request) -> int:
    to_stops = (stop - request.computed for stop in request.stops if stop > request.computed)
    return min(request.pending, request.params.chunk or request.pending, *to_stops)


def _to_end_of_picture(request: Request, count: int) -> int:
    """A chunk may start inside a picture that attends both ways, but it cannot end there."""
    end = request.computed + count
    return count + int(request.prompt.tokens["ahead"][end - 1]) if count and end < request.prompt_length else count


class Scheduler:
    def __init__(self, states: Sequence[LayerState], budget: Budget) -> None:
        self._states, self._budget = states, budget
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, None] = {}  # the oldest first
        self._last_turns: dict[str | None, int] = {}  # by adapter
        self.steps = self.preemptions = 0

    def follow(self, weights: Hashable) -> None:
        for request in self.running:
            if request.weights != weights:
                request.weights = None

    def plan(self, ready: Sequence[Request], tokens: int, rows: int, drafting: Drafting | None = None) -> list[Chunk]:
        """A step of running requests under one adapter, with its state reserved. Those that decode come first."""
        if not ready:
            return []
        adapter = min((request.params.adapter for request in ready), key=lambda name: self._last_turns.get(name, -1))
        self._last_turns[adapter] = self.steps
        ready = [request for request in ready if request.params.adapter == adapter][:rows]

        drafts = drafting([request for request in ready if request.is_decoding]) if drafting else {}
        taken = sum(request.pending == 1 for request in ready) + sum(map(len, drafts.values()))
        left = max(tokens - taken, -(-tokens // 2))
        chunks = []
        for request in ready:
            if request not in self.running:  # an older one needed its pages
                break
            if (count := request.pending) > 1:
                count = _to_end_of_picture(request, min(_next_chunk(request), left))
                left = max(0, left - count)
            if count and self._reserve(request, request.computed + count):
                chunks.append(Chunk(request, count))
        if drafts:  # last, since no request gives up its pages for a guess
            chunks = [self._with_draft(chunk, drafts.get(chunk.request)) for chunk in chunks]
        return sorted(
            chunks, key=lambda it: (it.tokens > 1, not it.request.is_decoding, it.request.known == it.request.length)
        )

    def _with_draft(self, chunk: Chunk, draft: list[int] | None) -> Chunk:
        request = chunk.request
        has_room = draft and all(it.reserve(request, request.length + len(draft), False) for it in self._states)
        return chunk._replace(draft=draft) if draft and has_room else chunk

    def admit(self, weights: Hashable, tokens: int) -> None:
        """No more than the step can work on, so that the later ones find what the earlier have cached by then."""
        if not self.waiting:
            return
        prefilling = [request for request in self.running if request.pending > 1]
        queued, passed_over = sum(map(_next_chunk, prefilling)), []
        while self.waiting and queued < tokens and len(self.running) < self._budget.rows:
            request = self.waiting.popleft()
            request.weights = weights
            resumable = [state.resumable(request) for state in self._states]
            cached, size = max(set.intersection(*resumable)), self._budget.page_size
            if any(state.has_snapshots for state in self._states):
                # Where it parts from an earlier prompt, and where a next turn or another sample would part from it.
                ends = request.prompt_length - REWRITTEN_TOKENS, request.prompt_length - 1
                request.stops = {max(map(max, resumable)), *(end // size * size for end in ends)}
            if provider := next((it for it in prefilling if self._will_provide(it, request, cached)), None):
                if request.stops:
                    provider.stops |= {self._shared_length(provider, request)}
                passed_over.append(request)
                if len(passed_over) == _LOOK_AHEAD:
                    break
                continue
            self.start(request, cached)
            growth = [(other, self._soon_needed(other)) for other in self.running]
            if len(self.running) > 1 and not all(state.has_room(growth) for state in self._states):
                self._release(request)
                passed_over.append(request)
                break
            prefilling.append(request)
            queued += _next_chunk(request)
        self.waiting.extendleft(reversed(passed_over))

    @staticmethod
    def _soon_needed(request: Request) -> int:
        return min(request.length + HEADROOM, request.prompt_length + request.params.max_new_tokens) - 1

    def _will_provide(self, other: Request, request: Request, cached: int) -> bool:
        """Whether `other` is about to compute the very page that `request` would begin with."""
        size = self._budget.page_size
        if other.weights is None or cached + size >= request.length:
            return False
        if not other.computed < cached + size <= other.known:
            return False
        return other.page_key(cached // size, size) == request.page_key(cached // size, size)

    def _shared_length(self, other: Request, request: Request) -> int:
        size, pages = self._budget.page_size, 0
        most = min(other.known, request.length - 1) // size
        while pages < most and other.page_key(pages, size) == request.page_key(pages, size):
            pages += 1
        return pages * size

    def start(self, request: Request, cached: int) -> None:
        request.computed, self.running[request] = cached, None
        for state in self._states:
            state.fork(request)
        if not request.has_run:
            result = request.result
            result.cached_tokens, result.lifespan = cached, (time.perf_counter(), -1)

    def _reserve(self, request: Request, length: int) -> bool:
        while not all(state.reserve(request, length, len(self.running) == 1) for state in self._states):
            self.preempt(youngest := next(reversed(self.running)))
            if youngest is request:
                return False
        return True

    def commit(self, chunks: Sequence[Chunk]) -> None:
        """Drafts stay beyond `computed` until they are accepted."""
        for request, count, draft in chunks:
            request.computed, request.has_run = request.computed + count, True
            request.result.drafted_tokens += len(draft)
            if request.computed == request.length:
                request.note_sampled()
            elif not request.sampled:
                request.result.status = RequestStatus.PREFILLING
            for state in self._states:
                state.commit(request)
        self.steps += 1

    def accept(self, request: Request) -> None:
        """Its last token was drafted, so that token's state is there, and another has been sampled after it."""
        if request in self.running:  # it may have been preempted since the step
            request.computed += 1
        request.note_sampled()
        request.result.accepted_tokens += 1

    def roll_back(self) -> None:
        for state in self._states:
            for request in self.running:
                state.roll_back(request)

    def preempt(self, request: Request) -> None:
        self._release(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._release(request)
        else:
            self.waiting.remove(request)

    def _release(self, request: Request) -> None:
        for state in self._states:
            state.commit(request)  # its last page may have filled since the last step
            state.release(request)
        del self.running[request]
        request.computed, request.features = 0, {}
