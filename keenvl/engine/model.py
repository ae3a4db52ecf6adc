"""What the engine's steps know of a model. A request's settings are read by transformers' code, in `params.py`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from keenvl.engine.batch import DeviceBatch
from keenvl.engine.peers import Peers
from keenvl.kernels.byte_cache import slot_shape
from keenvl.kernels.ops import Ops


class Picture(NamedTuple):
    """A picture, tile or video of a prompt."""

    digest: bytes
    visual: Any  # in the model's own form
    columns: np.ndarray  # of its tokens


@dataclass(frozen=True)
class Prompt:
    tokens: np.ndarray  # TOKEN [T]
    pictures: list[Picture]

    @property
    def text(self) -> list[int]:
        """Its ids, less the pictures'."""
        return np.delete(self.tokens["id"], [column for it in self.pictures for column in it.columns.tolist()]).tolist()


class StateSpec(NamedTuple):
    """What a layer keeps for each token."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    window: int | None  # only this many of the latest tokens are read again
    is_recurrent: bool = False  # it keeps this for a whole sequence, and not for each token
    stands_for: "StateSpec | None" = None  # the floats, if these are 8 bits

    @property
    def floats(self) -> "StateSpec":
        return self.stands_for or self

    def in_bytes(self) -> "StateSpec":
        return self._replace(shape=slot_shape(*self.shape[1:]), dtype=torch.int8, stands_for=self)


class Workload(NamedTuple):
    """What the decoder and the head do for a token of text."""

    dense_bytes: int  # that every step reads
    expert_bytes: int  # of all routed experts. Those that the host holds count as many as would take the same time
    picked: float  # the share of those that one token reads
    multiplied: int  # weights, by one token


class Version(NamedTuple):
    """A model's modules, weights and adapters at one moment."""

    layout: Hashable  # changes when a CUDA graph would no longer be the model
    weights: Hashable  # changes when cached keys and values would no longer be the model's
    is_observed: bool  # a hook or a replaced `forward` would see whatever is run
    replays_decoding: bool  # a graph may stand in for a step of one token a sequence
    replays_prompts: bool  # and for any other
    is_hooked: bool  # what a hook does may change unseen, so no request's work is another's


class Model(Protocol):
    adapter: str | None
    peers: Peers | None  # if it is one rank's part of a split model

    @property
    def device(self) -> torch.device: ...

    @property
    def ops(self) -> Ops: ...

    @property
    def vocabulary(self) -> int: ...

    @property
    def context(self) -> int: ...

    @property
    def hidden_width(self) -> int: ...

    @property
    def feature_levels(self) -> int:
        """How many `encode` gives."""

    @property
    def is_recurrent(self) -> bool:
        """Whether any layer's state is."""

    def version(self, max_age: float = 0) -> Version:
        """It may be `max_age` seconds out of date, but never so that a graph would read freed memory."""

    def with_adapter(self, name: str | None, version: Version) -> "Model":
        """The same weights under one adapter, or with None, the one active at `version`. The model does not change."""

    def describe_state(self) -> list[StateSpec | None]:
        """For each layer; None for one that reads another's."""

    def describe_work(self) -> Workload: ...

    def read(self, inputs: Mapping[str, Any]) -> Prompt:
        """Check a request and lay it out. This runs nothing, so any thread may do it."""

    def blank_visuals(self) -> tuple[Any, int]:
        """A picture of one token, and how many of those make the largest pass of the tower."""

    def encode(self, visuals: Sequence[Any]) -> Tensor:
        """The features [levels, tokens, H] of all, end to end."""

    def run(self, batch: DeviceBatch) -> Tensor:
        """The last hidden states [wanted, H], with no host work that depends on a tensor's value."""

    def logits(self, hidden: Tensor) -> Tensor:
        """From [B, T, H]."""

    def record_decoding(self, backend: str) -> None: ...
