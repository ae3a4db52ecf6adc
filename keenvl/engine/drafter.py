"""Guessing an answer's next tokens: what followed its last few where they stand in a text that is at hand."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

_GIVEN, _ANSWER, _PROMPT = range(3)  # the texts, in the order in which they are searched
_SURE = 6  # a longer match foretells no better
_PRIOR = 0.0, 0.2, 0.35, 0.5, 0.6, 0.65, 0.75  # of a right guess, by the match's length, until the answer shows its own
_MEMORY, _SHORT_MEMORY = 16, 8  # tokens
_MOST_CHARACTERS = 2**18


def _text(tokens: Iterable[int]) -> str:
    """A character for each token, so that `str.find` does the searching, and no index has to be built."""
    return "".join(map(chr, tokens))


def draft_of(text: str, tokenizer: Any, vocabulary: int) -> list[int]:
    """Any text gives a valid draft, so that one from a stranger's file cannot fail its request."""
    clean = text[:_MOST_CHARACTERS].encode(errors="replace").decode()
    (encoding,) = tokenizer.backend_tokenizer.encode_batch([clean], add_special_tokens=False)
    parts = encoding, *encoding.overflowing  # an earlier call may have left the tokenizer truncating
    return [token for part in parts for token in part.ids if token < vocabulary]


class Drafter:
    """It checks its guess against every token, drafted or not. So it knows its odds without spending a step on them."""

    def __init__(self, given: Iterable[int], prompt: Iterable[int], longest_match: int | None) -> None:
        self._texts = [_text(given), "", _text(prompt)]
        self._longest = min(longest_match or _SURE, _SURE)
        self._source, self._next, self._matched = _GIVEN, 0, 0  # the guess is `_texts[_source][_next]`
        self._read = 0  # how far the answer has come in the given text
        self._odds = [list(_PRIOR) for _ in self._texts]
        self.hit_rate = 0.0  # of late

    @property
    def is_promising(self) -> bool:
        """A chance match of one token is not."""
        return self._matched > 1 or self.hit_rate > 1 / (2 * _SHORT_MEMORY)

    def follow(self, token: int) -> None:
        char, odds, matched = chr(token), self._odds[self._source], self._matched
        is_hit = self._texts[self._source].startswith(char, self._next)
        odds[matched] += (is_hit - odds[matched]) / _MEMORY
        self.hit_rate += (is_hit - self.hit_rate) / _SHORT_MEMORY
        self._texts[_ANSWER] += char
        if is_hit and matched:
            self._next, self._matched = self._next + 1, min(matched + 1, _SURE)
        else:
            self._search(min(matched + 1, self._longest))
        if self._source == _GIVEN and self._matched > 2:
            self._read = self._next

    def _search(self, longest: int) -> None:
        """The longest match, which has at most one token more than the last had."""
        given, answer, prompt = self._texts
        for size in range(min(longest, len(answer)), 0, -1):
            tail = answer[-size:]
            if (at := given.find(tail, max(0, self._read - size))) >= 0 or (at := given.rfind(tail)) >= 0:
                source = _GIVEN
            elif (at := answer.rfind(tail, 0, -1)) >= 0:
                source = _ANSWER
            elif (at := prompt.rfind(tail, 0, -1)) >= 0:
                source = _PROMPT
            else:
                continue
            self._source, self._next, self._matched = source, at + size, size
            return
        self._source, self._next, self._matched = _GIVEN, self._read, 0

    def guesses(self, most: int) -> Iterator[tuple[int, float]]:
        """The next tokens, each with the chance that it and all before it are right."""
        chars: Iterable[str] = self._texts[self._source][self._next : self._next + most]
        if self._source == _ANSWER:  # a repetition goes on past the end
            chars = itertools.islice(itertools.cycle(chars), most)
        odds, chance = self._odds[self._source], 1.0
        for matched, char in enumerate(chars, start=self._matched):
            chance *= odds[min(matched, _SURE)]
            yield ord(char), chance
