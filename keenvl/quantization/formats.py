"""Seeing a checkpoint that another library quantised as the 16-bit one that it stands for."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from keenvl.quantization.awq import Awq
from keenvl.quantization.bnb import BitsAndBytes
from keenvl.quantization.compressed import CompressedTensors
from keenvl.quantization.format import UnreadFormat, WeightFormat
from keenvl.quantization.fp8 import BlockFp8
from keenvl.quantization.gptq import Gptq
from keenvl.quantization.modelopt import ModelOpt

_FORMATS = {it.method: it for it in (BlockFp8, CompressedTensors, Awq, Gptq, ModelOpt, BitsAndBytes)}
# For rounding activations and the KV cache, which we leave as they are.
_UNUSED = re.compile(r"[._]((input|output|activation)(_global)?|[qkv]|kv|prob)_(scale|zero_point)$")
_USUAL_NAMES = {
    r"(\.experts\.(gate_up|down)_proj)\.weight$": r"\1",
    r"(\.layers\.\d+)\.moe\.experts\.": r"\1.experts.",  # Gemma 4's, in some uploads
    r"\.experts\.((?:gate|up|down)_proj)\.(\d+)\.": r".experts.\2.\1.",
}


def _method_of(settings: Mapping[str, Any]) -> str:
    if method := settings.get("quant_method"):
        return getattr(method, "value", method)
    # Older releases of these two do not name themselves.
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return BitsAndBytes.method
    if "quant_algo" in settings or "quantization" in settings:
        return ModelOpt.method
    raise UnreadFormat("keenvl does not read a quantization_config without a quant_method, such as MLX's.")


def format_for(settings: Mapping[str, Any]) -> WeightFormat:
    """From config.json's `quantization_config`."""
    if (kind := _FORMATS.get(method := _method_of(settings))) is None:
        raise UnreadFormat(f"keenvl does not read weights that were quantised with {method}.")
    try:
        return kind(settings)
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise ValueError(f"This quantization_config for {method} has a wrong or missing value: {error!r}.") from None


def open_weights(format: WeightFormat, tensors: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """`tensors`, with a `QuantisedWeight` in place of each weight's codes and scales. They are checked, not read."""
    weights, taken = {}, set()
    for stored in tensors:
        if (opened := format.open(stored, tensors)) is not None:
            name, fields, weights[name] = opened
            weights[name].dtype = dtype
            taken |= fields.taken
    weights = {name: it for name, it in tensors.items() if name not in taken and not _UNUSED.search(name)} | weights
    for pattern, usual in _USUAL_NAMES.items():
        weights = {re.sub(pattern, usual, name): weight for name, weight in weights.items()}
    return weights
