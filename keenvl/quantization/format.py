"""What a format of other libraries' checkpoints has to say, and what all of them share in reading one."""

import functools
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from keenvl.kernels.packing import Packed, Packing, unpack
from keenvl.quantization.rows import Parts, rows_of

Shape = tuple[int, ...]
Block = tuple[int | None, int | None]  # the rows and the columns that share a scale; None for all of them
Index = tuple[int, ...]  # of a matrix in a stack; () if there is no stack
Device = torch.device | str | int

# safetensors' names, and ours.
_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "e4m3", "I32": "int32", "I64": "int64"}
_TYPES |= {"U8": "uint8", "I8": "int8", "F64": "float64", "torch.float8_e4m3fn": "e4m3"}
FLOATS = ("float32", "float16", "bfloat16")


class UnreadFormat(NotImplementedError):
    """A checkpoint that may be sound, and that keenvl does not implement."""


def shape_of(tensor: Any) -> Shape:
    """Of a tensor, or of a safetensors slice."""
    return tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())


def type_of(tensor: Any) -> str:
    name = str(tensor.dtype if isinstance(tensor, Tensor) else tensor.get_dtype())
    return _TYPES.get(name, name.removeprefix("torch."))


def block_within(block: Block, shape: Shape) -> Shape:
    """Its size in matrices of `shape`."""
    return tuple(min(size or whole, whole) for size, whole in zip(block, shape[-2:], strict=True))


@dataclass
class Fields:
    """The tensors that make up one weight, by what follows `prefix` in their names. A fault names its tensor."""

    tensors: Mapping[str, Any]
    prefix: str
    taken: set[str] = field(default_factory=set)

    def has(self, suffix: str) -> bool:
        return self.prefix + suffix in self.tensors

    def take(self, suffix: str, types: Sequence[str], shapes: Iterable[Shape] | None = None) -> Any:
        """Unread. It must have one of these types and one of these shapes."""
        if (tensor := self.tensors.get(name := self.prefix + suffix)) is None:
            raise ValueError(f"{name} is missing.")
        if type_of(tensor) not in types:
            raise ValueError(f"{name} is {type_of(tensor)}, not {' or '.join(types)}.")
        if shapes is not None and shape_of(tensor) not in (wanted := dict.fromkeys(shapes)):
            expected = " or ".join(str(list(shape)) for shape in wanted)
            raise ValueError(f"{name} has the shape {list(shape_of(tensor))}, not {expected}.")
        self.taken.add(name)
        return tensor

    def take_matrices(self, suffix: str, *types: str, stacked: bool = True) -> Any:
        if len(shape := shape_of(tensor := self.take(suffix, types))) not in ((2, 3) if stacked else (2,)):
            raise ValueError(f"{self.prefix}{suffix} has the shape {list(shape)}, which is no matrix.")
        return tensor

    def take_scales(
        self, suffix: str, types: Sequence[str], shape: Shape, blocks: Iterable[Block]
    ) -> tuple[Any, Shape]:
        """Those of weights of `shape`, and which of `blocks` they are for."""
        *stack, height, width = shape
        options: dict[Shape, set[Shape]] = {}
        for block in (block_within(it, shape) for it in blocks):
            grid = -(-height // block[0]), -(-width // block[1])
            # Axes of one are often left out.
            for kept in (grid, grid[:1], ())[: 1 + (grid[1] == 1) + (grid == (1, 1))]:
                options.setdefault((*stack, *kept), set()).add(block)
        scales = self.take(suffix, types, options)
        if len(fitting := options[shape_of(scales)]) > 1:
            raise UnreadFormat(
                f"keenvl cannot tell which of the blocks {sorted(fitting)} {self.prefix}{suffix} is for."
            )
        return scales, fitting.pop()


def read(tensor: Any, index: Index, device: Device) -> Tensor:
    return tensor[(*index, ...)].to(device)


@dataclass
class QuantisedWeight:
    """A checkpoint's matrix or stack of matrices. Like a safetensors slice, it gives floats when read with `[...]`."""

    shape: Shape
    kind: str
    block: Shape  # the rows and the columns that share a scale
    scales: str
    read: Callable[[Index, Device], Parts]  # with scales and zero points for each block, in any shape
    zeros: bool = False
    order: Tensor | None = None  # of the columns that `read` gives
    dtype: torch.dtype = torch.float32
    # Given its module's names in the model, which a config may go by, raises if it lacks a tensor that it should have.
    check: Callable[[Sequence[str]], None] | None = None

    def packing(self, transposed: bool = False) -> Packing:
        width, group = (self.shape[-2], self.block[0]) if transposed else (self.shape[-1], self.block[1])
        ordered = self.order is not None
        return Packing(self.kind, width, self.dtype, group if group < width else None, self.scales, self.zeros, ordered)

    def rows(self, index: Index, device: Device, transposed: bool = False) -> Tensor:
        """One matrix, or its transpose, in its packing."""
        parts = self.read(index, device)
        codes = parts.codes.view(torch.uint8)
        codes, step = (codes.T, self.block[1]) if transposed else (codes, self.block[0])

        def for_each_row(values: Tensor) -> Tensor:
            grid = values.float().reshape(math.ceil(self.shape[-2] / self.block[0]), -1)
            return (grid.T if transposed else grid).repeat_interleave(step, dim=0)[: len(codes)]

        zeros = None if parts.zeros is None else for_each_row(parts.zeros)
        return rows_of(Parts(codes, for_each_row(parts.scales), zeros, parts.factor), self.packing(transposed))

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        plain, out = replace(self.packing(), ordered=False), torch.empty(self.shape, dtype=self.dtype, device="cpu")
        for place in [(expert,) for expert in range(len(out))] if out.ndim == 3 else [()]:
            columns = slice(None) if self.order is None else self.order
            out[place][:, columns] = unpack(Packed(self.rows(place, "cpu"), plain))
        return out[index]


Opened = tuple[str, Fields, QuantisedWeight]  # with the weight's name in a 16-bit checkpoint


class WeightFormat(ABC):
    """How one library stores quantised weights. Which of them are quantised, the tensors tell: skip lists mislead."""

    method: ClassVar[str]  # its `quant_method`
    # For `packing_of`: `Packing`'s fields for most matrices, or None if they are floats; those for
    # the modules that the config singles out, by pattern; and patterns of the modules left out.
    usual: dict[str, Any] | None
    targeted: Mapping[str, dict[str, Any]] = {}
    skipped: list[str]

    @abstractmethod
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """From config.json's `quantization_config`. Raises `UnreadFormat`."""

    @abstractmethod
    def open(self, name: str, tensors: Mapping[str, Any]) -> Opened | None:
        """The weight whose codes the tensor `name` holds, if it holds any."""

    def packing_of(self, names: Sequence[str]) -> dict[str, Any] | None:
        """As far as the config tells, `Packing`'s fields for the module that goes by these names. None means floats."""
        return next((fields for pattern, fields in self._rules if any(map(pattern.search, names))), self.usual)

    @functools.cached_property
    def _rules(self) -> list[tuple[re.Pattern[str], dict[str, Any] | None]]:
        """There may be more than `re` keeps compiled."""
        skipped = [(re.compile(pattern), None) for pattern in self.skipped]
        return [*skipped, *((re.compile(pattern), fields) for pattern, fields in self.targeted.items())]
