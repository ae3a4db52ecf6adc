"""What an architecture declares: where each tensor goes, what happens to it on the way, and the metadata."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from .checkpoint import Checkpoint, listed
from .lazy import LazyTensor, Transform, concatenate

Metadata = dict[str, Any]
"""GGUF keys and their values, whose Python types decide the stored ones. A key whose value is None is left out."""

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


class Precision(Enum):
    """How far a matrix follows the type that was asked for. Vectors are always float32."""

    ANY = auto()
    AT_LEAST_8_BITS = auto()
    UNQUANTIZED = auto()
    FLOAT16 = auto()
    FLOAT32 = auto()
    NVFP4 = auto()
    """Bytes that are already in llama.cpp's NVFP4 blocks."""


@dataclass(frozen=True)
class Entry:
    tensor: LazyTensor
    precision: Precision = Precision.FLOAT32


@dataclass(frozen=True)
class To:
    """Where a tensor goes. `rows` transforms each row by itself, and `whole` needs them all.

    `order` lists runs of rows as GGUF has them, which moves rows without reading them all.
    """

    name: str
    precision: Precision = Precision.ANY
    rows: Transform | None = None
    whole: Transform | None = None
    order: Sequence[range] = ()

    def entry(self, tensor: LazyTensor) -> Entry:
        if self.order:
            tensor = concatenate([tensor.skip(run.start).first(len(run)) for run in self.order])
        if self.rows:
            tensor = tensor.map_rows(self.rows)
        if self.whole:
            tensor = tensor.map(self.whole)
        return Entry(tensor, self.precision)


Names = Mapping[str, str | To | list[To]]
"""From a tensor's name to its name or names in GGUF, with `{}` for each index.

A module's name stands for all its tensors, which keep their last part: `weight`, `bias`, `input_min`.
"""


@dataclass
class Plan:
    """The content of a GGUF file, or a part of it."""

    metadata: Metadata
    tensors: dict[str, Entry]
    flags: tuple[str, ...] = ()
    """Settings that llama.cpp takes from its command line only."""

    def __or__(self, other: "Plan") -> "Plan":
        return Plan(self.metadata | other.metadata, self.tensors | other.tensors, self.flags + other.flags)


def within(source: str, target: str, names: Names) -> Names:
    """Put a prefix on both sides of a table."""

    def moved(to: To) -> To:
        return replace(to, name=target + to.name)

    return {source + name: [moved(to) for to in _destinations(value)] for name, value in names.items()}


def take(checkpoint: Checkpoint, prefix: str, names: Names) -> dict[str, Entry]:
    """Remove from the checkpoint the tensors under `prefix` that `names` covers, and return them by GGUF name."""
    entries = {}
    for full_name in [name for name in checkpoint.weights if name.startswith(prefix)]:
        name = full_name.removeprefix(prefix)
        pattern = _INDEX.sub("{}", name)
        module, _, last = pattern.rpartition(".")
        key = next((key for key in (name, pattern, module) if key in names), None)
        if key is None:
            continue
        tensor = checkpoint.weights.pop(full_name)
        if tensor.dtype != "F32":
            raise ValueError(f"{full_name} is stored as {tensor.dtype}. Export the unquantised checkpoint.")
        for to in _destinations(names[key]):
            entries[to.name.format(*_INDEX.findall(name)) + (f".{last}" if key == module else "")] = to.entry(tensor)
    return entries


def _destinations(value: str | To | list[To]) -> list[To]:
    if isinstance(value, list):
        return value
    return [To(value) if isinstance(value, str) else value]


def require(setting: str, value: Any, *supported: Any) -> None:
    """Refuse a setting that llama.cpp does not read, unless it has a value that llama.cpp behaves like."""
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise ValueError(f"llama.cpp would silently ignore {setting}={value!r}. It supports only {choices}.")


def require_settings(config: Any, **supported: Any) -> None:
    for setting, value in supported.items():
        require(setting, getattr(config, setting, value), value)


@dataclass(frozen=True)
class Architecture:
    model_class: str
    """Stock transformers' class. Tables use the names that its tensors have in memory."""
    text: Callable[[Checkpoint], Plan]
    towers: Callable[[Checkpoint], Sequence[Plan]] | None = None
    tower_names: str | None = None
    """A pattern for the tensors that `text_only` leaves out."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Patterns and replacements that bring stored names, and older adapters' names, to those in memory."""
    translate_config: Callable[[dict[str, Any]], dict[str, Any]] = dict
    unpack: Callable[[Checkpoint], None] = lambda checkpoint: None
    """Brings tensors that are stored in another layout to the one in memory."""
    unused: Callable[[Any, str], bool] = lambda config, name: False
    """Whether a tensor plays no part in the model's output."""
    reads_quantization: Callable[[dict[str, Any]], bool] = lambda settings: False
    own_class: Any = None
    """keenvl's class for this model, whose names an adapter may use for the tower."""
    model_flags: tuple[str, ...] = ("--model",)
    """What comes before the file's name in the llama.cpp command."""
    chats: bool = True
    """Whether llama.cpp renders conversations with this file's chat template."""

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def is_tower(self, name: str) -> bool:
        return bool(self.tower_names and re.search(self.tower_names, name))

    def plan(self, checkpoint: Checkpoint) -> tuple[Plan, Plan | None]:
        """The text model and the mmproj. Every tensor of the checkpoint ends up in one of them."""
        text = Plan({"general.type": "model", "general.name": checkpoint.name}, {}) | self.text(checkpoint)
        if self.chats and not text.metadata["tokenizer.chat_template"]:
            checkpoint.notes.append("This model has no chat template, so llama-server will use ChatML for chats.")
        mmproj = Plan({"general.architecture": "clip", "general.type": "mmproj", "general.name": checkpoint.name}, {})
        if self.towers and not checkpoint.text_only:
            for tower in self.towers(checkpoint):
                mmproj |= tower
        if checkpoint.weights:
            raise ValueError(f"{checkpoint.name} has tensors with no mapping to GGUF: {listed(checkpoint.weights)}.")
        return text, mmproj if mmproj.tensors else None
