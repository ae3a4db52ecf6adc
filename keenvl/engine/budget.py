"""How much an engine may take: rows, tokens in a step, and pages."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from keenvl.engine.batch import PAGE_SIZE
from keenvl.engine.graphs import dry_run
from keenvl.engine.params import whole
from keenvl.engine.runner import GRAPH_TOKENS, Runner
from keenvl.kernels.operands import DRAFT_SPAN

GPU_ROWS, CPU_ROWS = 256, 8  # a CPU is bound by arithmetic early, and more rows only delay the first result
MEMORY_SHARE = 0.8
# The cache may always have this share, or all but these bytes. Only a job that needs more has activations measured.
_SAFE_SHARE, _AMPLE_BYTES = 0.25, 16 * 2**30
_BYTES_A_SCORE = 64  # transformers' top-p sorts a copy of the scores, with 64-bit indices
_FRAGMENTATION = 1.5
_IDLE_BYTES, _FEATURE_BYTES = 2**30, 2**28
_SLOT_SHARE, _IDLE_SLOTS = 0.5, 32  # of the cache's memory; and prefixes kept. A slot is 60 MiB in a 35B model
_PROBE_TOKENS, _PROBE_BLANKS = 256, 64


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return psutil.virtual_memory().available + psutil.swap_memory().free


class _Meter(TorchDispatchMode):
    """Counts the tensors that this thread makes. PyTorch's own peak is the whole process's, and the user's to reset."""

    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = operation(*args, **kwargs or {})
        if not (operation.is_view or operation._schema.is_mutable):
            for tensor in out if isinstance(out, (tuple, list)) else (out,):
                if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self._counted:
                    self._counted.add(storage)
                    self._add(storage.nbytes())
                    weakref.finalize(storage, self._add, -storage.nbytes())
        return out

    def _add(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)


def peak_bytes(work: Callable[[], object]) -> int:
    with _Meter() as meter, dry_run():
        work()
    return meter.peak


def activation_bytes(runner: Runner, tokens: int) -> int:
    """What a step of `tokens` with its pictures takes, scaled up from small passes of the decoder and the tower."""
    blank, most_blanks = runner.model.blank_visuals()

    def measure() -> list[int]:
        runner.warm_up([blank])
        batches = [runner.blank_batch([count], is_visual=True) for count in (_PROBE_TOKENS, 2 * _PROBE_TOKENS)]
        passes = [functools.partial(runner.run_eagerly, batch) for batch in batches]
        return list(map(peak_bytes, [*passes, functools.partial(runner.model.encode, [blank] * _PROBE_BLANKS)]))

    short, long, tower = runner.graphs.recall(runner.version.layout, "activations", measure)

    def decoder(count: int) -> float:
        return short + max(0, long - short) * (count / _PROBE_TOKENS - 1)

    pictures = tower / _PROBE_BLANKS * min(most_blanks, max(tokens, GRAPH_TOKENS))
    held_by_graphs = decoder(min(tokens, GRAPH_TOKENS)) if runner.version.replays_prompts else 0
    return int(max(decoder(tokens), pictures) + held_by_graphs)


@dataclass(frozen=True)
class SlotBudget:
    """To a pool, a recurrent state is a page of one token."""

    most: int
    page_size = 1
    idle_pages = _IDLE_SLOTS

    def pages_allowed(self, wanted: int) -> int:
        return min(wanted, self.most)

    def hold_back(self, pages: int) -> None:
        """Nothing is remembered, so the pool tries to grow again when it is next short."""


