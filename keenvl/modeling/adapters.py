"""Making sure that an adapter is applied whole."""

import warnings
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import nn

from keenvl.modeling.layers.experts import Experts


def refuse_unplaced(names: Iterable[str]) -> None:
    """PEFT only warns about adapter weights that fit nowhere, and the model would then run with part of an adapter."""
    layers = sorted({name.partition(".lora_")[0] for name in names})
    if layers:
        raise ValueError(
            f"The adapter has weights for {len(layers)} layers that it is not set up for in this model, such as "
            f"{', '.join(layers[:3])}. If it adapts the tower of transformers' class, merge it there, after "
            "keenvl.unregister(), and load the merged checkpoint."
        )


def check_adapter_fits(model: nn.Module, state_dict: dict[str, Any], prefix: str, *unused: object) -> None:
    """A `load_state_dict` pre-hook."""
    names = {name.removeprefix(prefix) for name in state_dict}
    if hasattr(model, "peft_config") or any(".lora_" in name for name in names):
        places = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
        refuse_unplaced(names - {name for name, _ in places})


def warn_if_experts_left_out(decoder: nn.Module) -> None:
    modules = list(decoder.modules())
    has_lora = any(hasattr(module, "lora_A") for module in modules)
    wraps_experts = any(hasattr(module, "parameter_name") for module in modules)
    if has_lora and not wraps_experts and any(isinstance(module, Experts) for module in modules):
        warnings.warn(
            "This LoRA config leaves out the routed experts, which hold most of the model's weights. "
            "keenvl.lora_config(model) includes them.",
            stacklevel=2,
        )
