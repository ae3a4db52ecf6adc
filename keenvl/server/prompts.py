"""From a request's prompt to the model's inputs, refusing first what would be too much work."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from keenvl.processing.chat import ITEM_KINDS, SOURCE_KEYS
from keenvl.processing.grid import GridProcessor
from keenvl.server.conversation import Conversation
from keenvl.server.limits import MAX_CHARACTERS_A_TOKEN, MAX_RESIZED_PIXELS

RawPrompt = Conversation | str | list[int]
VIDEO_FRAMES = 32
_SLICE_CHARACTERS = 2**15
_CUT_TOKENS = 8  # that cutting a text in two may add
_OPTION_GROUPS = "processor_kwargs", "common_kwargs", "text_kwargs", "images_kwargs", "videos_kwargs"
_FRAME_CHOICES = "do_sample_frames", "fps", "max_frames", "min_frames", "nframes", "num_frames"
# The server's own to set. A template is a program, and the others would get past the checks here.
_RESERVED = frozenset({
    "add_generation_prompt", "chat_template", "conversation", "images", "load_audio_from_video", "messages",
    "pad_to_multiple_of", "return_assistant_tokens_mask", "return_dict", "return_tensors", "tokenize", "tools",
    "videos",
})  # fmt: skip


class PromptReader:
    """Any number of threads may use it."""

    def __init__(self, processor: Any, context: int) -> None:
        self._processor, self._tokenizer, self._context = processor, processor.tokenizer, context
        self._most_pixels = min(MAX_RESIZED_PIXELS, processor.limits.max_pixels)

    def read(self, prompt: RawPrompt) -> dict[str, Any]:
        if isinstance(prompt, Conversation):
            inputs = self._read_conversation(prompt)
        elif isinstance(prompt, str):
            self._check_characters(len(prompt))
            self._check_text(prompt)
            inputs = {"input_ids": self._tokenizer(prompt, verbose=False)["input_ids"]}
        else:
            inputs = {"input_ids": prompt}
        if (length := len(ids_of(inputs))) >= self._context:
            raise self._too_long(f"{length} tokens")
        return inputs

    def _read_conversation(self, conversation: Conversation) -> dict[str, Any]:
        self._check_variables(conversation.variables)
        characters = len(json.dumps([conversation.tools, conversation.variables], ensure_ascii=False))
        characters += sum(_characters(message) for message in conversation.messages)
        self._check_characters(characters)
        if len(conversation.messages) >= self._context:
            raise self._too_long(f"{len(conversation.messages)} messages")

        chooses_frames = any(map(_chooses_frames, _groups(conversation.variables)))
        messages = [
            message | {"content": [self._read_item(item, chooses_frames) for item in message["content"]]}
            for message in conversation.messages
        ]
        arguments = {name: value for name, value in conversation.variables.items() if value is not None}
        arguments |= {"tools": conversation.tools or None, "add_generation_prompt": True}
        try:
            if characters > self._context:
                self._check_text(self._processor.apply_chat_template(messages, **arguments))
            inputs = self._processor.apply_chat_template(
                messages, tokenize=True, return_dict=True, return_tensors="pt", **arguments
            )
        except (ArithmeticError, AttributeError, LookupError, RuntimeError, StrictDataclassError) as error:
            # Options of the wrong type or size fail wherever transformers, PyTorch or Pillow first use them.
            if not conversation.variables and not any(_has_options(it) for turn in messages for it in turn["content"]):
                raise
            raise ValueError(f"The processor cannot follow the request's options: {error}") from error
        return dict(inputs)

    # Text

    def _check_characters(self, count: int) -> None:
        if count > MAX_CHARACTERS_A_TOKEN * self._context:
            raise self._too_long(f"{count:,} characters")

    def _check_text(self, text: str) -> None:
        """A slice at a time, since tokenising takes hundreds of bytes for each token."""
        if len(text) <= _SLICE_CHARACTERS:
            return
        least = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            piece = text[start : start + _SLICE_CHARACTERS]
            least += len(self._tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]) - _CUT_TOKENS
            if least >= self._context:
                raise self._too_long(f"at least {least} tokens")

    def _too_long(self, amount: str) -> ValueError:
        return ValueError(
            f"The prompt has {amount}, and the model takes at most {self._context} for prompt and answer together."
            if amount.endswith("tokens")
            else f"The prompt has {amount}, too many for the model's context of {self._context} tokens."
        )

    # Options

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        for options in _groups(variables):
            if reserved := sorted(name for name in _RESERVED if options.get(name) is not None):
                raise ValueError(f"chat_template_kwargs cannot set {', '.join(reserved)}.")
            if options.keys() & {"padding", "truncation", "max_length"}:
                length = options.get("max_length")
                if options.get("padding") == "max_length" or (options.get("truncation") and length is None):
                    raise ValueError("chat_template_kwargs cannot pad a prompt, or truncate it without max_length.")
                if length is not None and not (isinstance(length, int) and length <= self._context):
                    raise ValueError(f"max_length must be a whole number within the context of {self._context}.")
            self._check_sizes(options)

    def _read_item(self, item: dict[str, Any], chooses_frames: bool) -> dict[str, Any]:
        """With its options beside its source, and for a video the server's choice of frames."""
        if item.get("type") == "audio":  # a processor that takes it keeps to no limits, for the pictures either
            raise ValueError("keenvl serve takes text, image and video items, not 'audio'.")
        if _kind(item) is None:
            return item
        for key in item.keys() & SOURCE_KEYS:
            if isinstance(source := item[key], dict) and "url" in source:
                item = item | {name: it for name, it in source.items() if name != "url"} | {key: source["url"]}
        self._check_sizes(item)
        if _kind(item) == "video" and not (chooses_frames or _chooses_frames(item)):
            # As bounds, since the processor refuses a `num_frames` that does not fit the context, and thins these out.
            item = item | {"min_frames": VIDEO_FRAMES, "max_frames": VIDEO_FRAMES}
        return item

    def _check_sizes(self, options: Mapping[str, Any]) -> None:
        """`MediaLimits` bounds what is decoded, and this what an option can blow it up to."""
        size, tile = options.get("size"), options.get("max_image_size")
        sides = [options.get("resized_width"), options.get("resized_height")]
        areas = {"min_pixels": options.get("min_pixels")}
        if all(isinstance(side, int | float) for side in sides):
            areas["resized_width x resized_height"] = _product(*sides)
        if isinstance(self._processor, GridProcessor):  # whose `size` holds the least and the greatest area
            areas["size"] = size.get("shortest_edge") if isinstance(size, dict) else None
        else:
            edges = size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]
            longest = max((edge for edge in edges if isinstance(edge, int | float)), default=0)
            areas["size"] = _product(longest, longest)
        for name, area in areas.items():
            if isinstance(area, int | float) and area > self._most_pixels:
                raise ValueError(f"{name} asks for more than the limit of {self._most_pixels:,} pixels.")
        own_tile = getattr(self._processor.image_processor, "max_image_size", None)
        if tile is not None and own_tile is not None and tile != dict(own_tile):
            raise ValueError(f"max_image_size is the model's tile, {dict(own_tile)}, and cannot change.")


