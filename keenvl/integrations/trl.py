"""What TRL's trainers do past the Auto classes and the processor, and so past keenvl.

Given a name, they load the class in `transformers` that the config names, which misreads the published ERNIE files.
Their default processor is the one that the files name, which for LightOnOCR is Pixtral's. SFTTrainer refuses
`assistant_only_loss` for a template that it does not know, and makes labels itself. TRL has no hook for these, so they
are wrapped once it is imported. For a checkpoint that is not ours, each does what it did.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from keenvl.configuration.conventions import HUB_OPTIONS
from keenvl.integrations.auto_processor import stand_in_processor
from keenvl.integrations.ours import is_ours
from keenvl.integrations.wrapping import Wrappers
from keenvl.processing.bundled import as_installed
from keenvl.processing.collator import swap_labels
from keenvl.processing.examples import without_null_arguments, without_nulls


def _is_our_checkpoint(name: str, options: dict[str, Any]) -> bool:
    """False too after `keenvl.unregister()`."""
    options = {key: options[key] for key in (*HUB_OPTIONS, "trust_remote_code") if key in options}
    try:
        return is_ours(AutoConfig.from_pretrained(name, **options))
    except (OSError, ValueError):  # A processor's folder has no config. Any other fault, TRL's own call will show.
        return False


def _loading_our_models(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def wrapped(name: str, **options: Any) -> Any:
        if _is_our_checkpoint(name, options):
            options.setdefault("architecture", AutoModelForImageTextToText)
        return load(name, **options)

    return wrapped


def _loading_our_processors(auto: Any) -> type:
    class Processors(auto):
        @classmethod
        def from_pretrained(cls, name: str, **options: Any) -> Any:
            return (stand_in_processor if _is_our_checkpoint(name, options) else auto.from_pretrained)(name, **options)

    return Processors


def _keeping_our_templates(find_template: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(find_template)
    def wrapped(processor: Any, **options: Any) -> Any:
        # Our processors find the answers in any template, and None tells TRL to keep the one in use.
        return None if is_ours(processor) else find_template(processor, **options)

    return wrapped


def _swap_row_labels(row: dict[str, Any], swaps: dict[int, int]) -> dict[str, Any]:
    return {"labels": swap_labels(torch.as_tensor(row["labels"]), swaps).tolist()}


def _preparing_our_labels(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """For rows of text, which are labelled before they reach a collator. Labels that the user made are left alone."""

    @functools.wraps(prepare)
    def wrapped(trainer: Any, dataset: Any, processing_class: Any, *args: Any, **options: Any) -> Any:
        prepared = prepare(trainer, dataset, processing_class, *args, **options)
        processor = as_installed(processing_class)
        if processor is None or not processor._label_swaps or "labels" in next(iter(dataset), {}):
            return prepared
        return prepared.map(_swap_row_labels, fn_kwargs={"swaps": processor._label_swaps})

    return wrapped


def _with_stop_tokens(row: dict[str, Any], swaps: dict[int, int]) -> dict[str, Any]:
    """Preference trainers take their labels from the ids. A completion's last id is a label alone, so it can change."""
    completions = {name: row[name] for name in _COMPLETION_COLUMNS if row.get(name)}
    return {name: [*ids[:-1], swaps.get(ids[-1], ids[-1])] for name, ids in completions.items()}


def _preparing_our_completions(prepare: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prepare)
    def wrapped(trainer: Any, dataset: Any, processing_class: Any, *args: Any, **options: Any) -> Any:
        prepared = prepare(trainer, dataset, processing_class, *args, **options)
        processor = as_installed(processing_class)
        if processor is None or not processor._label_swaps:
            return prepared
        return prepared.map(_with_stop_tokens, fn_kwargs={"swaps": processor._label_swaps})

    return wrapped


def _swap_last_ids(ids: torch.Tensor, in_completion: torch.Tensor, swaps: dict[int, int]) -> torch.Tensor:
    """As `_with_stop_tokens`, for a batch."""
    is_last = in_completion.bool() & (in_completion.cumsum(1) == in_completion.sum(1, keepdim=True))
    return torch.where(is_last, swap_labels(ids, swaps), ids)


def _tokenizing_without_nulls(tokenize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(tokenize)
    def wrapped(processor: Any, text: Any, **options: Any) -> Any:
        if is_ours(processor) and isinstance(text, list):
            text, options = without_null_arguments(text), options | {"tools": without_nulls(options.get("tools"))}
        return tokenize(processor, text, **options)

    return wrapped


def _collating_our_rows(collate: Callable[..., Any]) -> Callable[..., Any]:
    """For the collators of rows with pictures."""

    @functools.wraps(collate)
    def wrapped(collator: Any, examples: list[dict[str, Any]]) -> Any:
        if (processor := as_installed(collator.processor)) is None:
            return collate(collator, examples)
        collator = copy.copy(collator)
        collator.processor = copy.copy(processor)
        collator.processor._caller_truncates = collator.max_length is not None
        batch = collate(collator, [_row_without_nulls(row) for row in examples])
        if "labels" in batch:
            batch["labels"] = swap_labels(batch["labels"], processor._label_swaps)
        for prefix in ("", "KL_"):
            if (in_completion := batch.get(f"{prefix}completion_mask")) is not None:
                ids = batch[f"{prefix}input_ids"]
                batch[f"{prefix}input_ids"] = _swap_last_ids(ids, in_completion, processor._label_swaps)
        return batch

    return wrapped


def _row_without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    columns = [name for name in _CONVERSATION_COLUMNS if isinstance(row.get(name), list)]
    return row | {name: without_null_arguments(row[name]) for name in columns}


_CONVERSATION_COLUMNS = ("messages", "prompt", "completion", "chosen", "rejected")
_COMPLETION_COLUMNS = ("chosen_ids", "rejected_ids", "completion_ids", "KL_completion_ids")
_LOADERS = {"create_model_from_path": _loading_our_models, "AutoProcessor": _loading_our_processors}
_OFFLINE = _LOADERS | {"_tokenize": _tokenizing_without_nulls}
TRL_WRAPPERS: Wrappers = {
    "trl.trainer.sft_trainer": {
        **_OFFLINE,
        "get_training_chat_template": _keeping_our_templates,
        "SFTTrainer._prepare_dataset": _preparing_our_labels,
        "DataCollatorForVisionLanguageModeling.torch_call": _collating_our_rows,
    },
    "trl.trainer.dpo_trainer": {
        **_OFFLINE,
        "DPOTrainer._prepare_dataset": _preparing_our_completions,
        "DataCollatorForVisionPreference.torch_call": _collating_our_rows,
    },
    "trl.trainer.kto_trainer": {
        **_OFFLINE,
        "KTOTrainer._prepare_dataset": _preparing_our_completions,
        "DataCollatorForVisionUnpairedPreference.torch_call": _collating_our_rows,
    },
    "trl.trainer.grpo_trainer": _LOADERS,
    "trl.trainer.rloo_trainer": _LOADERS,
}
