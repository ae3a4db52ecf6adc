"""Handing what our classes cannot load to transformers' own."""

import copy
import warnings
from typing import Any

import transformers
from transformers import PreTrainedConfig

from keenvl.configuration.as_read import as_stock_config
from keenvl.configuration.description import Unsupported
from keenvl.modeling.checkpoint.quantizer import METHOD


def quantisation_of(config: PreTrainedConfig) -> str | None:
    stored = getattr(config, "quantization_config", None)
    method = stored.get("quant_method") if isinstance(stored, dict) else getattr(stored, "quant_method", None)
    return getattr(method, "value", method) or ("bitsandbytes" if stored else None)


def require_own_quantisation(config: PreTrainedConfig) -> None:
    if (method := quantisation_of(config)) not in (None, METHOD):
        raise Unsupported(f"keenvl builds a model that is quantised with {method} only from its checkpoint.")


def stock_class_for(own_class: Any, config: PreTrainedConfig, reason: Unsupported) -> tuple[Any, PreTrainedConfig]:
    """transformers' class and config for the same model, with a notice. Raises where that class would be wrong."""
    method = quantisation_of(config)
    if method == METHOD:
        raise ValueError(f"{reason} transformers' class cannot take over, as keenvl quantised this checkpoint.")
    if method == "fp8" and getattr(own_class.config_class, "stacks_experts", False):
        raise ValueError(f"{reason} transformers' class can drop the experts' scales. Load the 16-bit checkpoint.")
    if method == "modelopt":
        raise ValueError(f"{reason} transformers' class does not read ModelOpt's checkpoints at all.")
    if (stock := getattr(transformers, name := own_class.__name__, None)) is None:
        raise reason  # a user's subclass, whose own code transformers' class would not run
    warnings.warn(f"{reason} Using transformers' {name}, without keenvl's speed and methods.", stacklevel=4)
    return stock, as_stock_config(copy.deepcopy(config))