def ids_of(inputs: Mapping[str, Any]) -> list[int]:
    ids = inputs["input_ids"]
    return ids if isinstance(ids, list) else ids[0].tolist()


def _product(width: Any, height: Any) -> float:
    """A side is rounded up to a whole patch, which makes a thin strip far larger."""
    return min(max(width, 32), 2**31) * min(max(height, 32), 2**31)


def _kind(item: dict[str, Any]) -> str | None:
    named = item.get("type") or next((key for key in ITEM_KINDS if key in item), None)
    return ITEM_KINDS.get(named) if isinstance(named, str) else None


def _chooses_frames(options: Mapping[str, Any]) -> bool:
    return any(options.get(name) is not None for name in _FRAME_CHOICES)


def _has_options(item: dict[str, Any]) -> bool:
    return bool(item.keys() - {"type", "text", "detail", *SOURCE_KEYS})


def _characters(message: dict[str, Any]) -> int:
    texts = (item.get("text") for item in message["content"])
    besides = json.dumps([value for key, value in message.items() if key != "content"], ensure_ascii=False)
    return len(besides) + sum(len(text) for text in texts if isinstance(text, str))


def _groups(options: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The options, and each group of them inside."""
    yield options
    for name in _OPTION_GROUPS:
        if (group := options.get(name)) is not None:
            if not isinstance(group, dict):
                raise ValueError(f"{name} must be an object.")
            yield from _groups(group)
