"""The families that keenvl has. The Auto classes, bundles, PEFT's defaults and the commands all read this one table."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from keenvl.configuration.ernie import Ernie4_5_VLMoeConfig, FlatErnieConfig
from keenvl.configuration.gemma import Gemma3Config, Gemma4Config
from keenvl.configuration.lighton_ocr import LightOnOcrConfig, Mistral3Config
from keenvl.configuration.qwen3_5 import Qwen3_5Config, Qwen3_5MoeConfig
from keenvl.configuration.qwen3_vl import Qwen3VLConfig, Qwen3VLMoeConfig
from keenvl.configuration.smolvlm import Idefics3Config, SmolVLMConfig
from keenvl.modeling.families.ernie import Ernie4_5_VLMoeForConditionalGeneration, Ernie4_5_VLMoeModel
from keenvl.modeling.families.gemma3 import Gemma3ForConditionalGeneration, Gemma3Model
from keenvl.modeling.families.gemma4 import Gemma4ForConditionalGeneration, Gemma4Model
from keenvl.modeling.families.lighton_ocr import LightOnOcrForConditionalGeneration, LightOnOcrModel
from keenvl.modeling.families.qwen3_5 import (
    Qwen3_5ForConditionalGeneration,
    Qwen3_5Model,
    Qwen3_5MoeForConditionalGeneration,
    Qwen3_5MoeModel,
)
from keenvl.modeling.families.qwen3_vl import (
    Qwen3VLForConditionalGeneration,
    Qwen3VLModel,
    Qwen3VLMoeForConditionalGeneration,
    Qwen3VLMoeModel,
)
from keenvl.modeling.families.smolvlm import (
    Idefics3ForConditionalGeneration,
    Idefics3Model,
    SmolVLMForConditionalGeneration,
    SmolVLMModel,
)
from keenvl.processing.base import Processor
from keenvl.processing.ernie import Ernie4_5_VLProcessor
from keenvl.processing.gemma3 import Gemma3Processor
from keenvl.processing.gemma4 import Gemma4Processor
from keenvl.processing.lightonocr import LightOnOCRProcessor
from keenvl.processing.qwen3_vl import Qwen3VLProcessor
from keenvl.processing.smolvlm import Idefics3Processor
from keenvl.processing.smolvlm2 import SmolVLMProcessor


@dataclass(frozen=True)
class Borrowed:
    """The names of another model, under which a family's checkpoints are published.

    Attributes:
        config: Registered for the other model's type. It gives each of the two its own config.
        architecture: How the family's entry in `architectures` begins, in lower case.
        processor: The other model's processor class. The image token tells whose files they are.
    """

    config: Any
    architecture: str
    processor: str


@dataclass(frozen=True)
class Family:
    """Models that share a processor.

    Attributes:
        name: What messages call it.
        models: The model class for each config class.
        base_models: The classes that `AutoModel` gives. Each names its config class.
        stock_processor: The name of transformers' processor, where it is not that of ours.
        remote_code_configs: Those whose published `auto_map` sends `AutoModel` and `AutoModelForCausalLM` to the
            publisher's code, which would run if these two were not registered as well.
    """

    name: str
    models: Mapping[Any, Any]
    processor: type[Processor]
    base_models: tuple[Any, ...]
    stock_processor: str | None = None
    remote_code_configs: tuple[Any, ...] = ()
    borrowed: Borrowed | None = None


FAMILIES = (
    Family(
        "ERNIE-4.5-VL",
        dict.fromkeys((FlatErnieConfig, Ernie4_5_VLMoeConfig), Ernie4_5_VLMoeForConditionalGeneration),
        Ernie4_5_VLProcessor,
        (Ernie4_5_VLMoeModel,),
        stock_processor="Ernie4_5_VLMoeProcessor",
        remote_code_configs=(FlatErnieConfig,),
    ),
    Family(
        "Qwen3-VL",
        {Qwen3VLConfig: Qwen3VLForConditionalGeneration, Qwen3VLMoeConfig: Qwen3VLMoeForConditionalGeneration},
        Qwen3VLProcessor,
        (Qwen3VLModel, Qwen3VLMoeModel),
    ),
    Family(
        "Qwen3.5",
        {Qwen3_5Config: Qwen3_5ForConditionalGeneration, Qwen3_5MoeConfig: Qwen3_5MoeForConditionalGeneration},
        Qwen3VLProcessor,
        (Qwen3_5Model, Qwen3_5MoeModel),
    ),
    Family(
        "LightOnOCR",
        {LightOnOcrConfig: LightOnOcrForConditionalGeneration},
        LightOnOCRProcessor,
        (LightOnOcrModel,),
        stock_processor="LightOnOcrProcessor",
        borrowed=Borrowed(Mistral3Config, architecture="lightonocr", processor="PixtralProcessor"),
    ),
    Family("SmolVLM", {Idefics3Config: Idefics3ForConditionalGeneration}, Idefics3Processor, (Idefics3Model,)),
    Family("SmolVLM2", {SmolVLMConfig: SmolVLMForConditionalGeneration}, SmolVLMProcessor, (SmolVLMModel,)),
    Family("Gemma 3", {Gemma3Config: Gemma3ForConditionalGeneration}, Gemma3Processor, (Gemma3Model,)),
    Family("Gemma 4", {Gemma4Config: Gemma4ForConditionalGeneration}, Gemma4Processor, (Gemma4Model,)),
)


def family_names() -> str:
    *others, last = (family.name for family in FAMILIES)
    return f"{', '.join(others)} and {last}"


def model_classes() -> dict[Any, Any]:
    """By config class."""
    return {config: model for family in FAMILIES for config, model in family.models.items()}


def config_classes() -> dict[str, Any]:
    """By model type."""
    borrowed = [family.borrowed.config for family in FAMILIES if family.borrowed]
    return {config.model_type: config for config in (*model_classes(), *borrowed)}
