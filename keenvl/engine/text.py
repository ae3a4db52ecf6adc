"""An answer's text as its tokens come, and the stop strings in it."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream


class _Pieces:
    """The text that each token adds."""

    def __init__(self, tokenizer: Any, skips: bool) -> None:
        self._tokenizer, self._skips = tokenizer.backend_tokenizer, skips
        self._stream = DecodeStream(skip_special_tokens=skips)
        self._undecoded: list[int] = []  # the tokens of a character that is not yet whole

    def add(self, token: int, is_last: bool) -> str:
        self._undecoded.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # with byte fallback, an invalid byte spoils the valid ones before it, which are out already
            piece, is_last, self._stream = None, True, DecodeStream([token], self._skips)
        if piece is None and is_last:
            piece = self._tokenizer.decode(self._undecoded, skip_special_tokens=self._skips)
        if piece is not None:
            self._undecoded = []
        return piece or ""


class Detokenizer:
    def __init__(self, tokenizer: Any, stop_strings: Sequence[str], skip_special_tokens: bool) -> None:
        self._stops, self._skips = stop_strings, skip_special_tokens
        self._pieces = _Pieces(tokenizer, skip_special_tokens)
        self._held = ""  # text that may turn out to begin a stop string
        # As in `generate`, a stop string is also found in the special tokens that the text leaves out.
        self._whole, self._whole_tail = _Pieces(tokenizer, skips=False), ""

    def add(self, token: int, is_last: bool) -> tuple[str, bool]:
        """The text that is now certain, and whether a stop string has ended it. That string is left out."""
        text = self._held + self._pieces.add(token, is_last)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            return text[: min(found)], True
        has_stopped = bool(self._stops and self._skips) and self._stops_in_special_tokens(token)
        held = 0 if is_last or has_stopped else self._longest_beginning(text)
        self._held = text[len(text) - held :]
        return text[: len(text) - held], has_stopped

    def _stops_in_special_tokens(self, token: int) -> bool:
        text = self._whole_tail + self._whole.add(token, is_last=False)
        self._whole_tail = text[len(text) - self._longest_beginning(text) :]
        return any(stop in text for stop in self._stops)

    def _longest_beginning(self, text: str) -> int:
        """Of a stop string, that `text` ends with."""
        sizes = range(min(len(text), max(map(len, self._stops), default=0)), 0, -1)
        return next((size for size in sizes if any(stop.startswith(text[-size:]) for stop in self._stops)), 0)
