"""OpenAI's messages, tools and response formats, brought to the forms that the processor and the engine take."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from keenvl.engine.grammar import Form
from keenvl.server.fields import Fields
from keenvl.server.limits import MAX_SCHEMA_BYTES, parse_object

# What clients attach to messages and items for their own or a provider's bookkeeping.
LABELS = frozenset({
    "annotations", "cache_control", "extra_content", "filename", "id", "index", "logprobs", "parsed",
    "parsed_arguments", "phase", "prompt_cache_breakpoint", "provider_specific_fields", "status",
})  # fmt: skip
Schema = dict[str, Any]


def _as_processor_item(item: Any) -> dict[str, Any]:
    """The processor refuses the types and options that it does not know."""
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if not isinstance(item, dict):
        raise ValueError("A content item is a string or an object.")
    kind = item.get("type")
    if kind in ("text", "input_text", "output_text"):
        if unread := sorted(key for key, value in item.items() if value and key not in {"type", "text", *LABELS}):
            raise ValueError(f"keenvl serve cannot read {', '.join(unread)} in a text item.")
        return {"type": "text", "text": item.get("text")}
    if kind == "file" and isinstance(item.get("file"), dict):
        item = item | {"file": None} | item["file"]
    if item.get("file_id"):
        raise ValueError("keenvl serve stores no files, so it cannot read a file_id. Send the content as a data URI.")
    names = {"file_data": "base64", "file_url": "url"}
    item = {names.get(key, key): value for key, value in item.items() if value is not None and key not in LABELS}
    return item | {"type": "image"} if kind in ("file", "input_file", "input_image") else item


def _as_items(content: Any) -> list[dict[str, Any]]:
    return list(map(_as_processor_item, content if isinstance(content, list) else [content] if content else []))


def _decode_arguments(arguments: Any) -> Any:
    """Templates walk them as a mapping."""
    if arguments in ("", "null"):  # as some languages write that there are none
        return {}
    return parse_object(arguments, "It") if isinstance(arguments, str) else arguments


Content = Annotated[list[dict[str, Any]], BeforeValidator(_as_items)]
Arguments = Annotated[dict[str, Any], BeforeValidator(_decode_arguments)]


class Replayed(Fields):
    """Clients send an answer back with all its fields, so an unknown one is an error only if it holds something."""

    without_effect = LABELS

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value or name in cls.model_fields}


class OfCall(Fields):
    """A template reads only a call's id, name and arguments, so whatever else a client keeps there is its own."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)


class CalledFunction(OfCall):
    name: str
    arguments: Arguments = Field(default_factory=dict)


class Call(OfCall):
    without_effect = frozenset({"type"})
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _nest(cls, given: Any) -> Any:
        if isinstance(given, dict) and "function" not in given:
            return {"id": given.get("id"), "function": {name: given.get(name) for name in ("name", "arguments")}}
        return given


class Message(Replayed):
    without_effect = LABELS | {"type"}
    role: str
    content: Content = Field(default_factory=list)
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    tool_calls: list[Call] | None = None
    tool_call_id: Annotated[str, Field(coerce_numbers_to_str=True)] | None = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"content", "reasoning"})
        if self.reasoning:
            message.setdefault("reasoning_content", self.reasoning)
        return message | {"role": "system" if self.role == "developer" else self.role, "content": list(self.content)}


def for_template(messages: list[Message]) -> list[dict[str, Any]]:
    """Templates know no developer, and most know one system message, so a developer's joins one beside it."""
    converted: list[dict[str, Any]] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if before and {before.role, message.role} in ({"developer"}, {"developer", "system"}):
            converted[-1]["content"] += [{"type": "text", "text": "\n\n"}, *message.content]
        else:
            converted.append(message.for_template())
    return converted


class Function(Fields):
    model_config = ConfigDict(extra="allow")
    name: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,256}$")]
    parameters: Schema = Field(default_factory=lambda: {"properties": {}, "additionalProperties": False})


def _nest_tool(tool: Any) -> Any:
    """The Responses API's tools are flat. Otherwise a tool reaches the template as it came, in its keys' order."""
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise ValueError('keenvl serve supports only tools of type "function".')
    if "function" not in tool:
        tool = {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}
    Function.model_validate(tool["function"])
    return tool


class NamedTool(Fields):
    type: Literal["function"]
    name: str

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        is_nested = isinstance(given, dict) and isinstance(given.get("function"), dict)
        return {"type": given.get("type"), **given["function"]} if is_nested else given


class Format(Fields):
    """Chat completions nest the schema under `json_schema`, and the Responses API does not."""

    without_effect = frozenset({"name", "description", "strict"})
    type: Literal["text", "json_object", "json_schema"] = "text"
    given_schema: Schema | None = Field(default=None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("json_schema"), dict):
            return {name: value for name, value in given.items() if name != "json_schema"} | given["json_schema"]
        return given

    def enforced(self) -> Schema | None:
        if self.given_schema is None and self.type == "json_schema":
            raise ValueError('A format of type "json_schema" needs a schema.')
        if self.given_schema is not None and self.type == "text":
            raise ValueError('A format of type "text" takes no schema.')
        return {"type": "object"} if self.given_schema is None and self.type == "json_object" else self.given_schema


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    variables: dict[str, Any] = field(default_factory=dict)  # of the template, and options of the processor
    form: Form | None = None
    many_calls: bool = True


class Conversing(Fields):
    """The part of a request that chat completions and responses share."""

    tools: list[Annotated[dict[str, Any], BeforeValidator(_nest_tool)]] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation(self, messages: list[Message], answer_format: Format) -> Conversation:
        tools = [] if self.tool_choice == "none" else self.tools
        form = self._form(tools, answer_format.enforced())
        if form and len(json.dumps([form.schema, form.tools], separators=(",", ":"))) > MAX_SCHEMA_BYTES:
            raise ValueError(
                f"The schema, with the tools' parameters, is over the limit of {MAX_SCHEMA_BYTES:,} bytes."
            )
        return Conversation(for_template(messages), tools, self.chat_template_kwargs, form, self.parallel_tool_calls)

    def _form(self, tools: list[dict[str, Any]], schema: Schema | None) -> Form | None:
        functions = (Function.model_validate(tool["function"]) for tool in tools)
        arguments = {function.name: function.parameters | {"type": "object"} for function in functions}
        if isinstance(self.tool_choice, NamedTool):
            if (name := self.tool_choice.name) not in arguments:
                raise ValueError(f"tool_choice names {name!r}, which is not among the tools.")
            return Form(tools={name: arguments[name]}, many_calls=False)
        if self.tool_choice == "required":
            if not tools:
                raise ValueError('tool_choice="required" needs tools.')
            return Form(tools=arguments, many_calls=self.parallel_tool_calls)
        return None if schema is None else Form(schema, arguments, self.parallel_tool_calls)
