"""The engine behind `stream_batch` and `generate_batch`."""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from transformers import GenerationConfig

from keenvl.engine.api import Engine
from keenvl.engine.lockstep import Lockstep
from keenvl.engine.model import Prompt
from keenvl.engine.params import SamplingParams
from keenvl.engine.peers import other_input
from keenvl.engine.read_ahead import ReadAhead, closed_at_exit, side_by_side
from keenvl.engine.request import Request, Result, Token

READ_AHEAD = 16  # requests; a page's pixels are 20 MB
# Reading and stepping slow each other down, for Python's lock, and a step for a few requests gains little.
_GATHERING_SECONDS = 0.05
_READERS = 8
_END = b"end"


class OfflineEngine(Engine):
    """The engine of one `stream_batch` call. The caller's thread runs its steps, so none runs while the caller does."""

    _lasts = False

    def stream(
        self, inputs: Iterable[Any], given: GenerationConfig | None, changes: Mapping[str, Any], with_timestamps: bool
    ) -> Iterator[Result]:
        """Settings are checked at once. Another thread reads `inputs`, once the first result is asked for."""
        settings, items = self._settings(given, changes), enumerate(inputs)
        if settings.config.do_sample:
            self._base_seed()

        def read(numbered: tuple[int, Any]) -> Request | Result:
            number, item = numbered
            try:
                request = self._read(item, settings, number)
            except Exception as error:
                (failed := Result(f"req_{number}", timestamps=[] if with_timestamps else None)).end("error", error)
                return failed
            request.result.timestamps = [] if with_timestamps else None
            return request

        def read_side_by_side() -> Iterator[Request | Result]:
            """Most of a read is its digest, which leaves Python's lock free."""
            while group := list(itertools.islice(items, _READERS)):
                yield from side_by_side("read", read, group)

        are_at_hand = isinstance(inputs, list | tuple)
        requests, lockstep = read_side_by_side() if are_at_hand else map(read, items), self._loop.lockstep
        if lockstep is None:
            return closed_at_exit(self._drive(requests, are_at_hand, tell=lambda news: None))
        results = self._lead(requests, are_at_hand, lockstep) if lockstep.leads else self._follow(requests, lockstep)
        return closed_at_exit(results)

    def alone(self, prompt: Prompt, params: SamplingParams) -> Iterator[Token]:
        """One request's tokens, or its error."""
        loop = self._loop
        loop.add(request := self._request(prompt, prompt.tokens["id"].tolist(), params, 0))
        try:
            while loop.has_work:
                yield from (token for _, token in loop.step() if token is not None)
        finally:
            loop.abandon()
        if request.error is not None:
            raise request.error

    def _drive(
        self, requests: Iterator[Request | Result], are_at_hand: bool, tell: Callable[[Any], None]
    ) -> Generator[Result]:
        """`tell` hears of each input as it is taken, and then of their end."""
        loop = self._loop
        try:
            with closing(ReadAhead(requests, READ_AHEAD)) as incoming:
                while loop.has_work or incoming.wait():
                    if are_at_hand and loop.scheduler.running and not loop.scheduler.waiting:
                        incoming.wait_until_full(_GATHERING_SECONDS)
                    for request in incoming.take_all():
                        tell(request)
                        if isinstance(request, Result):
                            yield request
                        else:
                            loop.add(request)
                    events = loop.step()
                    incoming.count_as_unread(len(loop.scheduler.waiting))
                    for request, token in events:
                        if token is None or token.finish_reason is not None:
                            yield request.result
            tell(None)
        finally:
            loop.abandon()

    # On a split model, every rank is given the same inputs, and yields rank 0's results.

    def _lead(self, requests: Iterator[Request | Result], are_at_hand: bool, lockstep: Lockstep) -> Generator[Result]:
        lockstep.open()
        with closing(self._drive(requests, are_at_hand, lambda taken: lockstep.tell(_mark(taken)))) as results:
            for result in results:
                lockstep.tell(result)
                yield result

    def _follow(self, requests: Iterator[Request | Result], lockstep: Lockstep) -> Generator[Result]:
        lockstep.open()
        news, is_complete = lockstep.follow(self._runner), False
        with closing(lockstep), closing(ReadAhead(map(_mark, requests), READ_AHEAD)) as incoming:
            marks = iter(incoming)
            try:
                for message in news:
                    if isinstance(message, Result):
                        yield message
                    elif message != next(marks, _END):
                        raise ValueError(other_input(lockstep.peers.rank))
                    is_complete = message == _END
            except GeneratorExit:
                deque(news, maxlen=0)  # rank 0 needs this one until it stops too
                raise
            except BaseException as error:
                lockstep.peers.fail(error)
                raise
            if not is_complete:
                next(marks, None)  # which raises what rank 0's inputs did, if these are the same
                raise RuntimeError("Rank 0 left the batch before its end. Its own error has the cause.")


def _mark(taken: Request | Result | None) -> bytes:
    """Stands for an input's tokens and pictures."""
    if isinstance(taken, Request):
        return hashlib.sha256(taken.prompt.tokens.tobytes()).digest()
    return _END if taken is None else b"refused"
