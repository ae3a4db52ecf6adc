"""An engine on a split model. Rank 0 schedules, encodes the pictures and samples; the others run its batches with it.

A step's plan is one message between the hosts. Features and sampled tokens go from device to device. Given the same
batches, every rank's runner picks the same graphs.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from keenvl.engine.batch import Batch
from keenvl.engine.graphs import current_device, enter_background
from keenvl.engine.model import StateSpec
from keenvl.engine.peers import Peers, RankFailure
from keenvl.engine.pulse import Pulse
from keenvl.engine.runner import VERSION_AGE, Runner

_ON_DEVICE = "features", "sampled_ids"


class _Step(NamedTuple):
    batch: Batch  # without its tensors
    store_sizes: list[int]  # each layer's, in slots
    tensors: dict[str, tuple[torch.Size, torch.dtype]]  # of the batch, which follow


def _resized(store: Tensor, spec: StateSpec | None, slots: int) -> Tensor:
    if spec is None or len(store) == slots:
        return store
    resized = torch.empty((slots, *spec.shape), dtype=spec.dtype, device=spec.device)
    if kept := min(slots, len(store)):
        resized[:kept] = store[:kept]
    return resized


class Lockstep:
    def __init__(self, peers: Peers) -> None:
        self.peers, self.leads = peers, peers.rank == 0
        self._pulse: Pulse | None = None

    def open(self, on_failure: Callable[[RankFailure], None] = lambda error: None) -> None:
        self._pulse, self.peers.has_engine = Pulse(self.peers, on_failure), True

    def close(self) -> None:
        """Rank 0 lets the others go, and they have followed it until then."""
        if self._pulse is None:
            return
        try:
            if self.leads and self.peers.failure is None:
                with contextlib.suppress(RankFailure):  # no answer is lost by it
                    self.tell(None)
        finally:
            self._pulse.stop()
            self._pulse, self.peers.has_engine = None, False

    def _pass_on(self, message: object = None) -> Any:
        box = [message]
        distributed.broadcast_object_list(box, group=self.peers.on_host.orders, group_src=0, device=torch.device("cpu"))
        return box[0]

    def tell(self, message: object) -> None:
        """What `follow` is to yield. None ends it."""
        with self.peers.stepping():
            self._pass_on(message)

    @contextlib.contextmanager
    def leading(self, batch: Batch) -> Iterator[None]:
        """The other ranks run `batch` while this one does."""
        tensors = {name: it.contiguous() for name in _ON_DEVICE if (it := getattr(batch, name)) is not None}
        bare = replace(batch, stores=(), features=None, sampled_ids=None)
        step = _Step(bare, list(map(len, batch.stores)), {name: (it.shape, it.dtype) for name, it in tensors.items()})
        with self.peers.stepping():
            self._pass_on(step)
            for tensor in tensors.values():
                self.peers.copy_from(0, tensor)
            yield

    def follow(self, runner: Runner) -> Iterator[Any]:
        """Run rank 0's steps until it closes, on stores that are as large as its own."""
        peers, specs = self.peers, runner.state_specs()
        stores = [torch.empty(0, device="cpu")] * len(specs)
        while True:
            with peers.stepping(), current_device(peers.device), torch.inference_mode(False), torch.no_grad():
                while isinstance(message := self._pass_on(), _Step):
                    for layer, slots in enumerate(message.store_sizes):  # in turn, so that copies take little memory
                        stores[layer] = _resized(stores[layer], specs[layer], slots)
                    tensors: dict[str, Any] = {
                        name: peers.copy_from(0, torch.empty(shape, dtype=dtype, device=peers.device))
                        for name, (shape, dtype) in message.tensors.items()
                    }
                    runner.follow_model(VERSION_AGE)
                    runner.warm_up([], drafts=bool(message.batch.decoding))
                    runner.run(replace(message.batch, stores=stores, **tensors), shapes_vary=True)
            if message is None:
                return
            yield message


class Follower:
    """In the place of a long-lived engine's `Worker`, on every rank but 0."""

    def __init__(self, lockstep: Lockstep, runner: Runner) -> None:
        self._lockstep = lockstep
        self._error: RankFailure | None = None
        self._has_ended = threading.Event()  # Python takes a thread for ended once a `join` of it is interrupted
        lockstep.open()
        self._thread = threading.Thread(target=self._work, args=(runner,), name="keenvl-engine", daemon=True)
        self._thread.start()

    @property
    def has_stopped(self) -> bool:
        return not self._thread.is_alive()

    def close(self) -> None:
        if self._thread is not threading.current_thread():
            try:
                self._has_ended.wait()
            except BaseException as error:  # Ctrl-C. Python would crash if it exited with the threads in a collective
                self._lockstep.peers.fail(error)
                raise
            finally:
                self._thread.join()
        if self._error is not None:
            raise self._error

    def _work(self, runner: Runner) -> None:
        try:
            enter_background()  # as rank 0's thread does
            next(self._lockstep.follow(runner), None)
        except RankFailure as error:
            self._error = error
        finally:
            self._has_ended.set()
            self._lockstep.close()
