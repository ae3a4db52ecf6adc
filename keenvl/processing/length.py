"""Refuses a prompt whose pictures cannot fit, before their pixels are drawn. A page may take over 100 MB."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from keenvl.processing.rows import cut_media_error

MOST_ADDED_TOKENS = 2  # What a tokenizer puts around a text.


class PictureLength(NamedTuple):
    """The tokens that one picture takes."""

    placeholders: int
    layout: int = 0  # Those that mark out its tiles.


@dataclass
class LengthCheck:
    """The least that one prompt can take: first by its pictures' headers, and then as each is decoded.

    Attributes:
        text: The prompt, with one placeholder for each page.
        count_tokens: Gives the exact length of `text`.
        expected: The least that each page still to be decoded takes.
        truncated_to: The length to which the caller has the text cut, in which case `context` is not checked.
    """

    text: str
    count_tokens: Callable[[str], int]
    expected: deque[PictureLength]
    context: int | None
    truncated_to: int | None
    decoded: list[PictureLength] = field(default_factory=list)

    def found(self, length: PictureLength) -> None:
        """Take the next page's true length. Pages past those that were expected need not fit."""
        if self.expected:
            self.decoded.append(length)
            if length != self.expected.popleft():
                self.check()

    def check(self) -> None:
        if not (pictures := [*self.decoded, *self.expected]):
            return
        placeholders, layout = map(sum, zip(*pictures, strict=True))
        if self.truncated_to is not None:
            if placeholders > self.truncated_to:
                raise cut_media_error(placeholders, self.truncated_to)
        elif self.context is not None:
            besides_text = placeholders + layout - len(pictures)
            # A token holds a byte at least, so most prompts pass without being tokenised a second time.
            most = len(self.text.encode(errors="surrogatepass")) + MOST_ADDED_TOKENS + besides_text
            if most > self.context and (least := self._text_length + besides_text) > self.context:
                counted = "1 picture" if len(pictures) == 1 else f"{len(pictures)} pictures and pages"
                raise ValueError(
                    f"The prompt needs at least {least} tokens, {placeholders + layout} of them for its {counted}, "
                    f"and the model's context holds {self.context}. Pass fewer or smaller pictures, or less text."
                )

    @cached_property
    def _text_length(self) -> int:
        return self.count_tokens(self.text)
