"""The ranks of a split model, and the collectives between them."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, distributed

from keenvl.engine.graphs import Graphs, is_dry_run

NO_TRAINING = "A model that distributed_config split cannot be trained. Load it whole, and use Trainer's FSDP or DDP."
PATIENCE = timedelta(hours=2)  # one rank may take this much longer than another to load its shard
_FOR_GOOD = timedelta(days=3650)
_ABORT_SECONDS = 10
# NCCL neither ends nor aborts a group until the last graph that holds a collective of it is gone.
_graphs_on: weakref.WeakKeyDictionary[Graphs, Any] = weakref.WeakKeyDictionary()


def other_input(rank: int) -> str:
    return (
        f"Rank {rank} was given other tokens or pictures than rank 0. The ranks of a split model work on one batch "
        "together: pass each the same input, or load a whole model on each."
    )


class RankFailure(RuntimeError):
    """The ranks are out of step, which nothing mends."""


class HostGroups(NamedTuple):
    orders: Any
    pulse: Any


def _drop_graphs(group: Any = None) -> None:
    """Those on `group`, or all. This takes no `step_lock`, whose holder may be waiting for a lost rank."""
    for graphs, own in list(_graphs_on.items()):
        if group is None or own is group:
            graphs.clear()


@functools.cache
def _drop_graphs_before_groups_end() -> None:
    """Or `destroy_process_group`, which has no hook, and Python's exit would hang while the model is alive."""
    kind: Any = distributed.ProcessGroup
    shutdown = kind.shutdown

    def without_graphs(group: Any) -> None:
        _drop_graphs(group)
        shutdown(group)

    kind.shutdown = without_graphs
    weakref.finalize(kind, _drop_graphs)  # unlike `atexit`, it runs after the engines that were left open have closed


def _hang_up(group: Any) -> None:
    """End every wait on `group`: on NCCL here, and on gloo on the other ranks too.

    Both ways are tried, since a back end may have no name, and a group outlives `destroy_process_group`.
    """

    def abort() -> None:
        with contextlib.suppress(RuntimeError):
            group.abort()

    # NCCL stops its kernels at once, and then waits for the graphs, of which a traceback may still hold one.
    aborting = threading.Thread(target=abort, name="keenvl-abort", daemon=True)
    try:
        aborting.start()
    except RuntimeError:  # Python 3.12 starts no thread once it has begun to exit
        _drop_graphs(group)
        abort()
    else:
        _drop_graphs(group)
        aborting.join(_ABORT_SECONDS)
    # gloo's `abort` does nothing, but it closes all its connections when a wait times out.
    for other in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.zeros(1, device="cpu")], other, 0).wait(timedelta(milliseconds=1))


class Peers:
    """Every rank must make the same calls, in the same order. They go on groups that the caller's code does not use."""

    def __init__(self, rank: int, size: int, device: torch.device, group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, group
        self.device = device  # this rank's, which need not be the calling thread's current one
        self.failure: str | None = None
        self.has_engine = self.has_pulse = False
        self.can_be_captured = False  # in a CUDA graph; gloo's collectives run on the host
        self.begun = 0  # collectives and graphs, which the pulse compares between the ranks
        self._stepping_thread: int | None = None
        self._failing = threading.Lock()

    @classmethod
    def meet(cls, device: torch.device) -> "Peers":
        group: Any = distributed.new_group(timeout=PATIENCE)
        peers = cls(distributed.get_rank(), distributed.get_world_size(), device, group)
        peers.can_be_captured = f"{device.type}:nccl" in distributed.get_backend_config(group)
        return peers

    def __deepcopy__(self, memo: object) -> "Peers":
        return self

    @functools.cached_property
    def on_host(self) -> HostGroups:
        return HostGroups(*(distributed.new_group(backend="gloo", timeout=_FOR_GOOD) for _ in HostGroups._fields))

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            raise RankFailure(self.failure)

    def check(self, *tensors: Tensor) -> None:
        self.raise_if_failed()
        if self.has_engine and self._stepping_thread != threading.get_ident():
            raise ValueError(
                "An engine is running on this split model, and its ranks do one thing at a time. Close the engine, or "
                "finish the batch, before calling generate, forward or another engine."
            )
        if any(tensor.requires_grad for tensor in tensors):  # these have no backward pass
            raise ValueError(f"{NO_TRAINING} To evaluate, call it under torch.no_grad().")

    def begin(self, *tensors: Tensor) -> None:
        """Called last before a collective or a graph, so that a rank which fails on its way has not begun it."""
        self.check(*tensors)
        self.begun += 1

    def will_capture(self, graphs: Graphs) -> None:
        _drop_graphs_before_groups_end()
        _graphs_on[graphs] = self._group

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """For the engine's thread, while the others wait for it. If it leaves early, they would wait for ever."""
        self._stepping_thread = threading.get_ident()
        try:
            self.check()
            yield
        except BaseException as error:
            self.fail(error)
            if isinstance(error, Exception):
                raise RankFailure(self.failure) from error
            raise
        finally:
            self._stepping_thread = None

    def fail(self, cause: BaseException) -> None:
        """Make every rank's next or current collective raise an error."""
        with self._failing:
            if self.failure is None:
                self.failure = (
                    "A rank of this split model has failed or ended, so the model must be loaded again. "
                    f"Rank {self.rank} saw {type(cause).__name__}: {cause}"
                )
                for group in (*vars(self).get("on_host", ()), self._group):
                    _hang_up(group)

    def add_up(self, partial: Tensor) -> Tensor:
        """In place."""
        if not is_dry_run():
            self.begin(partial := partial.contiguous())
            distributed.all_reduce(partial, group=self._group)
        return partial

    def copy_from(self, rank: int, tensor: Tensor) -> Tensor:
        self.begin()
        distributed.broadcast(tensor, group=self._group, group_src=rank)
        return tensor

    def concatenate(self, own: Tensor, widths: Sequence[int]) -> Tensor:
        """Along the last axis, where each rank's part has its own width."""
        if is_dry_run():
            return F.pad(own, (0, sum(widths) - own.shape[-1]))
        own = F.pad(own, (0, max(widths) - own.shape[-1])).contiguous()
        parts = [torch.empty_like(own) for _ in widths]
        self.begin(own)
        distributed.all_gather(parts, own, group=self._group)
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], dim=-1)

    def gather(self, *numbers: int) -> list[list[int]]:
        """Each rank's `numbers`."""
        table = torch.zeros((self.size, len(numbers)), dtype=torch.int64, device=self.device)
        table[self.rank] = torch.tensor(numbers)
        gathered = self.add_up(table).tolist()
        self.raise_if_failed()  # an aborted collective ends without its sum
        return gathered
