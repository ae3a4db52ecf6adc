"""One prompt with its media read, and the padded text inputs of a batch of them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import TokenizersBackend

from keenvl.processing.chat import Kind
from keenvl.processing.text import Tokens, encode

TOKEN_TYPES = {"image": 1, "video": 2}  # Text is 0.
FILLERS = {"special_tokens_mask": 1, "offset_mapping": (0, 0)}  # Other inputs are padded with 0.


@dataclass(frozen=True)
class ProcessedMedia:
    """A processed picture or video: the text that replaces its marker, and the pixels that fill its placeholders."""

    kind: Kind
    text: str
    placeholders: int
    pixels: torch.Tensor
    shape: tuple[int, ...] = ()  # Its grid or size, for the families whose model needs one.


@dataclass(frozen=True)
class Row:
    parts: list[str]  # Text and markers by turns.
    fillings: list[list[ProcessedMedia]]  # For each marker, what it stands for.
    separator: str

    @property
    def media(self) -> list[ProcessedMedia]:
        return [item for filling in self.fillings for item in filling]

    @property
    def _filled_parts(self) -> list[str]:
        parts = list(self.parts)
        parts[1::2] = [self.separator.join(item.text for item in filling) for filling in self.fillings]
        return parts

    @property
    def text(self) -> str:
        return "".join(self._filled_parts)

    def covers(self, spans: list[tuple[int, int]]) -> np.ndarray:
        """Which characters of `text` lie in some spans of the unfilled prompt."""
        before, after = (np.cumsum([0, *map(len, parts)]) for parts in (self.parts, self._filled_parts))
        covered = np.zeros(after[-1], bool)
        for span in spans:
            start, end = np.interp(span, before, after).round().astype(int)
            covered[start:end] = True
        return covered


def text_inputs(
    tokenizer: TokenizersBackend,
    rows: list[Row],
    placeholder_ids: Collection[int],
    options: Mapping[str, Any],
    extra_inputs: Callable[[list[int], list[int]], dict[str, list[int]]],
    answers: list[list[tuple[int, int]]] | None,
) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for index, row in enumerate(rows):
        tokens = _truncate(encode(tokenizer, row.text, options.get("add_special_tokens", True)), tokenizer, options)
        token_types = _token_types(tokens.ids, row.media, placeholder_ids)
        inputs: dict[str, list[Any]] = {"input_ids": tokens.ids}
        if options.get("return_token_type_ids"):
            inputs["token_type_ids"] = [0] * len(tokens.ids)
        if options.get("return_special_tokens_mask"):
            inputs["special_tokens_mask"] = tokens.added_mask
        if options.get("return_offsets_mapping"):
            inputs["offset_mapping"] = tokens.spans
        if options["return_mm_token_type_ids"]:
            inputs["mm_token_type_ids"] = token_types
        inputs |= extra_inputs(tokens.ids, token_types)
        if answers is not None:
            covered = row.covers(answers[index])
            inputs["assistant_masks"] = [int(covered[start:end].any()) for start, end in tokens.spans]
        for name, values in inputs.items():
            columns.setdefault(name, []).append(values)
    return _pad(columns, tokenizer, options)


def truncation_length(tokenizer: TokenizersBackend, options: Mapping[str, Any]) -> int | None:
    if options.get("truncation", False) in (False, "do_not_truncate"):
        return None
    return options.get("max_length", tokenizer.model_max_length)


def cut_media_error(needed: int, kept: int) -> ValueError:
    return ValueError(
        f"The pictures and videos need {needed} tokens, but the prompt keeps {kept}. "
        "Truncation must not cut into them: raise `max_length`, or make them smaller."
    )


def _truncate(tokens: Tokens, tokenizer: TokenizersBackend, options: Mapping[str, Any]) -> Tokens:
    length = truncation_length(tokenizer, options)
    return tokens if length is None else tokens.truncated(length, tokenizer.truncation_side)


def _token_types(ids: list[int], media: list[ProcessedMedia], placeholder_ids: Collection[int]) -> list[int]:
    """By order rather than by id, since ERNIE fills pictures and videos with the same one."""
    is_placeholder = np.isin(ids, list(placeholder_ids))
    expected = [TOKEN_TYPES[item.kind] for item in media for _ in range(item.placeholders)]
    if is_placeholder.sum() != len(expected):
        raise cut_media_error(len(expected), is_placeholder.sum())
    token_types = np.zeros(len(ids), int)
    token_types[is_placeholder] = expected
    return token_types.tolist()


def _pad(
    columns: dict[str, list[Any]], tokenizer: TokenizersBackend, options: Mapping[str, Any]
) -> dict[str, list[Any]]:
    padding = options.get("padding", options.get("return_tensors") is not None or "pad_to_multiple_of" in options)
    padded = tokenizer.pad(
        {"input_ids": columns.pop("input_ids")},
        padding=padding,
        max_length=options.get("max_length") if padding == "max_length" else None,
        pad_to_multiple_of=options.get("pad_to_multiple_of"),
        padding_side=options.get("padding_side"),
        return_attention_mask=True,
        verbose=False,
    )
    inputs = dict(padded)
    for name, column in columns.items():
        inputs[name] = []
        for values, mask in zip(column, padded["attention_mask"], strict=True):
            remaining = iter(values)
            inputs[name].append([next(remaining) if attended else FILLERS.get(name, 0) for attended in mask])
    if options.get("return_length"):
        inputs["length"] = [len(ids) for ids in inputs["input_ids"]]
    if options.get("return_attention_mask") is False:
        del inputs["attention_mask"]
    return inputs
