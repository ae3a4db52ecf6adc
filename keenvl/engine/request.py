"""One request, and what it gives."""

import hashlib
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from keenvl.engine.drafter import Drafter
from keenvl.engine.model import Prompt
from keenvl.engine.params import SamplingParams
from keenvl.engine.steering import Steering
from keenvl.engine.text import Detokenizer
from keenvl.engine.tokens import text_tokens

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Token(NamedTuple):
    id: int
    text: str | None  # what it adds to the answer; None without a tokenizer
    logprob: float | None
    top_logprobs: dict[int, float] | None  # the likeliest first
    finish_reason: FinishReason | None  # on the last token


@dataclass
class Result(GenerationOutput):
    lifespan: tuple[float, float] = (-1, -1)
    text: str | None = None
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # of the prompt, which were not computed again
    drafted_tokens: int = 0  # that steps checked
    accepted_tokens: int = 0  # of those, each of which saved a step
    embedding: Tensor | None = None  # with `embed`: float32 [H] on the host, of unit length

    def end(self, reason: FinishReason, error: BaseException | None = None) -> None:
        self.finish_reason, self.lifespan = reason, (self.lifespan[0], time.perf_counter())
        if error is not None:
            self.error = str(error) or type(error).__name__
        self.status = RequestStatus.FINISHED if error is None else RequestStatus.FAILED


@dataclass(eq=False)
class Request:
    prompt: Prompt
    params: SamplingParams
    result: Result  # filled in as the tokens reach the host
    random: Random  # gives each draw its seed
    detokenizer: Detokenizer | None
    steering: Steering | None = None
    drafter: Drafter | None = None
    error: BaseException | None = None

    computed: int = 0  # tokens whose state the layers hold
    sampled: int = 0  # new tokens; the last may not have reached the host
    weights: Hashable = None  # that all its state was computed with; None once they have changed, or if hooks run
    has_run: bool = False
    stops: set[int] = field(default_factory=set)  # where a chunk of its prompt ends, to leave a snapshot for others
    features: dict[bytes, tuple[Hashable, Tensor]] = field(default_factory=dict)  # of a picture that is part done
    pooled: Tensor | None = None  # its prompt's last hidden state on the device, until its token is read
    history: Tensor | None = None  # its ids on the device, for the logits processors that read them

    def __post_init__(self) -> None:
        self.prompt_length = len(self.prompt.tokens)
        self.position_offset = int(self.prompt.tokens["next_position"][-1]) - self.prompt_length  # of generated tokens
        self._seeds: list[int] = []
        self._digests: list[bytes] = []

    @property
    def length(self) -> int:
        return self.prompt_length + self.sampled

    @property
    def known(self) -> int:
        """How many of its tokens the host has."""
        return self.prompt_length + len(self.result.generated_tokens)

    @property
    def pending(self) -> int:
        """How many tokens must run before it can sample again."""
        return 0 if self.sampled == self.params.max_new_tokens else self.length - self.computed

    @property
    def is_decoding(self) -> bool:
        return self.computed == self.length - 1 >= self.prompt_length

    @property
    def reads_its_answer(self) -> bool:
        """Whether its scores depend on the tokens before, beyond the model's own."""
        return self.steering is not None or bool(self.params.own_processors)

    def tokens(self, start: int, stop: int) -> np.ndarray:
        if stop <= self.prompt_length:
            return self.prompt.tokens[start:stop]
        first = max(start, self.prompt_length)
        ids = self.result.generated_tokens[first - self.prompt_length : stop - self.prompt_length]
        generated = text_tokens(ids, np.arange(first, stop) + self.position_offset)
        return generated if first == start else np.concatenate([self.prompt.tokens[start:], generated])

    def page_key(self, page: int, size: int) -> Hashable:
        """Stands for all that a full page depends on: weights, adapter, and each token and pixel up to its end."""
        while (done := len(self._digests)) <= page:
            content = self.tokens(done * size, (done + 1) * size).tobytes()
            self._digests.append(hashlib.sha256(b"".join([*self._digests[-1:], content])).digest())
        return self.weights, self.params.adapter, self._digests[page]

    def seeds(self, count: int) -> list[int]:
        """For its next draws. A position has one seed, however often it is tried."""
        while len(self._seeds) < count:
            self._seeds.append(self.random.getrandbits(63))
        return self._seeds[:count]

    def note_sampled(self) -> None:
        self.sampled += 1
        self.seeds(1)
        del self._seeds[0]

    def receive(self, token: int, logprob: float | None, top_logprobs: dict[int, float] | None) -> Token:
        result, text, is_complete = self.result, None, False
        if self.steering is not None:
            self.steering.follow(len(result.generated_tokens), token)
            if (constraint := self.steering.constraint) is not None:
                constraint.check()
                is_complete = constraint.is_complete
        if self.drafter is not None:
            self.drafter.follow(token)
        if self.pooled is not None:
            result.embedding, self.pooled = F.normalize(self.pooled.cpu().float(), dim=0), None
        result.generated_tokens.append(token)
        result.status = RequestStatus.DECODING
        if result.timestamps is not None:
            result.timestamps.append(time.perf_counter())
        if logprob is not None and top_logprobs is not None:
            result.logprobs.append(logprob)
            result.top_logprobs.append(top_logprobs)

        is_full = len(result.generated_tokens) == self.params.max_new_tokens
        has_stopped = is_complete or token in self.params.stop_tokens
        if not has_stopped and self.params.stop_when is not None:
            has_stopped = bool(self.params.stop_when(result.generated_tokens))
        if self.detokenizer is not None:
            text, found = self.detokenizer.add(token, has_stopped or is_full)
            result.text, has_stopped = (result.text or "") + text, has_stopped or found
        return Token(token, text, logprob, top_logprobs, "stop" if has_stopped else "length" if is_full else None)
