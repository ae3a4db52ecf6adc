"""Continuous batching: a request joins the batch as soon as there is room, and leaves it as soon as it ends.

The host reads a step's tokens only after it has queued later steps, so the device does not wait for it. A request can
therefore run a few steps past its end token, and what those give is dropped.
"""

import time
import traceback
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from keenvl.engine.drawing import NOT_FINITE_MESSAGE
from keenvl.engine.graphs import generating
from keenvl.engine.read_ahead import ReadAhead
from keenvl.engine.request import Request
from keenvl.engine.rows import Rows
from keenvl.engine.sampling import NOT_FINITE, Sampler

READ_AHEAD = 16  # requests; a page's pixels are 20 MB
# Queueing one page's prefill takes the host 65 ms and running it takes an H100 40. Steps in hand bridge the gap.
STEPS_AHEAD = 6


class Runner(Protocol):
    """What the scheduler needs of a model."""

    def open_rows(self, first: Request) -> Rows: ...

    def prefill(self, requests: Sequence[Request], rows: Rows) -> Tensor:
        """Run the prompts, add their caches to `rows`, and return the logits [B, V] of their last tokens."""

    def decode(self, requests: Sequence[Request], rows: Rows) -> Tensor: ...


class Room(NamedTuple):
    rows: int
    cache_columns: int
    prefill_tokens: int  # in one pass, though a longer prompt still runs, alone


class _Sampled:
    """Tokens on their way to the host."""

    def __init__(self, requests: Sequence[Request], tokens: Tensor) -> None:
        self.requests = requests
        self._tokens = tokens.to("cpu", non_blocking=tokens.is_cuda)
        self._arrival = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def read(self) -> list[int]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tokens.tolist()


def fail(output: GenerationOutput, error: Exception) -> None:
    output.status, output.error = RequestStatus.FAILED, str(error) or type(error).__name__


class Scheduler:
    def __init__(self, runner: Runner, sampler: Sampler, end_tokens: Collection[int], room: Room) -> None:
        self._runner, self._sampler, self._end_tokens, self._room = runner, sampler, end_tokens, room
        self._cache_columns = room.cache_columns  # less after running out of memory, until the batch has emptied
        self._running: list[Request] = []
        self._unread: deque[_Sampled] = deque()
        self._ended: deque[GenerationOutput] = deque()

    def run(self, requests: Iterable[Request]) -> Iterator[GenerationOutput]:
        """Yield each result as it ends. `requests` is read on another thread."""
        with closing(ReadAhead(requests, READ_AHEAD)) as waiting:
            while waiting.wait() and waiting.ready[0].output.is_finished():
                yield waiting.take().output
            if not waiting.ready:
                return
            with generating(), torch.no_grad():
                self._rows = self._runner.open_rows(waiting.ready[0])

            while self._running or waiting.wait():
                with generating(), torch.no_grad():  # not across a yield, where the caller's code runs
                    while joining := self._next_to_join(waiting):
                        for request in reversed(self._prefill(joining)):
                            waiting.ready.appendleft(request)
                    self._step()
                while self._ended:
                    yield self._ended.popleft()

    def _next_to_join(self, waiting: ReadAhead[Request]) -> list[Request]:
        """The longest run of waiting requests that one pass can prefill and the batch can hold."""
        if not self._running:
            self._cache_columns = self._room.cache_columns
        joining: list[Request] = []
        while waiting.ready and len(self._ended) < READ_AHEAD:
            request = waiting.ready[0]
            if request.output.is_finished():  # it could not be read
                self._ended.append(waiting.take().output)
                continue
            batch = [*self._running, *joining, request]
            fits = len(batch) <= self._room.rows and self._rows.footprint(batch) <= self._cache_columns
            if len(batch) > 1 and not fits:
                break
            if joining and sum(other.prompt_length for other in (*joining, request)) > self._room.prefill_tokens:
                break
            joining.append(waiting.take())
        return joining

    def _prefill(self, requests: list[Request]) -> list[Request]:
        """Start `requests`, and return those that must wait for memory."""
        started = time.perf_counter()
        for request in requests:
            request.output.lifespan = started, -1
        try:
            logits = self._runner.prefill(requests, self._rows)
        except torch.AcceleratorError:  # the device is lost to every request
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # which hold the activations
            for request in requests:
                self._rows.remove(request)
            return self._recover(requests, error)

        self._unread.append(_Sampled(requests, self._sampler(logits, requests)))
        for request in requests:
            request.prompt, request.output.status = None, RequestStatus.DECODING
        self._running += requests
        return []

    def _recover(self, requests: list[Request], error: Exception) -> list[Request]:
        if len(requests) > 1:  # alone, each shows whether it is at fault
            return [deferred for request in requests for deferred in self._prefill([request])]
        if isinstance(error, torch.OutOfMemoryError) and self._running:
            self._cache_columns = self._rows.footprint(self._running)
            return requests
        fail(requests[0].output, error)
        self._report(requests[0])
        return []

    def _step(self) -> None:
        unfinished = [request for request in self._running if request.sampled < request.limit]
        if unfinished:
            tokens = self._sampler(self._runner.decode(unfinished, self._rows), unfinished)
            self._unread.append(_Sampled(unfinished, tokens))
        while len(self._unread) > bool(unfinished):
            if unfinished and len(self._unread) <= STEPS_AHEAD and not self._unread[0].has_arrived:
                break
            sampled = self._unread.popleft()
            for request, token in zip(sampled.requests, sampled.read(), strict=True):
                if not request.output.is_finished():
                    self._receive(request, token)

    def _receive(self, request: Request, token: int) -> None:
        output = request.output
        if token == NOT_FINITE:
            fail(output, ValueError(NOT_FINITE_MESSAGE))
        else:
            output.generated_tokens.append(token)
            if output.timestamps is not None:
                output.timestamps.append(time.perf_counter())
            if token in self._end_tokens or len(output.generated_tokens) == request.limit:
                output.status = RequestStatus.FINISHED
        if output.is_finished():
            self._running.remove(request)
            self._rows.remove(request)
            self._report(request)

    def _report(self, request: Request) -> None:
        request.output.lifespan = request.output.lifespan[0], time.perf_counter()
        self._ended.append(request.output)
