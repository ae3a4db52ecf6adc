"""Decode steps replayed from CUDA graphs.

A graph depends on the batch size alone. The cache's address, its length and the positions are data on the device, so
requests share graphs and a new prompt length captures nothing.
"""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from keenvl.kernels.operands import CacheTable, upload

# (tokens [B, 1], positions [B], where the cache is) -> logits [B, 1, vocabulary]
Step = Callable[[Tensor, Tensor, CacheTable], Tensor]
MAX_GRAPHS = 16

# Sampling fails in any thread while another thread captures, because they share CUDA's random generator. So a call
# captures only when it is the only one running, and no call starts during a capture.
step_lock = threading.RLock()
_running_threads: list[int] = []


@contextlib.contextmanager
def generating() -> Iterator[None]:
    with step_lock:
        _running_threads.append(threading.get_ident())
    try:
        yield
    finally:
        with step_lock:
            _running_threads.remove(threading.get_ident())


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # one for good: cuBLAS keeps a workspace for each stream that it meets


def _run(step: Step, tokens: Tensor, state: Tensor) -> Tensor:
    """`state` is [layers + 3, B]: the cache's addresses, then the rows' starts, columns and positions."""
    return step(tokens, state[-1], CacheTable(state[:-3], state[-3], state[-2]))


class _Graph:
    def __init__(self, step: Step, tokens: Tensor, state: Tensor, sibling: "_Graph | None") -> None:
        """It shares its scratch memory with `sibling`, so the two must never run at the same time."""
        self.ready_for: Hashable = None
        self.graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        main, side = torch.cuda.current_stream(), _capture_stream(tokens.device)
        with torch.inference_mode(False), torch.no_grad():  # a later call may come from outside inference mode
            self.tokens, self.state = tokens.clone(), state.clone()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                _run(step, self.tokens, self.state)  # compiles the kernels; a step can be run twice without harm
                # Not `torch.cuda.graph`, which empties the allocator's cache and makes the next prefill refill it.
                self.graph.capture_begin(sibling.graph.pool() if sibling else None, capture_error_mode="thread_local")
                try:
                    self.logits = _run(step, self.tokens, self.state)
                    self.state[-2:] += 1
                finally:
                    self.graph.capture_end()
            main.wait_stream(side)

    def replay(self, tokens: Tensor) -> Tensor:
        self.tokens.copy_(tokens)
        self.graph.replay()
        return self.logits.clone()


class GraphPool:
    """A model's graphs, by batch size."""

    def __init__(self) -> None:
        self.signature: Hashable = None
        self.graphs: OrderedDict[int, _Graph] = OrderedDict()
        self.rehearsed: set[Hashable] = set()  # the kinds of request whose kernels are compiled
        self._last_stream: torch.cuda.Stream | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphPool, ()  # a copy of a model has other weights, so it captures its own

    def obtain(self, step: Step, signature: Hashable, tokens: Tensor, state: Callable[[], Tensor]) -> _Graph | None:
        """The graph for this many tokens, captured now if it is missing and may be. The caller holds `step_lock`."""
        rows, stream = len(tokens), torch.cuda.current_stream()
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        if signature is not self.signature and signature != self.signature:
            self.graphs = OrderedDict()
        self.signature = signature  # the request's later steps need not compare thousands of entries
        if rows in self.graphs:
            self.graphs.move_to_end(rows)
        elif len(set(_running_threads)) <= 1:
            self.graphs[rows] = _Graph(step, tokens, state(), next(iter(self.graphs.values()), None))
            if len(self.graphs) > MAX_GRAPHS:
                self.graphs.popitem(last=False)
        return self.graphs.get(rows)

    def run(self, step: Step, signature: Hashable, tokens: Tensor, state: Tensor) -> tuple[Tensor, bool]:
        """The logits of one step from a `state` of the caller's making, and whether a graph was replayed."""
        if signature is not None:
            with step_lock, torch.cuda.device(tokens.device):
                if (graph := self.obtain(step, signature, tokens, lambda: state)) is not None:
                    graph.ready_for = None
                    graph.state.copy_(state)
                    return graph.replay(tokens), True
        return _run(step, tokens, state), False


class DecodeSession:
    """One request's decode steps: replayed where a graph can be had, else the same kernels run eagerly."""

    def __init__(
        self,
        step: Step,
        pool: GraphPool,
        signature: Callable[[], Hashable],
        starts: list[int],
        position_offsets: list[int],
    ) -> None:
        """`signature` gives all that a graph has baked in, or None if `step` cannot be captured.

        For each row of the prompt, `starts` is its first real column and `position_offsets` its position less its
        column. `signature` is first called once prefill is queued, when the host has time to spare.
        """
        self._step, self._pool, self._signature = step, pool, functools.cache(signature)
        self._starts, self._position_offsets = starts, position_offsets
        self._identity = object()
        self.replayed = False

    def __call__(self, tokens: Tensor, cache: Cache) -> Tensor:
        column = cache.get_seq_length()
        for layer in cache.layers:
            layer.extend(1, fresh=layer.is_read_only)
        try:
            logits = self._logits(tokens, [layer.buffer for layer in cache.layers], column)
        except BaseException:
            for layer in cache.layers:
                layer.length = column
            raise
        cache.layers[0].record_decoded(tokens)
        return logits

    def _state(self, buffers: list[Tensor], column: int) -> Tensor:
        rows = torch.arange(len(buffers[0]), device="cpu")
        prompt_rows = (rows // (len(rows) // len(self._starts))).tolist()  # beams repeat the prompt's rows
        addresses = [buffer.data_ptr() + rows * buffer.stride(0) * buffer.element_size() for buffer in buffers]
        counters = [(self._starts[row], column, column + self._position_offsets[row]) for row in prompt_rows]
        return upload(torch.cat([torch.stack(addresses), torch.tensor(counters, device="cpu").T]), buffers[0].device)

    def _logits(self, tokens: Tensor, buffers: list[Tensor], column: int) -> Tensor:
        signature = self._signature()
        if signature is not None:
            with step_lock, torch.cuda.device(tokens.device):
                graph = self._pool.obtain(self._step, signature, tokens, lambda: self._state(buffers, column))
                if graph is not None:
                    return self._replay(graph, tokens, buffers, column)
        return _run(self._step, tokens, self._state(buffers, column))

    def _replay(self, graph: _Graph, tokens: Tensor, buffers: list[Tensor], column: int) -> Tensor:
        placement = self._identity, buffers[0].shape[1], [buffer.data_ptr() for buffer in buffers]
        if graph.ready_for != (placement, column):  # another request ran in between, or the cache has moved
            graph.state.copy_(self._state(buffers, column))
        logits = graph.replay(tokens)
        graph.ready_for = placement, column + 1
        self.replayed = True
        return logits
