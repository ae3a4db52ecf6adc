"""What PEFT does without asking the model. For a model that is not ours, each wrapper does what it did."""

import functools
import inspect
import shutil
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from transformers import AutoModelForImageTextToText

from keenvl.integrations.ours import is_our_model
from keenvl.integrations.quantised_adapters import check_packed_targets
from keenvl.integrations.wrapping import Wrappers
from keenvl.modeling.checkpoint.former_names import current_adapter_settings, with_current_names
from keenvl.modeling.ranks import is_sharded
from keenvl.modeling.tower_adapters import adapt_towers_for, keep_off_towers
from keenvl.modeling.watch import note_hidden_write
from keenvl.saving import replacing

_MODEL_CARD = "README.md"
_combined: ContextVar[tuple[str, ...]] = ContextVar("combined", default=())
_unchecked: ContextVar[Callable[[Any], None] | None] = ContextVar("unchecked", default=None)


def _choosing_layers(inject: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inject)
    def wrapped(tuner: Any, model: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
        if not is_our_model(model):
            return inject(tuner, model, adapter_name, *args, **options)
        config = tuner.peft_config[adapter_name]
        vars(config).update(current_adapter_settings(model.model, vars(config)))
        if config.peft_type == "LORA" and options.get("state_dict") is None:
            keep_off_towers(model, config)
        # An adapter made from others reaches what they reach. TRL makes its reference from the policy's own config.
        sources = [*_combined.get(), *(name for name, other in tuner.peft_config.items() if other is config)]
        weights = [name for name, _ in model.named_parameters() if any(f".{it}." in name for it in sources)]
        result = inject(tuner, model, adapter_name, *args, **options)
        adapt_towers_for(model, adapter_name, weights, config)
        return result

    return wrapped


def _combining_whole_adapters(combine: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(combine)
    def wrapped(tuner: Any, adapters: list[str], *args: Any, **options: Any) -> Any:
        token = _combined.set(tuple(adapters))
        try:
            return combine(tuner, adapters, *args, **options)
        finally:
            _combined.reset(token)

    return wrapped


def _refuse_batch(*unused: object, **also_unused: object) -> None:
    raise ValueError("Continuous batching does not run prompt or prefix tuning. Use generate for that.")


def _refusing_batches(add: Callable[..., Any]) -> Callable[..., Any]:
    """A tuned prompt lives in the wrapper, which would hand these calls to a model that knows nothing of it."""

    @functools.wraps(add)
    def wrapped(model: Any, adapter_name: str, peft_config: Any, *args: Any, **options: Any) -> Any:
        if peft_config.is_prompt_learning and is_our_model(model.base_model):
            model.generate_batch = model.stream_batch = _refuse_batch
        return add(model, adapter_name, peft_config, *args, **options)

    return wrapped


def _reading_weights(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def wrapped(
        model: Any, peft_model_state_dict: Mapping[str, Any], adapter_name: str = "default", *args: Any, **options: Any
    ) -> Any:
        weights, base = peft_model_state_dict, model.get_base_model() if hasattr(model, "get_base_model") else model
        if is_our_model(base) and not model.peft_config[adapter_name].is_prompt_learning:
            weights = with_current_names(base.model, weights)
            adapt_towers_for(base, adapter_name, weights)
        return load(model, weights, adapter_name, *args, **options)

    return wrapped


def _saving_in_one_step(save: Callable[..., Any]) -> Callable[..., Any]:
    """After a failure, the folder holds the adapter that it held before, or this one."""

    @functools.wraps(save)
    def wrapped(model: Any, save_directory: Any, *args: Any, **options: Any) -> None:
        given = inspect.signature(save).bind(model, save_directory, *args, **options).arguments
        # Ranks that gather shards as they save must not wait for each other's turn at the folder.
        gathers = options.get("state_dict") is None and is_sharded([model])
        if not is_our_model(model.get_base_model()) or not given.get("is_main_process", True) or gathers:
            save(model, save_directory, *args, **options)
            return
        with replacing(save_directory) as change:
            if (card := change.latest(_MODEL_CARD)).is_file() and card.parent != change.staging:
                shutil.copyfile(card, change.staging / _MODEL_CARD)  # PEFT adds to it
            save(model, str(change.staging), *args, **options)
            if (change.staging / "adapter_config.json").exists():  # older weights in the other format could be read
                change.supersede(lambda name: name in ("adapter_model.safetensors", "adapter_model.bin"))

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


def _owing_a_check(inject: Callable[..., Any]) -> Callable[..., Any]:
    """Packed layers cannot be checked until PEFT has filled in its default targets."""

    @functools.wraps(inject)
    def wrapped(tuner: Any, model: Any, *args: Any, **options: Any) -> Any:
        # `model` may be a part of ours, or hold it.
        token = _unchecked.set(lambda config: check_packed_targets(tuner, model, config, options.get("state_dict")))
        try:
            return inject(tuner, model, *args, **options)
        finally:
            _unchecked.reset(token)

    return wrapped


def _checking_packed_layers(check: Callable[..., Any]) -> Callable[..., Any]:
    """PEFT calls this for each target, the first time before it changes any. One check covers them all."""

    @functools.wraps(check)
    def wrapped(tuner: Any, peft_config: Any, model: Any, target_name: str) -> None:
        if (check_all := _unchecked.get()) is not None:
            _unchecked.set(None)
            check_all(peft_config)
        check(tuner, peft_config, model, target_name)

    return wrapped


def _outdating_caches(change: Callable[..., Any]) -> Callable[..., Any]:
    """An adapter can be swapped, or added and merged away, and leave every module and address as it was."""

    @functools.wraps(change)
    def wrapped(*args: Any, **options: Any) -> Any:
        try:
            return change(*args, **options)
        finally:
            note_hidden_write()

    return wrapped


PEFT_WRAPPERS: Wrappers = {
    "peft": {"set_peft_model_state_dict": _reading_weights},
    "peft.auto": {"check_import_allowlist": _allowing_the_auto_class},
    "peft.tuners.lora.model": {"LoraModel.add_weighted_adapter": _combining_whole_adapters},
    "peft.tuners.tuners_utils": {
        "BaseTuner.inject_adapter": lambda inject: _outdating_caches(_choosing_layers(_owing_a_check(inject))),
        "BaseTuner._check_target_module_compatiblity": _checking_packed_layers,
    },
    "peft.utils.hotswap": {"hotswap_adapter_from_state_dict": _outdating_caches},
    "peft.peft_model": {
        "set_peft_model_state_dict": _reading_weights,
        "PeftModel.add_adapter": _refusing_batches,
        "PeftModel.save_pretrained": _saving_in_one_step,
        "PeftModel._get_base_model_class": _naming_the_auto_class,
    },
}
