"""Running an iterator on a thread of its own, and a function on several."""

import atexit
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

from keenvl.engine.peers import RankFailure

Item = TypeVar("Item")
_streams: weakref.WeakKeyDictionary[Generator[Any], None] = weakref.WeakKeyDictionary()


def closed_at_exit(stream: Generator[Item]) -> Generator[Item]:
    """Python itself would close it too late: its threads would crash, and ranks could no longer tell each other."""
    _streams[stream] = None
    return stream


@atexit.register
def _close_streams() -> None:
    for stream in list(_streams):  # the oldest first, which closes those that it reads from
        with suppress(ValueError, RankFailure):  # another thread is in it, or no rank is left to tell
            stream.close()


@functools.cache
def _pool(name: str, process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork has none of its parent's threads."""
    return ThreadPoolExecutor(min(16, os.cpu_count() or 1), f"keenvl-{name}")


def side_by_side(name: str, function: Callable[[Any], Item], items: Sequence[Any]) -> Iterator[Item]:
    """`map`, on the threads that have this `name`."""
    try:
        return _pool(name, os.getpid()).map(function, items) if len(items) > 1 else map(function, items)
    except RuntimeError:  # pools take no work once the main thread has ended, though other threads go on
        return map(function, items)


class ReadAhead(Generic[Item]):
    """Keeps up to `depth` items ready. If the iterator raises, the items before that are still handed out."""

    def __init__(self, items: Iterable[Item], depth: int) -> None:
        self._ready: deque[Item] = deque()
        self._unread = 0  # taken, but still counted
        self._error: BaseException | None = None
        self._depth, self._changed = depth, threading.Condition()
        self._has_ended = self._is_closed = False
        self._thread = threading.Thread(target=self._fill, args=(items,), name="keenvl-read-ahead", daemon=True)
        self._thread.start()

    def _fill(self, items: Iterable[Item]) -> None:
        try:
            for item in items:
                with self._changed:
                    self._ready.append(item)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._is_closed or len(self._ready) + self._unread < self._depth)
                    if self._is_closed:
                        return
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def wait(self) -> bool:
        """Block until an item is ready. False means that none will be."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._has_ended)
        if not self._ready and self._error is not None:
            raise self._error
        return bool(self._ready)

    def __iter__(self) -> Iterator[Item]:
        while self.wait():
            with self._changed:
                item = self._ready.popleft()
                self._changed.notify_all()
            yield item

    def wait_until_full(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_ended or len(self._ready) + self._unread >= self._depth, timeout)

    def take_all(self) -> list[Item]:
        """Those that are ready. They count against `depth` until `count_as_unread` says otherwise."""
        with self._changed:
            items, self._ready = list(self._ready), deque()
            self._unread += len(items)
            return items

    def count_as_unread(self, count: int) -> None:
        with self._changed:
            self._unread = count
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        # Python can crash if it exits while a thread is in native code. But the iterator may be blocked for good.
        if self._thread is not threading.current_thread():
            self._thread.join(timeout=2)
