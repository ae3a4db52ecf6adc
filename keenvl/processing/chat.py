"""Splits a conversation into what the chat template renders and the media that it refers to."""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

from keenvl.engine.dialects import DIALECTS, STRING_MARK
from keenvl.processing.text import Escaper

Kind = Literal["image", "video"]
Message = dict[str, Any]

ITEM_KINDS: dict[str, Kind] = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
SOURCE_KEYS = ("image", "image_url", "video", "video_url", "url", "path", "base64")
# Models write these themselves, and templates look for them in earlier answers.
_TAGS = frozenset(tag for it in DIALECTS for tag in (it.thought_tag, it.thought_end, it.call_start, it.call_end))
ANSWER_MARKUP = _TAGS | {STRING_MARK}


@dataclass(frozen=True)
class MediaItem:
    """A picture, document or video in a prompt, with the options given for it alone."""

    kind: Kind
    source: Any
    options: dict[str, Any] = field(default_factory=dict)


def as_batch(conversation: Any) -> tuple[list[Any], bool]:
    """Return the conversations, and whether a batch was given."""
    conversation = getattr(conversation, "messages", conversation)
    if not isinstance(conversation, list | tuple):
        raise TypeError(f"A conversation is a list of messages, but got {type(conversation).__name__}.")
    if not conversation:
        raise ValueError("The conversation has no messages.")
    if isinstance(conversation[0], list | tuple) or hasattr(conversation[0], "messages"):
        return [as_batch(row)[0][0] for row in conversation], True
    return [conversation], False


def has_item(conversation: Any, item_type: str) -> bool:
    """Whether a conversation or a batch has an item of this type."""
    messages = [_as_dict(message) for row in as_batch(conversation)[0] for message in row]
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    items = [_as_dict(item) for content in contents if isinstance(content, list | tuple) for item in content]
    return any(isinstance(item, dict) and item.get("type") == item_type for item in items)


def split_media(conversation: Any) -> tuple[list[Message], list[MediaItem]]:
    """Return new messages, whose media items are bare `{"type": "image"}` or `{"type": "video"}`, and the media."""
    messages, media = [], []
    for given in conversation:
        message = _as_dict(given)
        if not isinstance(message, dict) or "role" not in message:
            raise ValueError(f'A message is a dict with a "role" and a "content", but got {given!r:.200}.')
        if "content" not in message and message["role"] != "assistant":  # An answer may be tool calls alone.
            raise ValueError(f'The {message["role"]} message has no "content".')
        if unread := message.keys() & {*SOURCE_KEYS, "images", "videos"}:
            raise ValueError(f'A message\'s media go in its "content" list, not under {sorted(unread)}.')
        if not isinstance(content := message.setdefault("content", ""), str):
            items = [_read_item(item) for item in (content if isinstance(content, list | tuple) else [content])]
            media += [item for item in items if isinstance(item, MediaItem)]
            message["content"] = [{"type": item.kind} if isinstance(item, MediaItem) else item for item in items] or ""
        messages.append(message)
    return messages, media


def _as_dict(value: Any) -> Any:
    """API clients pass objects, and both they and Arrow datasets fill absent keys with None."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value):
        value = vars(value)
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, Mapping) else value


def _read_item(given: Any) -> MediaItem | dict[str, str]:
    item = {"type": "text", "text": given} if isinstance(given, str) else _as_dict(given)
    if not isinstance(item, dict):
        raise ValueError(f'A content item is a dict with a "type", but got {type(given).__name__}.')
    item_type = item.pop("type", None) or next((key for key in (*ITEM_KINDS, "text") if key in item), None)
    if item_type == "text":
        if not isinstance(item.get("text"), str):
            raise ValueError(f'A text item needs a string under "text", but got {given!r:.200}.')
        if unread := [key for key in (*SOURCE_KEYS, "images", "videos") if _is_filled(item.get(key))]:
            raise ValueError(f"A text item cannot also hold {unread}. Give each picture or video an item of its own.")
        return {"type": "text", "text": item["text"]}
    if item_type not in ITEM_KINDS:
        raise ValueError(f"This model takes text, image and video items, not {item_type!r}.")

    keys = [key for key in SOURCE_KEYS if key in item]
    if len(keys) > 1:
        raise ValueError(f"An item holds one picture or video, but this one has {keys}.")
    source = from_dataset(item.pop(keys[0])) if keys else None
    if isinstance(source, Mapping):  # {"url": ..., "detail": ...}
        item |= _as_dict(source)
        source = item.pop("url", None)
    if item.get("detail") in ("auto", "high", "original"):  # What happens anyway.
        del item["detail"]
    if "nframes" in item and item.setdefault("num_frames", item["nframes"]) != item.pop("nframes"):  # Qwen's name.
        raise ValueError("`nframes` and `num_frames` are one option, and this item gives it two values.")
    return MediaItem(ITEM_KINDS[item_type], source, item)


def _is_filled(value: Any) -> bool:
    """Arrow may fill an absent `{"url": ...}` with None field by field."""
    return any(map(_is_filled, value.values())) if isinstance(value, Mapping) else value is not None


def from_dataset(source: Any) -> Any:
    """A `datasets` column that is not decoded holds each file as its bytes, its path, or both."""
    if isinstance(source, Mapping) and source.keys() == {"bytes", "path"}:
        return source["bytes"] or source["path"]
    return source


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI's messages, and datasets that must keep a null, hold a call's arguments as a string of JSON."""
    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(_parsed_call, calls))} if isinstance(calls, list | tuple) else message


def _parsed_call(call: Any) -> Any:
    match call:
        case {"function": function}:
            return {**call, "function": _parsed_call(function)}
        case {"arguments": str(text)}:
            with suppress(json.JSONDecodeError):
                if isinstance(arguments := json.loads(text), dict):
                    return {**call, "arguments": arguments}
    return call


def escape_messages(
    messages: list[Message], control_tokens: frozenset[str], structural: frozenset[str]
) -> list[Message]:
    """An answer keeps the tokens that a model writes, such as boxes, and loses only the `structural` ones."""
    escaped = []
    for message in messages:
        escaper = Escaper(structural - ANSWER_MARKUP if message["role"] == "assistant" else control_tokens)
        result = escaper.escape(message)
        if "tool_calls" in message:  # Their arguments are data, often copied from a user or a tool.
            result["tool_calls"] = Escaper(control_tokens - _TAGS).escape(message["tool_calls"])
        if "tool_responses" in message:  # Some templates take the results in the answer that asked for them.
            result["tool_responses"] = Escaper(control_tokens).escape(message["tool_responses"])
        if isinstance(message.get("content"), list):
            result["content"] = []
            for is_text, run in groupby(message["content"], lambda item: item["type"] == "text"):
                if is_text:
                    texts = escaper.escape_run([item["text"] for item in run])
                    result["content"] += [{"type": "text", "text": text} for text in texts]
                else:
                    result["content"] += run
        escaped.append(result)
    return escaped
