"""A model's CUDA graphs, and the buffers that they read.

A graph holds kernels and the weights' addresses. All else is data in these buffers, so requests, caches and engines
share graphs. Capturing runs nothing, and so advances no state.
"""

import contextlib
import functools
import gc
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_GRAPHS = 192  # beside those that were captured ahead
Fact = TypeVar("Fact")

# Graphs share their buffers, and offloaded experts their slots, so one thread at a time queues work on them.
step_lock = threading.RLock()
# Sampling with CUDA's own generator fails in any thread while another captures. So nothing is captured while another
# thread is in `generate`, and no call of it starts during a capture.
_generating_threads: list[int] = []
_is_in_background = ContextVar("is_in_background", default=False)
_is_dry_run = ContextVar("is_dry_run", default=False)


@contextlib.contextmanager
def generating() -> Iterator[None]:
    with step_lock:
        _generating_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with step_lock:
            _generating_threads.remove(threading.get_ident())


@contextlib.contextmanager
def dry_run() -> Iterator[None]:
    """For a pass that is run to compile its kernels or to measure them: eagerly, and without the other ranks."""
    token = _is_dry_run.set(True)
    try:
        yield
    finally:
        _is_dry_run.reset(token)


def is_dry_run() -> bool:
    """Whether nothing depends on this pass's result."""
    return _is_dry_run.get()


def enter_background() -> None:
    """This thread never captures: during a capture, `torch.cuda.synchronize()` fails in any other thread."""
    _is_in_background.set(True)


def is_in_background() -> bool:
    return _is_in_background.get()


def may_capture() -> bool:
    return not (is_in_background() or set(_generating_threads) - {threading.get_ident()})


def may_replay(x: Tensor) -> bool:
    """Whether work on tensors like `x` can come from a graph of ours, and so is not part of the caller's own."""
    if not x.is_cuda or _is_dry_run.get() or torch.compiler.is_compiling():
        return False
    return not (torch.is_autocast_enabled("cuda") or torch.cuda.is_current_stream_capturing())


def current_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Events, streams and a bare "cuda" belong to the thread's current GPU, which need not be the model's."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # one for good: cuBLAS keeps a workspace for each stream that it meets


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector could free a dropped model's graphs, and that spoils a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class CudaGraph:
    def __init__(self, work: Callable[[], Tensor], device: torch.device, sibling: "CudaGraph | None") -> None:
        """It shares its memory with `sibling`, so its result lasts only until either runs again."""
        self._graph = torch.cuda.CUDAGraph()
        self._pool: Any = sibling._pool if sibling else torch.cuda.graph_pool_handle()
        with torch.cuda.stream(_capture_stream(device)), _without_collection():
            square = torch.zeros((16, 16), dtype=torch.float16, device=device)
            F.linear(square @ square, square, square[0])  # cuBLAS cannot set a thread up during a capture
            # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
            self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._result = work()
            finally:
                self._end_capture(square)

    def _end_capture(self, scratch: Tensor) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            # PyTorch leaves its allocator and generator capturing, after which neither frees memory nor draws.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(scratch.get_device(), self._pool)
            (mending := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
            scratch.zero_()
            mending.capture_end()
            raise

    def replay(self) -> Tensor:
        self._graph.replay()
        return self._result


class Graphs:
    """Whoever replays these holds `step_lock`."""

    def __init__(self) -> None:
        self.layout: Hashable = None
        self.graphs: OrderedDict[Any, CudaGraph] = OrderedDict()
        self.misses: Counter[Hashable] = Counter()  # how often each was wanted while it was missing
        self.prepared: set[Hashable] = set()  # what was captured ahead of its use
        self.kept: set[Hashable] = set()  # their keys. An engine's thread could not capture one again
        self._facts: dict[Hashable, Any] = {}
        self._buffers: dict[Hashable, Tensor] = {}
        self._last_stream: torch.cuda.Stream | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, ()  # a copy of a model has other weights, so it captures its own

    def follow(self, layout: Hashable, device: torch.device) -> None:
        """Begin work on the current stream, for a model that now has this layout."""
        self._adopt(layout)
        if device.type == "cuda":
            stream = torch.cuda.current_stream(device)
            if self._last_stream is not None and self._last_stream != stream:
                stream.wait_stream(self._last_stream)
            self._last_stream = stream

    def _adopt(self, layout: Hashable) -> None:
        if layout != self.layout:
            self.clear()
            self.layout, self._facts = layout, {}

    def recall(self, layout: Hashable, name: Hashable, find_out: Callable[[], Fact]) -> Fact:
        """Something that need be done only once for a layout, such as a warm-up or a measurement."""
        with step_lock:
            self._adopt(layout)
            if name not in self._facts:
                self._facts[name] = find_out()
            return self._facts[name]

    def clear(self) -> None:
        self.graphs, self.misses, self._buffers = OrderedDict(), Counter(), {}
        self.prepared, self.kept = set(), set()

    def buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        if (key := (name, shape, dtype, device)) not in self._buffers:
            with torch.inference_mode(False):  # a later call may come from outside inference mode
                self._buffers[key] = torch.zeros(shape, dtype=dtype, device=device)
        return self._buffers[key]

    def obtain(self, key: Hashable, work: Callable[[], Tensor], device: torch.device) -> CudaGraph | None:
        """The graph of `work`, captured now if it is missing and may be."""
        if key in self.graphs:
            self.graphs.move_to_end(key)
            return self.graphs[key]
        if not may_capture():
            return None
        try:
            with torch.inference_mode(False), torch.no_grad():
                graph = self.graphs[key] = CudaGraph(work, device, next(iter(self.graphs.values()), None))
        except (torch.OutOfMemoryError, torch.AcceleratorError):  # the second, if another thread waited for the GPU
            return None
        if len(self.graphs) > MAX_GRAPHS + len(self.kept):
            del self.graphs[next(old for old in self.graphs if old not in self.kept)]
        return graph
