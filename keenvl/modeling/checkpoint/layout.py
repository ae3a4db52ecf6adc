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
        return Size((len(self.view) * self.parts, *self.view.shape[1:]))

    def fill(self, tensor: Tensor) -> None:
        self.view.copy_(tensor.chunk(self.parts)[self.part])


Layout = Callable[[str, Tensor], list[Stored]]


def rename(name: str, rules: Mapping[str, str]) -> str:
    """Apply each regular expression in turn."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def store(name: str, tensor: Tensor) -> list[Stored]:
    """`name` may hold alternatives, as in `attn.{q,k,v}_proj.weight`: each takes an equal share of axis 0."""
    match = re.fullmatch(r"(.*)\{(.*)\}(.*)", name)
    if match is None:
        return [Stored(name, tensor)]
    options = match[2].split(",")
    shares = tensor.chunk(len(options))
    return [Stored(match[1] + option + match[3], share) for option, share in zip(options, shares, strict=True)]


def without_prefix(layout: Layout, prefix: str) -> Layout:
    """The same layout, as the submodule at `prefix` saves it."""
    return lambda name, tensor: [view._replace(name=view.name.removeprefix(prefix)) for view in layout(name, tensor)]
