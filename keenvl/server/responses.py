"""`/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from keenvl.server.conversation import (
    Call,
    CalledFunction,
    Content,
    Conversing,
    Format,
    Message,
    NamedTool,
    OfCall,
    Replayed,
)
from keenvl.server.fields import Alternatives, Fields, Length, Sampling
from keenvl.server.generation import Generation
from keenvl.server.reply import Delta, ToolCall
from keenvl.server.service import Job

Event = dict[str, Any]
_LOGPROBS = "message.output_text.logprobs"


class _ThoughtPart(Replayed):
    type: str | None = None
    text: str


class _Thought(Replayed):
    without_effect = Replayed.without_effect | {"type", "summary", "encrypted_content"}
    content: list[_ThoughtPart] = Field(default_factory=list)


class _FunctionCall(CalledFunction):
    call_id: str


class _FunctionOutput(OfCall):
    call_id: str
    output: Content


def _item_type(item: Any) -> Any:
    return ("message" if "role" in item else str(item.get("type"))) if isinstance(item, dict) else None


def _as_items(given: Any) -> Any:
    """A text, or a list of content items, is one message of the user's."""
    first = _item_type(given[0]) if isinstance(given, list) and given else None
    is_content = first not in ("message", "reasoning", "function_call", "function_call_output")
    return [{"role": "user", "content": given}] if is_content and given != [] else given


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[_Thought, Tag("reasoning")]
    | Annotated[_FunctionCall, Tag("function_call")]
    | Annotated[_FunctionOutput, Tag("function_call_output")],
    Discriminator(_item_type),
]


class _Text(Fields):
    neutral: ClassVar = {"verbosity": ("medium",)}
    format: Format = Format()


class ResponseRequest(Sampling, Conversing):
    without_effect = Sampling.without_effect - {"metadata"} | {
        "access_programs",
        "background_options",
        "storage_routing",
    }
    neutral: ClassVar = {
        **dict.fromkeys(
            ("conversation", "image", "max_tool_calls", "moderation", "previous_response_id", "prompt"), ()
        ),
        "background": (False,),
        "context_management": ([],),
        "reasoning": ({},),
        "truncation": ("disabled",),
    }

    input: Annotated[list[Item], BeforeValidator(_as_items), Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Length | None = None
    text: _Text = _Text()
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(default_factory=list)
    top_logprobs: Alternatives = 0
    metadata: dict[str, Any] | None = None

    def job(self) -> Job:
        logprobs = self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None
        return Job(self, [self.conversation(self._messages(), self.text.format)], 1, self.max_output_tokens, logprobs)

    def _messages(self) -> list[Message]:
        """A thought, a message and calls in a row are one turn of the assistant's."""
        messages = [Message.model_validate({"role": "developer", "content": it}) for it in [self.instructions] if it]
        thought = None
        for item in self.input:
            if isinstance(item, _Thought):
                thought = "".join(part.text for part in item.content)
                continue
            if isinstance(item, _FunctionCall):
                if not messages or messages[-1].role != "assistant":
                    messages.append(Message(role="assistant"))
                call = Call.model_validate({"id": item.call_id, "name": item.name, "arguments": item.arguments})
                messages[-1].tool_calls = [*(messages[-1].tool_calls or []), call]
            elif isinstance(item, _FunctionOutput):
                messages.append(Message(role="tool", tool_call_id=item.call_id, content=item.output))
            else:
                messages.append(item)
            if thought and messages[-1].role == "assistant":
                messages[-1].reasoning_content = thought
            thought = None
        return messages

    async def whole(self, generation: Generation) -> dict[str, Any]:
        async for event in self.events(generation):
            last = event
        return last["response"]

    async def events(self, generation: Generation) -> AsyncIterator[Event]:
        output, numbers, response = _Output(generation), itertools.count(), self._response(generation)
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": response, "sequence_number": next(numbers)}
        async for delta in generation.deltas():
            for event in output.add(delta):
                yield event | {"sequence_number": next(numbers)}
        response = response | {"status": output.status, "output": output.items, "usage": _usage(generation)}
        if output.status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {"type": f"response.{output.status}", "response": response, "sequence_number": next(numbers)}

    def _response(self, generation: Generation) -> dict[str, Any]:
        echoed = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"
        choice = self.tool_choice
        return {
            "id": f"resp_{generation.id}",
            "object": "response",
            "created_at": generation.created,
            "model": generation.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "tools": [tool["function"] | {"type": "function"} for tool in self.tools],
            "tool_choice": choice.model_dump() if isinstance(choice, NamedTool) else choice,
            **{name: getattr(self, name) for name in echoed},
        }


def _usage(generation: Generation) -> dict[str, Any]:
    usage = generation.usage
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.thought},
        "total_tokens": usage.prompt + usage.completion,
    }


