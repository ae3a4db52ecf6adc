"""`pipeline("image-text-to-text")` for our models. Every other model still gets transformers' own class."""

import copy
import dataclasses
import itertools
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AddedToken, AutoModelForImageTextToText, BatchFeature, ImageTextToTextPipeline
from transformers.pipelines import PIPELINE_REGISTRY
from transformers.pipelines.pt_utils import PipelineIterator

from keenvl.integrations.auto_processor import stand_in_processor
from keenvl.integrations.batching import merge_inputs
from keenvl.integrations.ours import is_our_module, is_ours
from keenvl.saving import replacing

TASK = "image-text-to-text"


class LoadError(Exception):
    """Not a ValueError or an OSError: after one of those, `pipeline` quietly tries transformers' own class."""


class _Loader(AutoModelForImageTextToText):
    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        try:
            return AutoModelForImageTextToText.from_pretrained(*args, **kwargs)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            _, *frames = traceback.walk_tb(error.__traceback__)
            if any(is_our_module(frame.f_globals.get("__name__", "")) for frame, _ in frames):
                raise LoadError(str(error)) from error
            raise


def _is_savable(value: object) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(_is_savable, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (str, int, float, AddedToken))


def _is_users_own(processor: object) -> bool:
    """A subclass of transformers' processor, whose code ours would not run."""
    is_stock = type(processor).__module__.startswith(("transformers.", "transformers_modules."))
    return processor is not None and not is_stock and not is_ours(processor)


def _our_processor(processor: Any, config: Any) -> Any:
    """The same settings and tokenizer, in our class. Checkpoints often name one of transformers' processors."""
    if is_ours(processor):
        return processor
    # `pipeline` hands its `model_kwargs` to the tokenizer too, which keeps them, and cannot save them all.
    settings = processor.tokenizer.init_kwargs
    processor.tokenizer.init_kwargs = {name: value for name, value in settings.items() if _is_savable(value)}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        processor.save_pretrained(folder)
        return stand_in_processor(folder)


class KeenvlPipeline(ImageTextToTextPipeline):
    _load_video_processor = False  # the processor has its own, and looking for another runs ERNIE's published code

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("model")
        if model is not None and (not is_ours(model.config) or _is_users_own(kwargs.get("processor"))):
            return ImageTextToTextPipeline(*args, **kwargs)
        return super().__new__(cls)

    def __init__(self, model: Any, *args: Any, processor: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, processor=_our_processor(processor, model.config), **kwargs)

    def save_pretrained(self, save_directory: Any, push_to_hub: bool = False, **kwargs: Any) -> None:
        """After a failure, the folder holds the model and processor that it held before, or these two."""
        with replacing(save_directory) as change:
            super().save_pretrained(change.staging, **kwargs)
            self.processor.save_pretrained(change.staging)  # the base class saves only its parts
        if push_to_hub:
            change.push_to_hub(kwargs)

    def preprocess(self, inputs: Any = None, timeout: float | None = None, **kwargs: Any) -> Any:
        if timeout is not None:  # on copies, since other threads may be using this pipeline
            own = copy.copy(self)
            own.processor = copy.copy(self.processor)
            own.processor.limits = dataclasses.replace(self.processor.limits, download_timeout=timeout)
            return own.preprocess(inputs, **kwargs)
        if not isinstance(inputs, dict):
            return super().preprocess(inputs, **kwargs)
        kwargs.pop("continue_final_message", None)
        options = kwargs.pop("processor_kwargs", None) or kwargs
        # The base class would read the pictures itself, and lose their transparency and rotation.
        processed = self.processor(**inputs, return_tensors="pt", **options).to(dtype=self.dtype)
        processed["text"] = inputs["text"]
        return processed

    def get_iterator(
        self,
        inputs: Iterable[Any],
        num_workers: int,
        batch_size: int,
        preprocess_params: dict[str, Any],
        forward_params: dict[str, Any],
        postprocess_params: dict[str, Any],
    ) -> Any:
        """The base class's batching needs every row to have the same keys and picture size."""
        singles = super().get_iterator(inputs, num_workers, 1, preprocess_params, forward_params, postprocess_params)
        if batch_size == 1:
            return singles
        preprocessed = singles.loader.loader
        batches = _Batched(preprocessed, batch_size, lambda batch: self._forward_batch(batch, forward_params))
        return PipelineIterator(batches, self.postprocess, postprocess_params)

    def _forward_batch(self, items: list[BatchFeature], forward_params: dict[str, Any]) -> Iterator[dict[str, Any]]:
        texts = [item.pop("text") for item in items]
        merged = merge_inputs(items, self.tokenizer.pad_token_id)
        width = merged["input_ids"].shape[1]
        sequences = self.forward(merged | {"text": texts}, **forward_params)["generated_sequence"]

        given = self._prepare_generate_kwargs(forward_params.get("generate_kwargs", {}))
        settings = self._get_set_generation_params(given)
        ends = torch.as_tensor(settings.get("eos_token_id") or [], dtype=torch.int64).flatten()
        rows = sequences.split([len(item["input_ids"]) for item in items])
        for item, text, own in zip(items, texts, rows, strict=True):
            stop = width + _answer_length(own[..., width:].flatten(0, -2), settings.get("pad_token_id"), ends)
            sequence = own[..., width - item["input_ids"].shape[1] : stop]
            yield {"generated_sequence": sequence, "prompt_text": text, "input_ids": item["input_ids"]}


def _answer_length(answers: Tensor, padding: int | None, ends: Tensor) -> int:
    """The longest of `answers`, without the padding that waiting for the batch's other rows added."""
    longest = 0
    for tokens in answers:
        if len(ended := torch.isin(tokens, ends).nonzero()):
            length = int(ended[0]) + 1
        else:
            length = len(list(itertools.dropwhile(lambda token: token == padding, reversed(tokens.tolist()))))
        longest = max(longest, length)
    return longest


@dataclasses.dataclass
class _Batched:
    items: Any
    size: int
    run: Any

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        items = iter(self.items)
        while batch := list(itertools.islice(items, self.size)):
            yield from self.run(batch)


_replaced: dict[str, Any] = {}


def install_pipeline() -> None:
    # Not `register_pipeline`, which warns, and makes every saved pipeline ask for remote code.
    task = PIPELINE_REGISTRY.supported_tasks[TASK]
    if not is_ours(task["impl"]):
        _replaced.update(impl=task["impl"], pt=task["pt"])
        task.update(impl=KeenvlPipeline, pt=(_Loader,))


def remove_pipeline() -> None:
    PIPELINE_REGISTRY.supported_tasks[TASK].update(_replaced)
    _replaced.clear()
