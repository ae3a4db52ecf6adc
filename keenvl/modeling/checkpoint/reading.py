"""Checking a checkpoint against a model before any weight is read, and assembling the parameters from it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from keenvl.configuration.conventions import COMPUTED
from keenvl.kernels.packing import Packing
from keenvl.modeling.checkpoint.layout import Layout
from keenvl.modeling.parallel.shards import read_shard
from keenvl.quantization.blockwise import pack
from keenvl.quantization.format import shape_of

_NAMES_SHOWN = 5


def open_tensors(files: Iterable[str], weights_only: bool) -> dict[str, Any]:
    """Each tensor by name. Indexing one with `[...]` reads it."""
    tensors: dict[str, Any] = {}
    for file in files:
        if not file.endswith(".safetensors"):
            tensors |= load_state_dict(file, weights_only=weights_only)
            continue
        try:
            shard = safe_open(file, framework="pt")
        except FileNotFoundError:
            raise FileNotFoundError(f"The checkpoint's index lists {file}, which is missing.") from None
        except SafetensorError as error:
            raise OSError(f"{file} is cut short or damaged; fetch it again. ({error})") from None
        tensors |= {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118 (not a dict)
    return tensors


def _is_readable_as(tensor: Any, dtype: torch.dtype) -> bool:
    if isinstance(tensor, Tensor):
        is_bytes, is_float = tensor.dtype == torch.uint8, tensor.is_floating_point() and tensor.element_size() > 1
    else:
        is_bytes, is_float = tensor.get_dtype() == "U8", tensor.get_dtype() in ("F16", "BF16", "F32", "F64")
    return is_bytes if dtype == torch.uint8 else is_float


@dataclass
class Fit:
    """How well a checkpoint matches a model in one layout."""

    layout: Layout
    readable: list[str]  # the model's parameters
    missing: list[str]  # from here on, the checkpoint's tensors
    misshapen: list[str]
    unreadable: list[str]
    surplus: list[str]
    later: list[str]  # of layers past the model's last
    foreign: list[str]  # not in any of the model's own parts: a value head, say

    def raise_for_faults(self, source: object, allow_misshapen: bool, allow_later: bool) -> None:
        faults = {
            "missing": self.missing,
            "of the wrong shape": [] if allow_misshapen else self.misshapen,
            "quantised otherwise than config.json says": self.unreadable,
            "with no place in the model that config.json describes": self.surplus + ([] if allow_later else self.later),
        }
        described = [
            f"{len(names)} {fault}: {', '.join(names[:_NAMES_SHOWN])}{', ...' * (len(names) > _NAMES_SHOWN)}"
            for fault, names in faults.items()
            if names
        ]
        if described:
            raise ValueError(f"The tensors in {source} do not fit the model. {'; '.join(described)}.")


def _part_of(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]


def _layer_of(name: str) -> str:
    """The name up to its first number, or nothing if it has none."""
    return found[0] if (found := re.match(r".*?\.\d+\.", name)) else ""


def _fit(layout: Layout, parameters: Mapping[str, Tensor], ties: Mapping[str, str], tensors: Mapping[str, Any]) -> Fit:
    fit, expected = Fit(layout, [], [], [], [], [], [], []), set()
    # Either of a tied pair stands for both.
    optional = {
        source if all(stored.name in tensors for stored in layout(head, parameters[head])) else head
        for head, source in ties.items()
    }
    optional |= {name for name in parameters if not name.startswith(("model.", "lm_head."))}  # a subclass's new head
    for name, parameter in parameters.items():
        whole = True
        for stored in layout(name, parameter):
            expected.add(stored.name)
            if stored.name not in tensors:
                faults, fault = ([] if name in optional else fit.missing), stored.name
            elif not _is_readable_as(tensors[stored.name], parameter.dtype):
                faults, fault = fit.unreadable, stored.name
            elif (shape := list(shape_of(tensors[stored.name]))) != list(stored.shape):
                faults, fault = fit.misshapen, f"{stored.name} ({shape}, not {list(stored.shape)})"
            else:
                continue
            whole = False
            if stored.part == 0:
                faults.append(fault)
        if whole:
            fit.readable.append(name)
    parts, layers = set(map(_part_of, expected)), set(map(_layer_of, expected))
    for name in sorted(tensors.keys() - expected):
        if not name.endswith(COMPUTED):
            is_later = _layer_of(name) not in layers
            (fit.foreign if _part_of(name) not in parts else fit.later if is_later else fit.surplus).append(name)
    return fit


def best_fit(
    layouts: Sequence[Layout], parameters: Mapping[str, Tensor], ties: Mapping[str, str], tensors: Mapping[str, Any]
) -> Fit:
    """The layout with the most parameters in place. `ties` gives the parameter that each tied one is."""
    fits = []
    for layout in layouts:
        fits.append(_fit(layout, parameters, ties, tensors))
        if not (fits[-1].missing or fits[-1].misshapen):
            break
    return max(fits, key=lambda fit: len(fit.readable))


@dataclass
class LazyParameter:
    """Looks to transformers' loader like a safetensors slice. Reading it assembles the parameter on its own device."""

    name: str
    like: Tensor
    device: Any
    layout: Layout
    tensors: Mapping[str, Any]
    packing: Packing | None = None  # to quantise it to

    def get_shape(self) -> list[int]:
        return list(self.like.shape)

    def __getitem__(self, index: Any) -> Tensor:
        if index is not Ellipsis:  # a rank's shard
            parameter = read_shard(self.like, index, self.layout(self.name, self.like), self.tensors, self.device)
        else:
            parameter = torch.empty(self.like.shape, dtype=self.like.dtype, device=self.device)
            for stored in self.layout(self.name, parameter):
                stored.fill(self.tensors[stored.name][...])
        if self.packing is not None:
            parameter = pack(parameter, self.packing)
        return parameter
