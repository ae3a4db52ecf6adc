"""Chooses the processor for a checkpoint."""

import os
from typing import Any

from keenvl.processing.base import Processor
from keenvl.processing.checkpoint import Checkpoint
from keenvl.processing.ernie import Ernie4_5_VLProcessor
from keenvl.processing.lightonocr import LightOnOCRProcessor
from keenvl.processing.qwen3_vl import Qwen3VLProcessor
from keenvl.processing.smolvlm import Idefics3Processor

BY_MODEL_TYPE: dict[str, type[Processor]] = {
    "ernie4_5_moe_vl": Ernie4_5_VLProcessor,
    "ernie4_5_vl_moe": Ernie4_5_VLProcessor,
    "idefics3": Idefics3Processor,
    "lighton_ocr": LightOnOCRProcessor,
    "qwen3_vl": Qwen3VLProcessor,
    "qwen3_vl_moe": Qwen3VLProcessor,
}
# For a folder with no config.json, such as a saved processor or an adapter.
BY_PROCESSOR_CLASS: dict[str | None, type[Processor]] = {
    **{processor.__name__: processor for processor in BY_MODEL_TYPE.values()},
    "Ernie4_5_VLMoeProcessor": Ernie4_5_VLProcessor,
    "LightOnOcrProcessor": LightOnOCRProcessor,
}


class AutoProcessor:
    """Like transformers' class, but goes by the model, and so gives our processor whichever one the files name."""

    def __init__(self) -> None:
        raise TypeError("Use AutoProcessor.from_pretrained(name_or_path).")

    @staticmethod
    def from_pretrained(pretrained_model_name_or_path: str | os.PathLike, **kwargs: Any) -> Processor:
        """Load the processor of a checkpoint in a folder or on the Hub. `kwargs` go to its `from_pretrained`.

        Raises:
            ValueError: The checkpoint is of no family that keenvl has.
        """
        checkpoint = Checkpoint(pretrained_model_name_or_path, kwargs)
        return _processor_type(checkpoint).from_pretrained(pretrained_model_name_or_path, **kwargs)


def _processor_type(checkpoint: Checkpoint) -> type[Processor]:
    # LightOnOCR is published under Mistral 3's model type and Pixtral's processor.
    if config := checkpoint.model_config:
        if any(name.lower().startswith("lightonocr") for name in config.get("architectures") or ()):
            return LightOnOCRProcessor
        if (model_type := config.get("model_type")) not in BY_MODEL_TYPE:
            raise ValueError(
                f"keenvl has no processor for {checkpoint.name}, whose model type is {model_type!r}. It has "
                "ERNIE-4.5-VL, Qwen3-VL, LightOnOCR and SmolVLM; for other models, use transformers.AutoProcessor."
            )
        return BY_MODEL_TYPE[model_type]
    named = checkpoint.processor_class
    if (
        named == "PixtralProcessor"
        and checkpoint.processor_config.get("image_token") == LightOnOCRProcessor.image_token
    ):
        return LightOnOCRProcessor
    if named not in BY_PROCESSOR_CLASS:
        raise OSError(f"{checkpoint.name} has no config.json, and names no processor that keenvl has.")
    return BY_PROCESSOR_CLASS[named]
