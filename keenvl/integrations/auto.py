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

from keenvl.configuration.ernie import Ernie4_5_VLMoeConfig, FlatErnieConfig
from keenvl.configuration.lighton_ocr import LightOnOcrConfig, Mistral3Config
from keenvl.configuration.qwen3_vl import Qwen3VLConfig, Qwen3VLMoeConfig
from keenvl.configuration.smolvlm import Idefics3Config
from keenvl.integrations.json_files import install_readers, remove_readers
from keenvl.integrations.lora import DECODER_LINEARS, default_targets
from keenvl.integrations.pipeline import install_pipeline, remove_pipeline
from keenvl.integrations.trl import adapt_trl
from keenvl.modeling.families.ernie import Ernie4_5_VLMoeForConditionalGeneration
from keenvl.modeling.families.lighton_ocr import LightOnOcrForConditionalGeneration
from keenvl.modeling.families.qwen3_vl import Qwen3VLForConditionalGeneration, Qwen3VLMoeForConditionalGeneration
from keenvl.modeling.families.smolvlm import Idefics3ForConditionalGeneration
from keenvl.processing.ernie import Ernie4_5_VLProcessor
from keenvl.processing.lightonocr import LightOnOCRProcessor
from keenvl.processing.qwen3_vl import Qwen3VLProcessor
from keenvl.processing.smolvlm import Idefics3Processor

# Each config's model and processor.
FAMILIES: dict[Any, tuple[Any, Any]] = {
    FlatErnieConfig: (Ernie4_5_VLMoeForConditionalGeneration, Ernie4_5_VLProcessor),
    Ernie4_5_VLMoeConfig: (Ernie4_5_VLMoeForConditionalGeneration, Ernie4_5_VLProcessor),
    Idefics3Config: (Idefics3ForConditionalGeneration, Idefics3Processor),
    Qwen3VLConfig: (Qwen3VLForConditionalGeneration, Qwen3VLProcessor),
    Qwen3VLMoeConfig: (Qwen3VLMoeForConditionalGeneration, Qwen3VLProcessor),
    LightOnOcrConfig: (LightOnOcrForConditionalGeneration, LightOnOCRProcessor),
}
CONFIGS = {config.model_type: config for config in (*FAMILIES, Mistral3Config)}
_WITHOUT_LORA_DEFAULTS = [config.model_type for config in FAMILIES if config.model_type not in default_targets()]


def _model_entries() -> Iterator[tuple[Any, Any, Any]]:
    for config, (model, _) in FAMILIES.items():
        for auto in (AutoModelForImageTextToText, AutoModelForMultimodalLM):
            yield auto._model_mapping, config, model
    # The published `auto_map` sends these two to Baidu's code, which would run if we left them out.
    for auto in (AutoModel, AutoModelForCausalLM):
        yield auto._model_mapping, FlatErnieConfig, Ernie4_5_VLMoeForConditionalGeneration


def _entries() -> Iterator[tuple[Any, Any, Any]]:
    yield from _model_entries()
    yield from ((CONFIG_MAPPING, model_type, config) for model_type, config in CONFIGS.items())
    yield from ((PROCESSOR_MAPPING, config, processor) for config, (_, processor) in FAMILIES.items())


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
    adapt_trl()


def unregister() -> None:
    """Go back to transformers' own classes for whatever is loaded next."""
    for mapping, key, value in _entries():
        if mapping._extra_content.get(key) is value:  # transformers has no public way to undo a registration
            del mapping._extra_content[key]
    for model_type in _WITHOUT_LORA_DEFAULTS:
        default_targets().pop(model_type, None)
    remove_readers()
    remove_pipeline()