class Budget:
    def __init__(
        self, runner: Runner, rows: int | None, tokens: int, share: float | None, cache_tokens: int | None, lasts: bool
    ) -> None:
        """An engine that `lasts` keeps, on a GPU, as many idle pages as fit."""
        model, self._runner, self.page_size = runner.model, runner, PAGE_SIZE
        self._share = MEMORY_SHARE if share is None else share
        if not 0 < self._share <= 1:
            raise ValueError(f"max_memory_percent is a share of the free memory, above 0 and up to 1, not {share}.")
        self._page_bytes: Counter[torch.device] = Counter()
        slot_bytes: Counter[torch.device] = Counter()
        for spec in filter(None, runner.state_specs()):
            sizes, count = (slot_bytes, 1) if spec.is_recurrent else (self._page_bytes, PAGE_SIZE)
            sizes[spec.device] += count * prod(spec.shape) * spec.dtype.itemsize
        self._free = {device: free_bytes(device) for device in {model.device, *self._page_bytes, *slot_bytes}}
        if model.peers is not None:  # every rank's cache grows with rank 0's
            [self._free[model.device]] = min(model.peers.gather(self._free[model.device]))

        if rows is None:
            fitting = int((1 - MEMORY_SHARE) * self._free[model.device]) // (model.vocabulary * _BYTES_A_SCORE)
            rows = max(1, min(CPU_ROWS if model.device.type == "cpu" else GPU_ROWS, fitting))
        self.rows, self.tokens = whole("max_requests_per_batch", rows, 1), whole("max_batch_tokens", tokens, 1)
        self.drafted = max(DRAFT_SPAN, 4 * self.rows)  # tokens in a step, whose scores fit in the room that rows leave
        self.feature_bytes = min(_FEATURE_BYTES, int(self._share * self._free[model.device]) // 32)
        self.slots = self._set_slots_aside(slot_bytes)
        self._most_pages = self._pages_for_now = self._pages_in(self._share)
        if cache_tokens is not None:
            self._limit_pages(-(-whole("max_cache_tokens", cache_tokens, 1) // PAGE_SIZE))
        keeps_all = lasts and model.device.type == "cuda"
        self.idle_pages = self._most_pages if keeps_all else _IDLE_BYTES // self._page_bytes.total()
        self._safe_pages = max(self._pages_in(_SAFE_SHARE), self._pages_in(1, _AMPLE_BYTES))

    def _set_slots_aside(self, slot_bytes: Counter[torch.device]) -> SlotBudget:
        """A running request takes two. The rest keep prefixes, and the pages get what is left."""
        fitting = [int(_SLOT_SHARE * self._share * self._free[device]) // size for device, size in slot_bytes.items()]
        count = max(2, min([2 * self.rows + _IDLE_SLOTS, *fitting]))
        for device, size in slot_bytes.items():
            self._free[device] = max(0, self._free[device] - int(count * size / self._share))
        return SlotBudget(count)

    def _pages_in(self, share: float, reserved: int = 0) -> int:
        """On the device that fills up first."""
        return min(int(share * self._free[device] - reserved) // size for device, size in self._page_bytes.items())

    def measure(self) -> None:
        """Leave room for the activations. A CPU's memory is the whole machine's, and only the share limits it."""
        runner, safe, self._safe_pages = self._runner, self._safe_pages, self._most_pages
        if safe >= self._most_pages or runner.model.device.type == "cpu" or runner.version.is_observed:
            return
        scores = self.rows * runner.model.vocabulary * 4 * 4  # the logits, the scores, a copy and the noise
        try:
            reserved = int(_FRAGMENTATION * activation_bytes(runner, self.tokens)) + scores + self.feature_bytes
        except torch.OutOfMemoryError:
            reserved = max(self._free.values())
        self._limit_pages(max(safe, self._pages_in(1, reserved)))

    @property
    def cache_tokens(self) -> int:
        return self._most_pages * self.page_size

    def pages_allowed(self, wanted: int) -> int:
        if wanted > self._safe_pages:
            self.measure()
        return min(wanted, self._most_pages, self._pages_for_now)

    def _limit_pages(self, count: int) -> None:
        self._most_pages = min(self._most_pages, count)

    def hold_back(self, pages: int) -> None:
        """Memory ran out with more than these. Whatever took it may give it back, so `recover` lifts this again."""
        self._pages_for_now = min(self._pages_for_now, pages)

    def recover(self, fully: bool) -> None:
        step = self._most_pages if fully else max(16, self._pages_for_now // 64)
        self._pages_for_now = min(self._most_pages, self._pages_for_now + step)
