"""`/v1/completions`."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictStr

from keenvl.server.fields import Alternatives, Choices, Count, Length, Sampling
from keenvl.server.generation import Generation
from keenvl.server.limits import MAX_CHOICES
from keenvl.server.reply import Delta
from keenvl.server.service import Job


def as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if is_batch else [prompt]


class CompletionRequest(Sampling):
    neutral: ClassVar = {"best_of": (1,)}

    prompt: Annotated[list[StrictStr | list[Count]], BeforeValidator(as_batch)] = Field("", validate_default=True)
    max_tokens: Length | None = None
    n: Choices = 1
    logprobs: Alternatives | None = None
    echo: bool = False
    suffix: str = ""

    def job(self) -> Job:
        if (count := len(self.prompt) * self.n) > MAX_CHOICES:
            raise ValueError(f"The prompts and n make {count} answers, and the limit is {MAX_CHOICES}.")
        if self.echo and (self.logprobs is not None or not all(isinstance(it, str) for it in self.prompt)):
            raise ValueError("keenvl serve supports echo=true only for text, and without logprobs.")
        return Job(self, self.prompt, self.n, self.max_tokens, self.logprobs)

    async def whole(self, generation: Generation) -> dict[str, Any]:
        choices = [self._choice(generation, answer, {}) for answer in await generation.whole()]
        return _heading(generation) | {"choices": choices, "usage": generation.completion_usage()}

    async def events(self, generation: Generation) -> AsyncIterator[dict[str, Any]]:
        heading, offsets = _heading(generation), dict[int, int]()
        async for delta in generation.deltas():
            yield heading | {"choices": [self._choice(generation, delta, offsets)]}
        if self.stream_options.include_usage:
            yield heading | {"choices": [], "usage": generation.completion_usage()}

    def _choice(self, generation: Generation, delta: Delta, offsets: dict[int, int]) -> dict[str, Any]:
        """`offsets` has, for each choice that has begun, where its next token starts."""
        text = delta.content + (self.suffix if delta.finish_reason else "")
        if self.echo and delta.choice not in offsets:
            text = f"{self.prompt[delta.choice // self.n]}{text}"
        starts = [offsets.get(delta.choice, 0)]
        for token in delta.tokens:
            starts.append(starts[-1] + len(token.text or ""))
        offsets[delta.choice], logprobs = starts.pop(), None
        if self.logprobs is not None:
            entries = generation.logprobs(delta.tokens)
            logprobs = {
                "tokens": [entry["token"] for entry in entries],
                "token_logprobs": [entry["logprob"] for entry in entries],
                "top_logprobs": [{it["token"]: it["logprob"] for it in [*e["top_logprobs"], e]} for e in entries],
                "text_offset": starts,
            }
        return {"index": delta.choice, "text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}


def _heading(generation: Generation) -> dict[str, Any]:
    identity = {"id": f"cmpl-{generation.id}", "object": "text_completion"}
    return identity | {"created": generation.created, "model": generation.model}
