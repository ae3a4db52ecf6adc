"""Reads one row of a training set, in either form, as a conversation."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from keenvl.processing.chat import ITEM_KINDS, Kind, MediaItem, Message, from_dataset, split_media
from keenvl.processing.layout import as_list, fill_in, flatten
from keenvl.processing.options import given

COLUMNS = frozenset({"messages", "prompt", "completion"})
ROLES = ("system", "developer", "user", "assistant", "tool")
EXCERPT_LENGTH = 60


@dataclass(frozen=True)
class Example:
    messages: list[Message]
    media: list[MediaItem]
    first_trained: int  # The answers before this message are part of the prompt.
    options: dict[str, Any]  # The row's own template variables.


def read_example(row: Any) -> Example:
    if not isinstance(row, Mapping):
        raise ValueError(f"A row is a dict, but this is {type(row).__name__}.")
    row = given(row)  # Arrow datasets fill absent columns with None.
    conversation, first_trained = _conversation(row)
    messages, media = split_media(conversation)
    _check_turns(conversation, messages, first_trained)
    messages = without_null_arguments(messages)

    sources = {kind: _sources(row, kind) for kind in ("image", "video")}
    unplaced = [kind for kind in sources if not any(item.kind == kind and item.source is None for item in media)]
    if extra := [MediaItem(ITEM_KINDS[kind], None) for kind in unplaced for _ in sources[kind]]:
        messages, media = _lead_the_question(messages, media, extra)
    for kind, listed in sources.items():
        if (places := sum(item.kind == kind and item.source is None for item in media)) != len(listed):
            raise ValueError(f"Its messages have {places} {kind} items with no source, and it lists {len(listed)}.")
    [media] = fill_in([media], [sources["image"]], [sources["video"]])

    options = given({**_parsed(row, "chat_template_kwargs", dict), "tools": _parsed(row, "tools", list) or None})
    return Example(messages, media, first_trained, options)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of the others in its column, with None for their values."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def without_null_arguments(messages: list[Message]) -> list[Message]:
    return [
        message | {"tool_calls": without_nulls(message["tool_calls"])} if "tool_calls" in message else message
        for message in messages
    ]


def name_row(row: Any, index: int) -> str:
    """A collator is not told where in the dataset a row lies, so it goes by the row's id, or else quotes it."""
    if isinstance(row, Mapping) and row.get("id") is not None:
        return f"Row {row['id']!r}"
    columns = [row.get(name) for name in ("messages", "prompt", "completion")] if isinstance(row, Mapping) else []
    texts = _texts(columns)
    quoted = " ... ".join(repr(text[:EXCERPT_LENGTH]) for text in dict.fromkeys(texts[:1] + texts[-1:]))
    return f"Row {index} of the batch" + (f" ({quoted})" if quoted else "")


def _texts(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [] if value.get("role") == "system" else _texts([value.get("content"), value.get("text")])
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) and value else []


def _conversation(row: Mapping[str, Any]) -> tuple[list[Any], int]:
    present = row.keys() & COLUMNS
    if present >= {"messages", "completion"}:
        raise ValueError("It has both `messages` and a `completion`. Keep one form.")
    if "messages" in present:
        if not isinstance(row["messages"], list | tuple):
            raise ValueError(f"`messages` must be a list of messages, not {row['messages']!r:.80}.")
        return list(row["messages"]), 0
    if present != {"prompt", "completion"}:
        # By default Trainer keeps only the columns that are named like an argument of the model.
        advice = " With Trainer, set remove_unused_columns=False." if row.keys() <= {"prompt"} else ""
        raise ValueError(f"It needs `messages`, or a `prompt` and a `completion`, and it has {list(row)}.{advice}")
    prompt = _turns(row, "prompt", "user")
    return prompt + _turns(row, "completion", "assistant"), len(prompt)


def _turns(row: Mapping[str, Any], column: str, role: str) -> list[Any]:
    if isinstance(row[column], str):
        return [{"role": role, "content": row[column]}]
    if not isinstance(row[column], list | tuple):
        raise ValueError(f"`{column}` must be a string or a list of messages, not {row[column]!r:.80}.")
    return list(row[column])


def _items(message: Message) -> list[dict[str, str]]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _count_media(messages: list[Message]) -> int:
    return sum(item["type"] != "text" for message in messages for item in _items(message))


def _check_turns(conversation: list[Any], messages: list[Message], first: int) -> None:
    for index, message in enumerate(messages):
        # Some templates write any role, so an answer under another name would pass as part of the prompt.
        if message["role"] not in ROLES:
            raise ValueError(f"Message {index} has the role {message['role']!r}, not one of {', '.join(ROLES)}.")
    answers = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
    if not answers:
        roles = [message["role"] for message in messages[first:]]
        raise ValueError(f"It has no message with the role 'assistant' to learn from, only {roles}.")
    for index in answers:
        if _count_media([messages[index]]):
            raise ValueError(f"Message {index} is an answer with a picture or video, and the model writes only text.")
        written = conversation[index]
        if isinstance(written, Mapping) and written.get("content") is None and not written.get("tool_calls"):
            raise ValueError(f'Message {index} is an answer with no "content".')


def _sources(row: Mapping[str, Any], kind: Kind) -> list[Any]:
    if kind in row and f"{kind}s" in row:
        raise ValueError(f"It has both `{kind}` and `{kind}s`. Keep one.")
    if kind == "video":
        sources = [row[kind]] if kind in row else as_list(kind, row.get("videos"))
    else:
        sources = flatten(as_list(kind, row.get(kind, row.get("images"))))
    return [from_dataset(source) for source in sources if source is not None]


def _lead_the_question(
    messages: list[Message], media: list[MediaItem], extra: list[MediaItem]
) -> tuple[list[Message], list[MediaItem]]:
    """Put `extra` at the start of the first user message."""
    index = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if index is None:
        raise ValueError("It lists pictures or videos, and has no user message to put them in.")
    question = messages[index] | {"content": [*({"type": item.kind} for item in extra), *_items(messages[index])]}
    earlier = _count_media(messages[:index])
    return [*messages[:index], question, *messages[index + 1 :]], [*media[:earlier], *extra, *media[earlier:]]


def _parsed(row: Mapping[str, Any], column: str, kind: type) -> Any:
    """Arrow cannot hold objects of differing shapes, so datasets keep these columns as JSON strings."""
    value = row.get(column) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else without_nulls(value)
    except json.JSONDecodeError as error:
        raise ValueError(f"`{column}` is not valid JSON: {error}.") from None
    if not isinstance(value, kind):
        raise ValueError(f"`{column}` must be a {kind.__name__}, not {value!r:.80}.")
    return value
