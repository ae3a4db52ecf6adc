"""Registration with transformers' Auto classes."""

from collections.abc import Iterator
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    PROCESSOR_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
)

from keenvl.integrations.families import FAMILIES, config_classes, model_classes
from keenvl.integrations.json_files import install_readers, remove_readers
from keenvl.integrations.lora import DECODER_LINEARS, default_targets
from keenvl.integrations.peft import PEFT_WRAPPERS
from keenvl.integrations.pipeline import install_pipeline, remove_pipeline
from keenvl.integrations.seq2seq import SEQ2SEQ_WRAPPERS
from keenvl.integrations.trl import TRL_WRAPPERS
from keenvl.integrations.wrapping import wrap_on_import

_WITHOUT_LORA_DEFAULTS = {config.model_type for config in model_classes()} - default_targets().keys()


def _model_entries() -> Iterator[tuple[Any, Any, Any]]:
    for family in FAMILIES:
        for config, model in family.models.items():
            autos = [AutoModelForImageTextToText, AutoModelForMultimodalLM]
            if config in family.remote_code_configs:
                autos += [AutoModel, AutoModelForCausalLM]
            yield from ((auto._model_mapping, config, model) for auto in autos)
        yield from ((AutoModel._model_mapping, base.config_class, base) for base in family.base_models)


def _entries() -> Iterator[tuple[Any, Any, Any]]:
    yield from _model_entries()
    yield from ((CONFIG_MAPPING, model_type, config) for model_type, config in config_classes().items())
    yield from ((PROCESSOR_MAPPING, config, family.processor) for family in FAMILIES for config in family.models)


def register_models() -> None:
    """Map our config classes to our models. No other config is affected, so a bundle may do this unasked."""
    for mapping, config, model in _model_entries():
        mapping.register(config, model, exist_ok=True)


def register() -> None:
    """Make transformers' Auto classes and pipeline give keenvl's classes. `import keenvl` does this."""
    for mapping, key, value in _entries():
        mapping.register(key, value, exist_ok=True)
    for model_type in _WITHOUT_LORA_DEFAULTS:
        default_targets()[model_type] = DECODER_LINEARS
    install_readers()
    install_pipeline()
    wrap_on_import({**PEFT_WRAPPERS, **TRL_WRAPPERS, **SEQ2SEQ_WRAPPERS})


def unregister() -> None:
    """Go back to transformers' own classes for whatever is loaded next."""
    for mapping, key, value in _entries():
        if mapping._extra_content.get(key) is value:  # transformers has no public way to undo a registration
            del mapping._extra_content[key]
    for model_type in _WITHOUT_LORA_DEFAULTS:
        default_targets().pop(model_type, None)
    remove_readers()
    remove_pipeline()
