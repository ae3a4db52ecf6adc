"""The engine's steps: plan, run, sample, hand out the tokens, and recover from whatever fails.

The host queues a step before it reads the tokens of the one before, so the device does not wait for it. A request can
therefore run one step past its end, and what that gives is dropped. A draft needs the last token on the host, so a
request that drafts sits out a step while others keep the device busy, or else the host waits for it.
"""

import contextlib
import functools
import traceback
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, takewhile

import numpy as np
import torch

from keenvl.engine.batch import Batch
from keenvl.engine.budget import Budget
from keenvl.engine.choices import Choices
from keenvl.engine.features import FeatureCache
from keenvl.engine.graphs import current_device, step_lock
from keenvl.engine.lockstep import Lockstep
from keenvl.engine.peers import RankFailure
from keenvl.engine.recurrent import RecurrentState
from keenvl.engine.request import FinishReason, Request, Token
from keenvl.engine.runner import VERSION_AGE, Runner
from keenvl.engine.scheduler import Chunk, Scheduler
from keenvl.engine.speculation import Speculation
from keenvl.engine.state import PagedState
from keenvl.engine.tokens import text_tokens
from keenvl.kernels.operands import index_of

Event = tuple[Request, Token | None]  # None: it has ended without a last token
_SMALL_CHUNK = 16  # tokens; less would hardly save memory
_NO_STORE = torch.empty(0, device="cpu")
_STEPS_TO_REGROW = 64  # after running out of memory, steps double in size again this often


def _pool(sampling: Sequence[Chunk], hidden: torch.Tensor) -> None:
    """`hidden` has a row for each chunk, and one more for each token of its draft."""
    for chunk, row in zip(sampling, accumulate((1 + len(it.draft) for it in sampling), initial=0), strict=False):
        if chunk.request.params.embeds:
            chunk.request.pooled = hidden[row].clone()


