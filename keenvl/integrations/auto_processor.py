"""Chooses the processor for a checkpoint."""

import os
from typing import Any

from keenvl.integrations.families import FAMILIES, Family, family_names
from keenvl.processing.base import Processor
from keenvl.processing.checkpoint import Checkpoint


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
        # A saved processor or an adapter has no config.json.
        family = _family_of_model(checkpoint) if checkpoint.model_config else _family_of_processor(checkpoint)
        return family.processor.from_pretrained(pretrained_model_name_or_path, **kwargs)


def stand_in_processor(name_or_path: str | os.PathLike, **kwargs: Any) -> Processor:
    """For a caller who would get transformers' processor without keenvl, and may pass options that nothing reads."""
    processor = AutoProcessor.from_pretrained(name_or_path, **kwargs)
    processor._is_strict = False
    return processor


def _family_of_model(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.model_config.get("model_type")
    architectures = [name.lower() for name in checkpoint.model_config.get("architectures") or ()]
    for family in FAMILIES:
        if any(config.model_type == model_type for config in family.models):
            return family
        if family.borrowed and any(name.startswith(family.borrowed.architecture) for name in architectures):
            return family
    raise ValueError(
        f"keenvl has no processor for {checkpoint.name}, whose model type is {model_type!r}. It has "
        f"{family_names()}; for other models, use transformers.AutoProcessor."
    )


def _family_of_processor(checkpoint: Checkpoint) -> Family:
    named, image_token = checkpoint.processor_class, checkpoint.processor_config.get("image_token")
    for family in FAMILIES:
        if named and named in (family.processor.__name__, family.stock_processor):
            return family
        if family.borrowed and (named, image_token) == (family.borrowed.processor, family.processor.image_token):
            return family
    raise OSError(f"{checkpoint.name} has no config.json, and names no processor that keenvl has.")
