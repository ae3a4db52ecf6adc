"""A request as its caller sees it, from any thread or asyncio task."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from typing import Any

from keenvl.engine.request import Request, Result, Token

Sleeper = tuple[asyncio.AbstractEventLoop, asyncio.Event]


def wake(sleepers: Iterable[Sleeper]) -> None:
    """With one call for each event loop, since each is a system call that gives up Python's lock."""
    by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
    for loop, arrival in sleepers:
        by_loop.setdefault(loop, []).append(arrival)
    for loop, arrivals in by_loop.items():
        with contextlib.suppress(RuntimeError):  # it has closed
            loop.call_soon_threadsafe(_set_all, arrivals)


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


class Answer:
    """Iterate over it, with `for` or `async for`, for the tokens as they come. Each iteration starts at the first.

    If the request fails, iterating and waiting raise its error, after the tokens that came before.
    """

    def __init__(self, request: Request, cancel: Callable[["Answer"], None]) -> None:
        self._request, self._cancel = request, cancel
        self._tokens: list[Token] = []
        self._has_ended = False
        self._changed = threading.Condition()
        self._sleepers: list[Sleeper] = []

    def cancel(self) -> None:
        """End it after the step that is running. Its result keeps the tokens so far."""
        self._cancel(self)

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the end. After a `TimeoutError` the request goes on."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._has_ended, timeout):
                raise TimeoutError(f"The answer did not end within {timeout} s.")
        if self._request.error is not None:
            raise self._request.error
        return self._request.result

    def __iter__(self) -> Iterator[Token]:
        seen = 0
        while True:
            with self._changed:
                while not self._has_ended and len(self._tokens) == seen:
                    self._changed.wait()
                if not (new := self._tokens[seen:]):
                    break
            seen += len(new)
            yield from new
        self.result()

    async def __aiter__(self) -> AsyncIterator[Token]:
        """Cancelling a task while it waits here cancels the request."""
        async for tokens in self._arrivals():
            for token in tokens:
                yield token

    async def _arrivals(self) -> AsyncIterator[list[Token]]:
        """Each time, all the tokens that have come since the last."""
        seen = 0
        while True:
            with self._changed:
                new, has_ended, arrival = self._tokens[seen:], self._has_ended, asyncio.Event()
                if not (new or has_ended):
                    self._sleepers.append((asyncio.get_running_loop(), arrival))
            seen += len(new)
            if new:
                yield new
            if has_ended:
                break
            if not new:
                try:
                    await arrival.wait()
                except asyncio.CancelledError:
                    self.cancel()
                    raise
        self.result()

    def __await__(self) -> Generator[Any, None, Result]:
        async def to_the_end() -> Result:
            async for _ in self:
                pass
            return self.result()

        return to_the_end().__await__()

    def _put(self, token: Token | None) -> list[Sleeper]:
        """Returns the tasks to `wake`."""
        with self._changed:
            if token is not None:
                self._tokens.append(token)
            self._has_ended = token is None or token.finish_reason is not None
            self._changed.notify_all()
            sleepers, self._sleepers = self._sleepers, []
        return sleepers
