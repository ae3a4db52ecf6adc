"""`/v1/chat/completions`."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar

from pydantic import Field

from keenvl.server.conversation import Conversing, Format, Message
from keenvl.server.fields import Alternatives, Choices, Length, Sampling
from keenvl.server.generation import Generation
from keenvl.server.reply import Delta, ToolCall
from keenvl.server.service import Job


class ChatRequest(Sampling, Conversing):
    neutral: ClassVar = {
        **dict.fromkeys(("audio", "moderation", "reasoning_effort", "web_search_options"), ()),
        "function_call": ("auto", "none"),
        "functions": ([],),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Length | None = None
    max_tokens: Length | None = None
    n: Choices = 1
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: Format = Format()

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true.")
        conversation = self.conversation(self.messages, self.response_format)
        max_tokens = self.max_completion_tokens or self.max_tokens
        return Job(self, [conversation], self.n, max_tokens, self.top_logprobs if self.logprobs else None)

    async def whole(self, generation: Generation) -> dict[str, Any]:
        choices = []
        for answer in await generation.whole():
            message = {"role": "assistant", "content": None if answer.calls else ""} | _parts(answer)
            choices.append(self._choice(generation, answer) | {"message": message})
        return _heading(generation, "chat.completion") | {"choices": choices, "usage": generation.completion_usage()}

    async def events(self, generation: Generation) -> AsyncIterator[dict[str, Any]]:
        heading = _heading(generation, "chat.completion.chunk")
        for index in range(self.n):
            opening = {"index": index, "delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
            yield heading | {"choices": [opening]}
        has_content = set()
        async for delta in generation.deltas():
            parts = _parts(delta, numbers_calls=True)
            if delta.content or delta.calls:
                has_content.add(delta.choice)
            elif delta.finish_reason and delta.choice not in has_content:
                parts["content"] = ""  # as in the whole answer
            yield heading | {"choices": [self._choice(generation, delta) | {"delta": parts}]}
        if self.stream_options.include_usage:
            yield heading | {"choices": [], "usage": generation.completion_usage()}

    def _choice(self, generation: Generation, delta: Delta) -> dict[str, Any]:
        logprobs = {"content": generation.logprobs(delta.tokens), "refusal": None} if self.logprobs else None
        return {"index": delta.choice, "logprobs": logprobs, "finish_reason": delta.finish_reason}


def _heading(generation: Generation, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{generation.id}", "object": kind, "created": generation.created, "model": generation.model}


def _parts(delta: Delta, numbers_calls: bool = False) -> dict[str, Any]:
    calls = [_call(call) | ({"index": call.index_in_answer} if numbers_calls else {}) for call in delta.calls]
    parts = {"reasoning_content": delta.thought, "content": delta.content, "tool_calls": calls}
    return {name: value for name, value in parts.items() if value}


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
