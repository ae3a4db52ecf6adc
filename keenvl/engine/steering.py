"""Changes to a request's scores that the host works out from its answer so far: a schema's mask, and penalties.

They need the last token, which the device may still be choosing. So the sampler first queues the model's next pass, and
the host works while that runs.
"""

import functools
import os
from array import array
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from keenvl.engine.call_rules import unenforceable
from keenvl.engine.dialects import Dialect, dialect_of
from keenvl.engine.grammar import Form, Vocabulary, llguidance
from keenvl.kernels.operands import upload

_TAIL_TOKENS = 16  # hold a thought's tag and the white space after it, even byte by byte
_MASK_THREADS = 8


class Thought(Enum):
    OPEN = auto()
    POSSIBLE = auto()  # the model may begin with one
    OVER = auto()


def thought_after(prompt: Sequence[int], tokenizer: Any) -> Thought:
    tail = tokenizer.backend_tokenizer.decode(list(prompt[-_TAIL_TOKENS:]), skip_special_tokens=False).rstrip()
    if tail.endswith((dialect := dialect_of(tokenizer)).thought_start):
        return Thought.OPEN
    may_think = dialect.thought_tag in str(tokenizer.chat_template) and not tail.endswith(dialect.thought_end)
    return Thought.POSSIBLE if may_think else Thought.OVER


class Constraint:
    """Holds an answer to its form, from the end of any thought. The answer cannot stop inside that thought."""

    def __init__(
        self, form: Form, vocabulary: Vocabulary, dialect: Dialect, thought: Thought, stop_tokens: Collection[int]
    ) -> None:
        self.vocabulary, self.matcher, self.thought = vocabulary, vocabulary.matcher(form, dialect), thought
        self._stop_tokens = [token for token in stop_tokens if 0 <= token < vocabulary.size]
        self._opener, self._closer, self._tail = (
            vocabulary.id_of(dialect.thought_tag),
            dialect.thought_end.encode(),
            b"",
        )
        self.is_complete = False

    @property
    def is_matching(self) -> bool:
        return self.thought is not Thought.OPEN and not self.is_complete

    def follow(self, token: int) -> None:
        if self.thought is Thought.OPEN:
            self._tail = self._tail[-len(self._closer) :] + self.vocabulary.bytes_of(token)
            _, has_ended, rest = self._tail.partition(self._closer)
            if has_ended:
                self.thought = Thought.OVER
                self.matcher.consume_tokens(self.vocabulary.spell(rest.lstrip()))
        elif self.thought is Thought.POSSIBLE and token == self._opener:
            self.thought = Thought.OPEN
        elif token in self._stop_tokens and self.matcher.is_accepting():
            self.is_complete = True
        else:
            self.thought = Thought.OVER
            self.is_complete = self.matcher.consume_token(token) and self.matcher.is_stopped()

    def amend(self, mask: np.ndarray) -> None:
        """Add what the grammar does not know to its mask, which has a bit for each token that may come."""
        if self.thought is Thought.OPEN:
            for token in self._stop_tokens:
                mask[token // 8] &= 255 - (1 << token % 8)
            return
        allowed = self._stop_tokens if self.matcher.is_accepting() else []
        if self.thought is Thought.POSSIBLE and self._opener is not None:
            allowed = [*allowed, self._opener]
        for token in allowed:
            mask[token // 8] |= 1 << token % 8

    def check(self) -> None:
        if self.matcher.is_error():
            raise unenforceable(self.matcher.get_error().splitlines()[0])


class Offsets:
    """What is added to some tokens' scores: their bias, less the penalties for being in the answer already."""

    def __init__(self, bias: Mapping[int, float], frequency: float, presence: float) -> None:
        self.tokens, self.values = array("q", bias), array("f", bias.values())
        self._frequency, self._presence = frequency, presence
        self._places, self._seen = {token: place for place, token in enumerate(bias)}, set[int]()

    def follow(self, token: int) -> None:
        if not (self._frequency or self._presence):
            return
        if token not in self._places:
            self._places[token] = len(self.tokens)
            self.tokens.append(token)
            self.values.append(0)
        self.values[self._places[token]] -= self._frequency + self._presence * (token not in self._seen)
        self._seen.add(token)


class Steering:
    def __init__(self, constraint: Constraint | None, offsets: Offsets | None) -> None:
        self.constraint, self.offsets, self._followed = constraint, offsets, 0

    def follow(self, index: int, token: int) -> None:
        """Take the answer's token at `index`, unless it is known already."""
        if index == self._followed:
            self._followed += 1
            for part in (self.constraint, self.offsets):
                if part is not None:
                    part.follow(token)


def steer(scores: Tensor, rows: Mapping[int, Steering]) -> None:
    """Change some rows of `scores` [B, V] in place, all in a few kernels."""
    if offsets := {row: it.offsets for row, it in rows.items() if it.offsets and it.offsets.tokens}:
        _add_offsets(scores, offsets)
    if constraints := {row: it.constraint for row, it in rows.items() if it.constraint}:
        _mask(scores, constraints)


def _add_offsets(scores: Tensor, rows: Mapping[int, Offsets]) -> None:
    starts = np.repeat(np.array(list(rows)) * scores.shape[1], [len(it.tokens) for it in rows.values()])
    places = starts + np.frombuffer(b"".join(it.tokens for it in rows.values()), np.int64)
    values = np.frombuffer(bytearray().join(it.values for it in rows.values()), np.float32)
    scores.view(-1).index_add_(0, upload(places, scores.device), upload(values, scores.device))


@functools.cache
def _executor(process: int) -> Any:
    """One for each process, since a fork has none of its parent's threads."""
    return llguidance().LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1))


@functools.cache
def _bits(device: torch.device) -> Tensor:
    return upload([1 << bit for bit in range(8)], device, torch.uint8)


def _allowed(rows: Mapping[int, Constraint]) -> np.ndarray:
    """A bit for each token, in every row from the first of `rows` to the last."""
    first, width = min(rows), next(iter(rows.values())).vocabulary.mask_bytes
    masks = np.full((max(rows) + 1 - first, width), 255, np.uint8)
    if matchers := [(it.matcher, row - first) for row, it in rows.items() if it.is_matching]:
        llguidance(".numpy").fill_next_token_bitmask_par(_executor(os.getpid()), matchers, masks.view(np.int32))
    for row, constraint in rows.items():
        constraint.amend(masks[row - first])
    return masks


def _mask(scores: Tensor, rows: Mapping[int, Constraint]) -> None:
    is_banned = (upload(_allowed(rows), scores.device)[:, :, None] & _bits(scores.device)).flatten(1) == 0
    scores[min(rows) : max(rows) + 1].masked_fill_(is_banned[:, : scores.shape[1]], -torch.inf)
