"""The structured arguments that every back end takes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from keenvl.kernels.packing import Weight


def upload(values: object, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy host data to `device` without waiting for the work queued there."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float


class Rotation(NamedTuple):
    """RoPE as `x * cos + partner(x) * sin`. The tables are float32 [N, D], and `sin` carries the sign."""

    cos: Tensor
    sin: Tensor
    adjacent: bool  # a channel's partner is its neighbour, not the one half a head away

    def on(self, device: torch.device) -> "Rotation":
        return self if self.cos.device == device else Rotation(self.cos.to(device), self.sin.to(device), self.adjacent)


class Routing(NamedTuple):
    """Each token's experts and their weights, both [N, K]. A token of another group has id E and weight 0."""

    ids: Tensor
    weights: Tensor


class LowRank(NamedTuple):
    """LoRA: a matrix plus `scale * up @ down`. For a stack of experts, both have a leading axis E."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class DenseWeights(NamedTuple):
    gate: Weight  # [W, H]
    up: Weight  # [W, H]
    down: Weight  # [H, W]


class ExpertWeights(NamedTuple):
    gate_up: Weight  # [E, 2W, H]
    down: Weight  # [E, H, W]
    gate_up_lora: LowRank | None = None
    down_lora: LowRank | None = None


class Warping(NamedTuple):
    """What sampling does to the scores before the draw, in this order."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


class Span(NamedTuple):
    """Columns of one row that attend to each other: a prompt less its padding, a packed document or a picture."""

    row: int
    start: int
    stop: int


@dataclass
class AttentionPlan:
    """Who attends to whom. Keys cover all L columns; queries are the last T of them."""

    spans: list[Span]
    causal: bool
    mask: Tensor | None = None  # [B, 1, T, L], in place of spans that cannot express it
    _tables: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)

    def table(self, device: torch.device) -> Tensor:
        """The spans as int32 [spans, 3], uploaded once for all layers."""
        if device not in self._tables:
            self._tables[device] = upload(self.spans, device, torch.int32)
        return self._tables[device]


class CacheTable(NamedTuple):
    """Where a decode step finds its KV cache.

    Kernels read these from device memory, so one CUDA graph serves any cache, wherever it lies and however it grows.
    """

    addresses: Tensor  # int64 [layers, B]: each row's [capacity, 2, G, D] buffer
    starts: Tensor  # int64 [B]: the first column that is not padding
    columns: Tensor  # int64 [B]: where the new token goes
