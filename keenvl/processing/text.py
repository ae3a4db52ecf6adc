"""Encodes prompts so that text typed into a message stays text.

A control token in a message is escaped by putting BREAK after its first character. The encoder tokenises the two sides
of a BREAK separately, so neither the tokenizer's added tokens nor its vocabulary can join them up again. The escape
travels inside the rendered string, and so also protects callers who render first and call the processor later.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

from transformers import TokenizersBackend

# Unicode reserves these noncharacters for a program's internal use. QUOTE makes the next character literal.
BREAK, QUOTE = "\ufdd0", "\ufdd1"
_ESCAPE_OR_TEXT = re.compile(f"{QUOTE}([{BREAK}{QUOTE}])|([^{BREAK}{QUOTE}]+)")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_QUOTED = str.maketrans({BREAK: QUOTE + BREAK, QUOTE: QUOTE + QUOTE})


class Escaper:
    def __init__(self, control_tokens: frozenset[str]) -> None:
        self._token_starts = _token_starts(control_tokens)

    def escape_run(self, texts: Sequence[str]) -> list[str]:
        """Escape strings that a template may join, so that a token split between two of them is caught too."""
        texts = [text.translate(_QUOTED) for text in texts]
        starts = [match.start() for match in self._token_starts.finditer("".join(texts))]
        escaped = []
        for text, offset in zip(texts, accumulate(map(len, texts), initial=0), strict=False):
            cuts = [start - offset + 1 for start in starts if offset <= start < offset + len(text)]
            escaped.append(BREAK.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)))
        return escaped

    def escape(self, value: Any) -> Any:
        """Escape every string in nested lists and dicts."""
        if isinstance(value, str):
            return self.escape_run([value])[0]
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value


@lru_cache(maxsize=16)
def _token_starts(tokens: frozenset[str]) -> re.Pattern[str]:
    return re.compile(f"(?={'|'.join(re.escape(token) for token in sorted(tokens) if len(token) > 1)})")


@dataclass(frozen=True)
class Tokens:
    """Token ids, each with the span of the prompt that it came from.

    Attributes:
        opening, closing: How many of them the tokenizer added before and after the text.
    """

    ids: list[int]
    spans: list[tuple[int, int]]
    opening: int = 0
    closing: int = 0

    @property
    def added_mask(self) -> list[int]:
        return [1] * self.opening + [0] * (len(self.ids) - self.opening - self.closing) + [1] * self.closing

    def truncated(self, length: int, side: str) -> "Tokens":
        """Cut the text, and keep what the tokenizer added."""
        start, end = self.opening, len(self.ids) - self.closing
        excess = min(max(0, len(self.ids) - length), end - start)
        start, end = (end - excess, end) if side == "right" else (start, start + excess)
        return replace(self, ids=self.ids[:start] + self.ids[end:], spans=self.spans[:start] + self.spans[end:])


def encode(tokenizer: TokenizersBackend, prompt: str, add_special_tokens: bool = False) -> Tokens:
    if found := _SURROGATE.search(prompt):  # How Python keeps a byte that it could not decode.
        around = prompt[max(0, found.start() - 20) : found.end() + 20]
        raise ValueError(f"The text is not valid Unicode, at {around!r}. Convert it to UTF-8.")
    pieces = [(match.start(match.lastindex or 0), match[1] or match[2]) for match in _ESCAPE_OR_TEXT.finditer(prompt)]
    ids, spans = [], []
    for offset, piece in pieces:
        encoded = tokenizer(piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids += encoded["input_ids"]
        spans += [(offset + start, offset + end) for start, end in encoded["offset_mapping"]]
    before, after = _added_tokens(tokenizer) if add_special_tokens else ([], [])
    spans = [(0, 0)] * len(before) + spans + [(0, 0)] * len(after)
    return Tokens(before + ids + after, spans, len(before), len(after))


def _added_tokens(tokenizer: TokenizersBackend) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before a text, and after it."""
    if not tokenizer.num_special_tokens_to_add():
        return [], []
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids, mask = probe["input_ids"], probe["special_tokens_mask"]
    return ids[: mask.index(0)], ids[len(ids) - mask[::-1].index(0) :]
