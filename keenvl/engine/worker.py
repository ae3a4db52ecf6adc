"""The thread that runs a long-lived engine's steps."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from keenvl.engine.answer import Answer, wake
from keenvl.engine.graphs import enter_background
from keenvl.engine.loop import Loop
from keenvl.engine.request import Request


def _raise(error: BaseException) -> None:
    raise error


class Worker:
    """Other threads only leave it orders, so nothing in the loop needs a lock."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._answers: dict[Request, Answer] = {}
        self._lock = threading.RLock()  # so that no request is accepted after the last has been ended
        self._refusal: str | None = None
        self._thread: threading.Thread | None = None
        if loop.lockstep is not None:  # the other ranks wait for this thread to let them go
            loop.lockstep.open(on_failure=lambda error: self._orders.put(partial(_raise, error)))
            self._start()

    def _start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="keenvl-engine", daemon=True)
            self._thread.start()

    @property
    def has_stopped(self) -> bool:
        return self._refusal is not None

    def submit(self, request: Request, answer: Answer) -> None:
        with self._lock:
            if self._refusal is not None:
                raise RuntimeError(self._refusal)
            self._answers[request] = answer
            self._orders.put(partial(self._loop.add, request))
            self._start()

    def cancel(self, request: Request) -> None:
        if request in self._answers:
            self._orders.put(partial(self._loop.end, request, "cancelled"))

    def close(self) -> None:
        with self._lock:
            self._refusal = self._refusal or "This engine is closed."
            self._orders.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join()

    def _work(self) -> None:
        error = None
        try:
            enter_background()
            while self._follow_orders():
                self._step()
        except BaseException as caught:
            error = caught
        with self._lock:
            self._refusal = self._refusal or f"This engine stopped after an error: {error!r}"
        while self._answers:
            request, answer = self._answers.popitem()
            if request.result.finish_reason is None:
                request.error = error
                request.result.end("cancelled" if error is None else "error", error)
            wake(answer._put(None))
        self._loop.abandon()

    def _step(self) -> None:
        """A method of its own, so that an idle thread holds no answer, which would keep its engine alive."""
        sleepers = []
        for request, token in self._loop.step():
            has_ended = token is None or token.finish_reason is not None
            sleepers += (self._answers.pop(request) if has_ended else self._answers[request])._put(token)
        wake(sleepers)

    def _follow_orders(self) -> bool:
        """Waits while there is no work. False means stop."""
        while not (self._loop.has_work and self._orders.empty()):
            if (order := self._orders.get()) is None:
                return False
            order()
        return True
