"""A layout says under which names, and in which shapes, a checkpoint stores each of a model's parameters.

It answers with views of the parameter, so one description serves checking, loading and saving.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Size, Tensor


class Stored(NamedTuple):
    """A view of a parameter that is a checkpoint's tensor, or one of that tensor's equal `parts` along axis 0."""

    name: str
    view: Tensor
    part: int = 0
    parts: int = 1

    @property
    def shape(self) -> Size:
        return self.view.shape if self.parts == 1 else Size((len(self.view) * self.parts, *self.view.shape[1:]))

    def fill(self, tensor: Tensor) -> None:
        self.view.copy_(tensor if self.parts == 1 else tensor.chunk(self.parts)[self.part])


Layout = Callable[[str, Tensor], list[Stored]]


def rename(name: str, rules: Mapping[str, str]) -> str:
    """Apply each regular expression in turn."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def alternatives(name: str) -> list[str]:
    """The names that one such as `attn.{q,k,v}_proj.weight` stands for."""
    match = re.fullmatch(r"(.*)\{(.*)\}(.*)", name)
    return [name] if match is None else [match[1] + option + match[3] for option in match[2].split(",")]


def store(name: str, tensor: Tensor) -> list[Stored]:
    """Each of the name's `alternatives` takes an equal share of axis 0."""
    names = alternatives(name)
    return list(map(Stored, names, tensor.chunk(len(names)) if len(names) > 1 else [tensor]))


def store_by_expert(name: str, tensor: Tensor) -> list[Stored]:
    """A stack of experts as a linear layer for each expert and matrix. Any other parameter is stored as it is."""
    if (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)) is None:
        return store(name, tensor)
    matrices = f"{match[2].replace('gate_up', '{gate,up}')}_proj.weight"
    return [view for index, expert in enumerate(tensor) for view in store(f"{match[1]}.{index}.{matrices}", expert)]


def without_prefix(layout: Layout, prefix: str) -> Layout:
    """The same layout, as the submodule at `prefix` saves it."""
    return lambda name, tensor: [view._replace(name=view.name.removeprefix(prefix)) for view in layout(name, tensor)]
