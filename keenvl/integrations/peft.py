"""What PEFT does without asking the model. For a model that is not ours, each wrapper does what it did."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from transformers import AutoModelForImageTextToText

from keenvl.integrations.wrapping import Wrappers
from keenvl.modeling.checkpoint.former_names import current_adapter_settings, with_current_names
from keenvl.modeling.tower_adapters import adapt_towers_for, keep_off_towers


def _is_ours(model: object) -> bool:
    """Also if it is a bundle's copy of our class."""
    return hasattr(type(getattr(model, "model", None)), "former_names")


def _choosing_layers(inject: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inject)
    def wrapped(tuner: Any, model: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
        if _is_ours(model):
            config = tuner.peft_config[adapter_name]
            vars(config).update(current_adapter_settings(model.model, vars(config)))
            if config.peft_type == "LORA" and options.get("state_dict") is None:
                keep_off_towers(model, config)
        return inject(tuner, model, adapter_name, *args, **options)

    return wrapped


def _reading_weights(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def wrapped(
        model: Any, peft_model_state_dict: Mapping[str, Any], adapter_name: str = "default", *args: Any, **options: Any
    ) -> Any:
        weights, base = peft_model_state_dict, model.get_base_model() if hasattr(model, "get_base_model") else model
        if _is_ours(base) and not model.peft_config[adapter_name].is_prompt_learning:
            weights = with_current_names(base.model, weights)
            adapt_towers_for(base, adapter_name, weights)
        return load(model, weights, adapter_name, *args, **options)

    return wrapped


def _naming_the_auto_class(find: Callable[..., Any]) -> Callable[..., Any]:
    """A saved adapter names its model's class. This one gives ours with keenvl, and transformers' without."""

    @functools.wraps(find)
    def wrapped(*args: Any, **options: Any) -> Any:
        found = find(*args, **options)
        return AutoModelForImageTextToText if hasattr(found, "backbone_class") else found

    return wrapped


def _allowing_the_auto_class(check: Callable[..., Any]) -> Callable[..., Any]:
    """For scripts that pass `import_allowlist=["keenvl"]`, as the first release's adapters need."""

    @functools.wraps(check)
    def wrapped(allowlist: list[str], module: str) -> bool:
        return check(allowlist, module) or ("keenvl" in allowlist and module == AutoModelForImageTextToText.__module__)

    return wrapped


PEFT_WRAPPERS: Wrappers = {
    "peft": {"set_peft_model_state_dict": _reading_weights},
    "peft.auto": {"check_import_allowlist": _allowing_the_auto_class},
    "peft.tuners.tuners_utils": {"BaseTuner.inject_adapter": _choosing_layers},
    "peft.peft_model": {
        "set_peft_model_state_dict": _reading_weights,
        "PeftModel._get_base_model_class": _naming_the_auto_class,
    },
}
