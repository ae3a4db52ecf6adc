"""Noticing a lost rank from the host. NCCL would wait for it for hours, and inside a CUDA graph for ever."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from keenvl.engine.peers import PATIENCE, Peers, RankFailure

_SECONDS = 0.5
_SILENCE = timedelta(minutes=5)  # after which a host counts as lost, though its connections were never closed


class Pulse:
    """Beats until every rank has stopped its own. One that stops while another still needs it fails them all."""

    def __init__(self, peers: Peers, on_failure: Callable[[RankFailure], None] = lambda error: None) -> None:
        peers.check()
        self._peers, self._group, self._on_failure = peers, peers.on_host.pulse, on_failure
        self._has_left = threading.Event()
        self._cause: BaseException | None = None
        self._thread = threading.Thread(target=self._work, name="keenvl-pulse", daemon=True)
        self._thread.start()
        peers.has_pulse = True

    def stop(self, cause: BaseException | None = None) -> None:
        self._cause = cause
        self._has_left.set()
        try:
            self._thread.join()
        finally:
            self._peers.has_pulse = False

    def _work(self) -> None:
        try:
            patience = PATIENCE  # a rank may come late
            while self._beat(patience):
                patience = _SILENCE
        except Exception as error:
            self._peers.fail(self._cause or error)
            self._on_failure(RankFailure(self._peers.failure))

    def _beat(self, patience: timedelta) -> bool:
        """Whether any rank goes on."""
        peers = self._peers
        table = torch.zeros((peers.size, 2), dtype=torch.int64, device="cpu")
        table[peers.rank, 0] = self._has_left.wait(_SECONDS)
        table[peers.rank, 1] = peers.begun
        beat: Any = distributed.all_reduce(table, group=self._group, async_op=True)
        beat.wait(patience)
        have_left, begun = table.T.tolist()
        for rank in range(peers.size):
            if have_left[rank] and begun[rank] < max(begun):
                self._cause = self._cause if rank == peers.rank else None
                raise RuntimeError(f"Rank {rank} left a call that the others went on with. Its error has the cause.")
        return not all(have_left)


@contextlib.contextmanager
def with_pulse(peers: Peers | None) -> Iterator[None]:
    """For a call that every rank makes. An error that all raise at the same point leaves the model usable."""
    if peers is None or peers.has_pulse:
        yield
        return
    pulse = Pulse(peers)
    try:
        yield
    except BaseException as error:
        # Ctrl-C must not wait for the others, and a broken device never ends the collectives that it has begun.
        if isinstance(error, torch.AcceleratorError) or not isinstance(error, Exception):
            peers.fail(error)
        pulse.stop(error)
        if peers.failure is not None and isinstance(error, Exception):
            raise RankFailure(peers.failure) from error
        raise
    pulse.stop()
    peers.raise_if_failed()