class Loop:
    """One thread at a time may use it."""

    def __init__(self, runner: Runner, budget: Budget, is_watched: bool) -> None:
        """If it `is_watched`, a stream must not pause for more than one chunk of a prompt."""
        self._runner, self.budget, self._is_watched = runner, budget, is_watched
        self._specs = runner.state_specs()
        self.lockstep = None if runner.model.peers is None else Lockstep(runner.model.peers)
        self.paged = PagedState.for_layers(self._specs, budget)
        self._recurrent = RecurrentState(self._specs, budget) if runner.model.is_recurrent else None
        self.states: list[PagedState | RecurrentState] = [*self.paged, *filter(None, [self._recurrent])]
        self.scheduler = Scheduler(self.states, budget)
        self._features = FeatureCache(budget.feature_bytes)
        self._in_flight: Choices | None = None
        self._events: list[Event] = []
        # Fixed, so that its tensors and those of the caller's logits processors can be written in every step.
        self._is_inference = torch.is_inference_mode_enabled()
        # After a failure:
        self._tokens, self._rows, self._regrow_at = budget.tokens, budget.rows, 0
        self._suspects: deque[list[Request]] = deque()  # groups that run apart, until the one at fault is alone
        self._has_all_memory: Request | None = None
        self._pages_before = self._draft_again_at = 0

    @property
    def runs_ahead(self) -> bool:
        return self._runner.model.device.type == "cuda"

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._events)

    @property
    def takes_drafts(self) -> bool:
        return all(state.takes_drafts for state in self.states)

    @functools.cached_property
    def _speculation(self) -> Speculation:
        model = (runner := self._runner).model
        work = runner.graphs.recall(runner.version.layout, "work", model.describe_work)
        return Speculation(work, self._specs, model.vocabulary, model.device.type != "cpu")

    def add(self, request: Request) -> None:
        self.scheduler.waiting.append(request)

    def end(self, request: Request, reason: FinishReason, error: BaseException | None = None) -> None:
        if request.result.finish_reason is None:
            self._finish(request, reason, error)
            self._events.append((request, None))

    def _finish(self, request: Request, reason: FinishReason, error: BaseException | None = None) -> None:
        self.scheduler.remove(request)
        request.error, request.history, request.prompt = error, None, replace(request.prompt, pictures=[])
        request.steering = request.drafter = None
        request.result.end(reason, error)

    def step(self) -> list[Event]:
        try:
            self._check_ranks()
            with current_device(self._runner.model.device), torch.inference_mode(self._is_inference), torch.no_grad():
                if self._in_flight is not None and self.runs_ahead and self._in_flight.sampled.download.has_arrived:
                    self._receive()
                self._advance()
        except Exception as error:
            if self.lockstep is not None:  # the other ranks' GPUs may be waiting for this one
                self.lockstep.peers.fail(error)
            if self.lockstep is None or not self._events:  # those may end an answer, and the next step raises
                raise
        if not (self.scheduler.running or self.scheduler.waiting):
            self._in_flight, self._has_all_memory, self._suspects = None, None, deque()
            self._resize(self.budget.tokens, self.budget.rows)
            self.budget.recover(fully=True)
        events, self._events = self._events, []
        return events

    def _check_ranks(self) -> None:
        if self.lockstep is not None:
            self.lockstep.peers.raise_if_failed()

    def _advance(self) -> None:
        chunks: list[Chunk] = []
        try:
            self._follow_model()
            chunks = self._plan()
            sampled = self._run(chunks) if chunks else None
        except (torch.AcceleratorError, RankFailure):  # the model is lost to every request
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which hold the activations
            self._receive()
            self.scheduler.roll_back()
            self._recover(chunks, error)
            return
        self.scheduler.commit(chunks)
        self._note_success(sampled)
        self._receive()
        self._in_flight = sampled
        if not self.runs_ahead:
            self._receive()

    def _follow_model(self) -> None:
        """Between the tokens of running requests, a change may go unnoticed for a moment. No request starts so."""
        (runner := self._runner).follow_model(0 if self.scheduler.waiting else VERSION_AGE)
        if (specs := runner.state_specs()) != self._specs:
            raise ValueError(
                f"The model is now {specs[0]}, and its cache was made for {self._specs[0]}. "
                "After moving or casting a model, make a new Engine."
            )

    # A step

    def _plan(self) -> list[Chunk]:
        scheduler, version, group = self.scheduler, self._runner.version, self._group()
        scheduler.follow(weights := None if version.is_hooked else version.weights)
        if version.is_hooked:
            self._features.clear()
        if group is None:
            scheduler.admit(weights, self._tokens)
        ready = [request for request in scheduler.running if request.pending and (group is None or request in group)]
        drafts = any(request.drafter and request.drafter.is_promising for request in ready)
        drafts = drafts and self.takes_drafts and scheduler.steps >= self._draft_again_at
        if (before := self._in_flight) is not None and (
            before.has_drafts or (drafts and self._speculation.is_worth_waiting([it for it in ready if it.is_decoding]))
        ):
            ready = self._without_guessers(ready)
        most = max(0, min(self._tokens // 2 - min(len(ready), self._rows), self.budget.drafted))
        drafting = functools.partial(self._speculation.choose, most=most) if drafts else None
        return scheduler.plan(ready, self._tokens, self._rows, drafting)

    def _without_guessers(self, ready: list[Request]) -> list[Request]:
        """Those that can run before the drafting ones' tokens are read; or if that is too little, all, after it."""
        others = [request for request in ready if request.drafter is None or request.known == request.length]
        has_prompts, fills_a_step = not all(request.is_decoding for request in others), self._speculation.fills_a_step
        if len(others) == len(ready) or (fills_a_step(others) and not (has_prompts and self._is_watched)):
            return others
        self._receive()
        ready = [request for request in ready if request in self.scheduler.running]
        half = ready[: len(ready) // 2]  # from now on, two halves can take turns
        return half if not has_prompts and fills_a_step(half) and fills_a_step(ready[len(half) :]) else ready

    def _run(self, chunks: Sequence[Chunk]) -> Choices | None:
        version = self._runner.version
        if self._has_all_memory is not None and self.lockstep is None:
            version = version._replace(replays_decoding=False, replays_prompts=False)
        model = self._runner.model.with_adapter(chunks[0].request.params.adapter, version)
        runner = replace(self._runner, model=model, version=version)
        if starting := [request for request, *_ in chunks if not request.has_run]:
            visuals = [request.prompt.pictures[0].visual for request in starting if request.prompt.pictures]
            runner.warm_up(visuals, drafts=any(request.drafter for request in starting))

        batch = self._batch(chunks)
        batch.features, batch.feature = self._features.gather(chunks, model, version.weights) or (None, None)
        sampling = [it for it in chunks if it.request.computed + it.tokens == it.request.length]
        on_hidden = functools.partial(_pool, sampling) if any(it.request.params.embeds for it in sampling) else None
        with self.lockstep.leading(batch) if self.lockstep else contextlib.nullcontext():
            logits = runner.run(batch, shapes_vary=True, on_hidden=on_hidden)[:, 0]
        if not sampling:
            return None
        return Choices(logits.to(model.device), sampling, model.ops, self._in_flight, at_once=self.runs_ahead)

    def _batch(self, chunks: Sequence[Chunk]) -> Batch:
        requests, counts = [it.request for it in chunks], [it.tokens + len(it.draft) for it in chunks]
        lengths = [request.computed + count for request, count in zip(requests, counts, strict=True)]
        ahead = [request for request in requests if request.known < request.length]  # these come first
        decoding, ids, positions = list(takewhile(lambda it: it.request.is_decoding, chunks)), list[int](), list[int]()
        for request, _, draft in decoding:
            ids += (request.result.generated_tokens[-1] if request.known == request.length else 0, *draft)
            positions += range(first := request.computed + request.position_offset, first + 1 + len(draft))
        tokens, prompts = [text_tokens(ids, np.array(positions, np.int64))], chunks[len(decoding) :]
        tokens += [it.tokens(it.computed, it.computed + count) for it, count, _ in prompts]
        ends = zip(prompts, accumulate(counts[len(decoding) :]), strict=True)
        ended = [len(ids) + end - 1 for (it, count, _), end in ends if it.computed + count == it.length]

        sampled_ids = None
        if ahead and self._in_flight is not None:
            before = self._in_flight.sampled
            sampled_ids = before.tokens[index_of([before.row_of[it] for it in ahead], before.tokens.device)]
        stores = {k: v for state in self.states for k, v in state.pool.stores.items()}
        return Batch(
            tokens=tokens[0] if len(tokens) == 1 else np.concatenate(tokens),
            counts=counts,
            lengths=lengths,
            stores=[stores.get(layer, _NO_STORE) for layer in range(len(self._specs))],
            pages=[state.pages_of(requests) for state in self.paged],
            state_slots=self._recurrent.slots_of(requests) if self._recurrent else None,
            page_size=self.budget.page_size,
            wanted=[*range(len(ids)), *ended],
            sampled_ids=sampled_ids,
            decoding=len(decoding) if len(ids) > len(decoding) else 0,
        )

    def _receive(self) -> None:
        choices, self._in_flight = self._in_flight, None
        for request, choice in choices or ():
            self._check_ranks()  # once NCCL is aborted, a queued step runs to its end without its sums
            if request.known == request.length:
                self.scheduler.accept(request)
            try:
                if isinstance(choice, Exception):
                    raise choice
                token = request.receive(*choice)
            except Exception as error:
                self.end(request, "error", error)
                continue
            if token.finish_reason is not None:
                self._finish(request, token.finish_reason)
            self._events.append((request, token))

    # Failures

    def _group(self) -> list[Request] | None:
        """The only requests that may run now, if a failure has set some apart."""
        if self._has_all_memory is not None and self._has_all_memory not in self.scheduler.running:
            self._has_all_memory = None
        if self._has_all_memory is not None:
            return [self._has_all_memory]
        while self._suspects and not any(it in self.scheduler.running and it.pending for it in self._suspects[0]):
            self._suspects.popleft()
        return self._suspects[0] if self._suspects else None

    def _note_success(self, sampled: Choices | None) -> None:
        if self._has_all_memory is not None:
            if sampled is not None:
                if self._pages_before:  # so it was the cache that left too little room
                    self.budget.hold_back(self._pages_before * 3 // 4)
                self._has_all_memory = None
        elif self._suspects:
            self._suspects.popleft()
        if self.scheduler.steps >= self._regrow_at:
            self._resize(2 * self._tokens, 2 * self._rows)
            self.budget.recover(fully=False)

    def _resize(self, tokens: int, rows: int) -> None:
        self._tokens, self._rows = max(1, min(tokens, self.budget.tokens)), max(1, min(rows, self.budget.rows))
        self._regrow_at = self.scheduler.steps + _STEPS_TO_REGROW

    def _recover(self, chunks: Sequence[Chunk], error: Exception) -> None:
        """Nothing of the step was committed. Change something, so that the next try gets further."""
        running, waiting = self.scheduler.running, self.scheduler.waiting
        requests = [request for request, *_ in chunks if request in running]
        if any(chunk.draft for chunk in chunks):  # which must cost no request more than time
            self._draft_again_at = self.scheduler.steps + _STEPS_TO_REGROW
            return
        if not isinstance(error, torch.OutOfMemoryError):
            if self._suspects and chunks:
                self._suspects.popleft()
            if len(chunks) > 1:
                self._suspects.extendleft([requests[len(requests) // 2 :], requests[: len(requests) // 2]])
                return
            for request in requests if chunks else [*running, *waiting]:
                self.end(request, "error", error)
            return

        self._features.clear()
        longest = max((chunk.tokens for chunk in chunks), default=0)
        # A picture that attends both ways is one chunk, however small the step.
        if min(longest, self._tokens) > (_SMALL_CHUNK if self._has_all_memory is None else 1):
            self._resize(min(sum(chunk.tokens for chunk in chunks), self._tokens) // 2, self._rows)
        elif len(chunks) > 1:
            self._resize(self._tokens, len(chunks) // 2)
        elif requests or (running and not chunks):
            request = next(iter(requests or running))  # without chunks, it was its pages that did not fit
            if request is self._has_all_memory:
                self.end(request, "error", error)
            else:
                self._give_all_memory_to(request)
            self._resize(self.budget.tokens, self.budget.rows)

    def _give_all_memory_to(self, request: Request) -> None:
        """The last resort, and the test of whether it can run at all."""
        self._pages_before = max(state.pool.capacity for state in self.paged)
        for other in reversed(list(self.scheduler.running)):
            self.scheduler.preempt(other)
        self._clear_caches()
        if self.lockstep is None:  # a split model's graphs must stay the same on every rank
            with step_lock:
                self._runner.graphs.clear()
        self.scheduler.waiting.remove(request)
        self.scheduler.start(request, cached=0)
        self._has_all_memory = request

    def abandon(self) -> None:
        """Free everything, whatever state a step was left in. The loop is not used again."""
        self.scheduler.running.clear()
        self.scheduler.waiting.clear()
        self._in_flight = None
        self._clear_caches()
        if self.lockstep is not None:
            self.lockstep.close()

    def _clear_caches(self) -> None:
        self._features.clear()
        for state in self.states:
            state.clear()