class _Output:
    """A response's items, and the events that build them. At most one is open, and it is the last."""

    def __init__(self, generation: Generation) -> None:
        self._generation, self.status = generation, "completed"
        self.items: list[dict[str, Any]] = []
        self._part_type: str | None = None  # of the open item
        self._pieces: list[str] = []
        self._logprobs: list[dict[str, Any]] = []
        self._unsent = 0  # of those: a token's text may be held back

    def add(self, delta: Delta) -> Iterator[Event]:
        if delta.thought:
            yield from self._write("reasoning_text", delta.thought)
        self._logprobs += self._generation.logprobs(delta.tokens)
        self._unsent += len(delta.tokens)
        has_no_answer = not delta.calls and all(item["type"] == "reasoning" for item in self.items)
        if delta.content or (delta.finish_reason and has_no_answer):
            yield from self._write("output_text", delta.content)
        for call in delta.calls:
            yield from self._call(call)
        if delta.finish_reason:
            self.status = "incomplete" if delta.finish_reason == "length" else "completed"
            yield from self._close(self.status)

    def _open(self, prefix: str, item: dict[str, Any]) -> Iterator[Event]:
        yield from self._close("completed")
        self.items.append({"id": f"{prefix}_{self._generation.id}_{len(self.items)}", "status": "in_progress", **item})
        yield self._about_item("added")

    def _write(self, part_type: str, text: str) -> Iterator[Event]:
        is_answer = part_type == "output_text"
        if self._part_type != part_type:
            if is_answer:
                yield from self._open("msg", {"type": "message", "role": "assistant", "content": []})
            else:
                yield from self._open("rs", {"type": "reasoning", "summary": [], "content": []})
            self._part_type = part_type
            yield self._about_part("response.content_part.added", part=self._part("", []))
        self._pieces.append(text)
        logprobs = {"logprobs": self._logprobs[len(self._logprobs) - self._unsent :]} if is_answer else {}
        self._unsent = 0
        yield self._about_part(f"response.{part_type}.delta", delta=text, **logprobs)

    def _close(self, status: str) -> Iterator[Event]:
        if self._part_type is None:
            return
        part = self._part("".join(self._pieces), self._logprobs)
        whole = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._about_part(f"response.{self._part_type}.done", **whole)
        yield self._about_part("response.content_part.done", part=part)
        self.items[-1] = self.items[-1] | {"status": status, "content": [part]}
        yield self._about_item("done")
        if self._part_type == "output_text":
            self._logprobs, self._unsent = [], 0
        self._part_type, self._pieces = None, []

    def _call(self, call: ToolCall) -> Iterator[Event]:
        yield from self._open("fc", {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""})
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        yield {"type": "response.function_call_arguments.delta", **place, "delta": call.arguments}
        yield {"type": "response.function_call_arguments.done", **place, "name": call.name, "arguments": call.arguments}
        self.items[-1] = self.items[-1] | {"status": "completed", "arguments": call.arguments}
        yield self._about_item("done")

    def _part(self, text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        more = {"annotations": [], "logprobs": logprobs} if self._part_type == "output_text" else {}
        return {"type": self._part_type, "text": text, **more}

    def _about_item(self, stage: str) -> Event:
        return {"type": f"response.output_item.{stage}", "output_index": len(self.items) - 1, "item": self.items[-1]}

    def _about_part(self, kind: str, **fields: Any) -> Event:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1, "content_index": 0}
        return {"type": kind, **place, **fields}
