"""Making sure that an adapter is applied whole, and choosing one without changing the model."""

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, TypeVar

from torch import nn

from keenvl.modeling.checkpoint.former_names import with_current_names
from keenvl.modeling.layers.experts import Experts
from keenvl.modeling.tower_adapters import adapt_towers_for
from keenvl.modeling.watch import adapter_layers, is_adapter_layer

NO_ADAPTER = "__base__"  # as PEFT names it
Module = TypeVar("Module", bound=nn.Module)


def _adapters_in(model: nn.Module) -> set[str]:
    return {name for layer in adapter_layers(model) for name in layer._get_available_adapters()}


@contextlib.contextmanager
def forgetting_a_refused_adapter(model: Any) -> Iterator[None]:
    """transformers would leave it listed, or active with only a part of its layers or weights."""
    had_any, known = model._hf_peft_config_loaded, _adapters_in(model) | set(getattr(model, "peft_config", ()))
    children = [(module._modules, dict(module._modules)) for module in model.modules()]
    active = [(layer, layer._active_adapter) for layer in adapter_layers(model)]
    trained = [(weight, weight.requires_grad) for weight in model.parameters()]
    try:
        yield
    except Exception:
        from peft.functional import delete_adapter

        for layer, names in active:
            layer._active_adapter = names
        for name in (_adapters_in(model) | set(configs := getattr(model, "peft_config", {}))) - known:
            delete_adapter(model, name, prefix="lora_")
            configs.pop(name, None)
        for held, before in children:  # which takes new wrappers off
            held.update(before)
        for weight, flag in trained:
            weight.requires_grad = flag
        model._hf_peft_config_loaded = had_any
        raise


def refuse_unplaced(names: Iterable[str]) -> None:
    """PEFT only warns about adapter weights that fit nowhere, and the model would then run with part of an adapter."""
    layers = sorted({name.partition(".lora_")[0] for name in names})
    if layers:
        raise ValueError(
            f"The adapter has weights for {len(layers)} layers that it is not set up for in this model, such as "
            f"{', '.join(layers[:3])}. Was it trained on another model, or with another config?"
        )


def check_adapter_fits(model: Any, state_dict: dict[str, Any], prefix: str, *unused: object) -> None:
    """A `load_state_dict` pre-hook, so it also serves a model inside another, such as PEFT's."""
    current = with_current_names(model.model, state_dict)
    state_dict.clear()
    state_dict.update(current)
    names = {name.removeprefix(prefix) for name in state_dict}
    for adapter in getattr(model, "peft_config", ()):
        adapt_towers_for(model, adapter, [name for name in names if f".{adapter}." in name])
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


def check_adapter_name(model: nn.Module, name: object) -> None:
    names = list(getattr(model, "peft_config", ()))
    if name != NO_ADAPTER and name not in names:
        raise ValueError(f"The model has no adapter {name!r}. It has {names}, and {NO_ADAPTER!r} means none.")


def refuse_activated_lora(model: nn.Module, view: nn.Module) -> None:
    """PEFT's wrapper tells the layers where an aLoRA begins, and without that they run as the base model."""
    configs = getattr(model, "peft_config", {})
    if names := {name for name, config in configs.items() if getattr(config, "alora_invocation_tokens", None)}:
        for layer in map(vars, filter(is_adapter_layer, view.modules())):
            active = layer["_active_adapter"]
            if not layer.get("_disable_adapters") and names & {*([active] if isinstance(active, str) else active)}:
                raise ValueError("Continuous batching does not run activated LoRA (aLoRA). Use generate for that.")


def under_adapter(module: Module, name: str | None) -> Module:
    """A view of `module` in which adapter `name` alone is active, or with None, whatever is active now.

    It shares every weight. PEFT keeps the choice in its layers, where one thread's would reach another's request.
    """
    children = {key: child if child is None else under_adapter(child, name) for key, child in module._modules.items()}
    if not is_adapter_layer(module) and children == module._modules:
        return module
    view = object.__new__(type(module))
    state = vars(view)
    state |= vars(module) | {"_modules": children}
    if is_adapter_layer(module) and "scaling" in state:
        state["scaling"] = dict(state["scaling"])
    if is_adapter_layer(module) and name is not None:
        if state.get("merged_adapters"):
            raise ValueError("A request cannot choose its adapter while one is merged into the weights. Unmerge it.")
        has_it = name != NO_ADAPTER and name in state.get("_adapters", (name,))  # as for `modules_to_save`
        state |= {"_active_adapter": [name] if has_it else [], "_disable_adapters": False}
    if "_hf_hook" in state:  # accelerate's `forward` is bound to the original
        state["_old_forward"] = type(module).forward.__get__(view)
        state["forward"] = functools.partial(state["forward"].func, view)
    elif "forward" in state and name is not None:
        raise ValueError(f"A request cannot choose its adapter while {type(module).__name__}.forward is replaced.")
    return view
