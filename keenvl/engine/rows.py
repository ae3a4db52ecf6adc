"""The KV caches of a batch whose rows come and go, and a decode step over them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from keenvl.engine.cache import SPARE_COLUMNS, KVLayer
from keenvl.engine.graphs import GraphPool, Step
from keenvl.engine.request import Request
from keenvl.kernels.operands import AttentionPlan, Span, upload

# (tokens [B, 1], positions [B], who attends to whom, the cache) -> logits [B, 1, vocabulary]
PaddedStep = Callable[[Tensor, Tensor, AttentionPlan, list[KVLayer]], Tensor]


class Rows(Protocol):
    backend: str  # how the last step ran

    def footprint(self, requests: Sequence[Request]) -> int:
        """The most columns of cache that these would take together."""

    def add(self, request: Request, layers: list[Tensor]) -> None:
        """Keep a prompt's keys and values, which are [T, 2, G, D] for each layer."""

    def remove(self, request: Request) -> None:
        """Free a request's cache, if it has one."""

    def step(self, requests: Sequence[Request]) -> Tensor:
        """Feed each its last token, and return the logits [B, V]."""


class SeparateRows:
    """A buffer for each request, which the Triton kernels find by address. Nothing moves when a row joins or leaves."""

    backend = "eager"

    def __init__(self, step: Step, pool: GraphPool, signature: Callable[[], Hashable]) -> None:
        self._step, self._pool, self._read_signature = step, pool, signature
        self._signature: Hashable = None
        self._is_signature_stale = True
        self._buffers: dict[Request, Tensor] = {}  # [layers, capacity, 2, G, D]
        self._scratch = torch.empty(0)  # for the idle rows that fill a batch up to its graph's size

    def footprint(self, requests: Sequence[Request]) -> int:
        return sum(map(self._columns, requests))

    @staticmethod
    def _columns(request: Request) -> int:
        return request.capacity + -request.capacity % 64  # few sizes, so that a freed buffer suits the next request

    def add(self, request: Request, layers: list[Tensor]) -> None:
        length, *token = layers[0].shape
        if not self._scratch.numel():
            self._scratch = layers[0].new_zeros((len(layers), 1, *token))
        buffer = layers[0].new_empty((len(layers), self._columns(request), *token))
        for target, layer in zip(buffer[:, :length], layers, strict=True):
            target.copy_(layer)
        self._buffers[request] = buffer

    def remove(self, request: Request) -> None:
        self._buffers.pop(request, None)
        self._is_signature_stale = True  # the caller is about to get a result, and may then change the model

    def step(self, requests: Sequence[Request]) -> Tensor:
        if self._is_signature_stale:
            self._signature, self._is_signature_stale = self._read_signature(), False
        count, scratch = len(requests), self._scratch
        idle = 0 if self._signature is None else (1 << (count - 1).bit_length()) - count
        buffers = [self._buffers[request] for request in requests] + [scratch] * idle

        bases, strides = np.array([(buffer.data_ptr(), buffer.stride(0)) for buffer in buffers]).T
        addresses = bases + np.arange(len(scratch))[:, None] * strides * scratch.element_size()
        counters = np.array([(0, request.column, request.position) for request in requests] + [(0, 0, 0)] * idle)
        state = upload(np.ascontiguousarray(np.concatenate([addresses, counters.T])), scratch.device)
        tokens = torch.stack([request.last_token for request in requests] + [requests[0].last_token] * idle)

        logits, replayed = self._pool.run(self._step, self._signature, tokens[:, None].to(scratch.device), state)
        self.backend = "cuda_graph" if replayed else "eager"
        return logits[:count, 0]


class PaddedRows:
    """One left-padded cache, laid out again when its rows change. It takes any back end and any placement of layers."""

    backend = "eager"

    def __init__(self, step: PaddedStep) -> None:
        self._step = step
        self._joining: dict[Request, list[Tensor]] = {}
        self._requests: list[Request] = []
        self._layers: list[KVLayer] = []

    def footprint(self, requests: Sequence[Request]) -> int:
        return len(requests) * (max(request.capacity for request in requests) * 5 // 4 + SPARE_COLUMNS)

    def add(self, request: Request, layers: list[Tensor]) -> None:
        self._joining[request] = layers
        self._layers = self._layers or [KVLayer() for _ in layers]

    def remove(self, request: Request) -> None:
        self._joining.pop(request, None)

    def _lay_out(self, requests: Sequence[Request]) -> None:
        """A layer at a time, so that the copy takes little memory."""
        length = max(request.column for request in requests)
        old_rows = {request: row for row, request in enumerate(self._requests)}
        for index, layer in enumerate(self._layers):
            held = [
                self._joining[request][index]
                if request in self._joining
                else layer.buffer[old_rows[request], layer.length - request.column : layer.length]
                for request in requests
            ]
            layer.buffer = held[0].new_zeros((len(held), length + SPARE_COLUMNS, *held[0].shape[1:]))
            layer.length = length
            for row, columns in zip(layer.buffer, held, strict=True):
                row[length - len(columns) : length] = columns
        self._requests, self._joining = list(requests), {}

    def step(self, requests: Sequence[Request]) -> Tensor:
        if requests != self._requests:
            self._lay_out(requests)
        length = self._layers[0].length
        spans = [Span(row, length - request.column, length + 1) for row, request in enumerate(requests)]
        tokens = torch.stack([request.last_token for request in requests])
        positions = upload([request.position for request in requests], tokens.device)
        return self._step(tokens[:, None], positions, AttentionPlan(spans, causal=True), self._layers)[:, 0]
