"""Splits an answer, as it comes, into its thought, its content and its tool calls."""

import json
import re
import uuid
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from keenvl.engine.call_rules import BEFORE_ARGUMENTS
from keenvl.engine.dialects import COMPACT, JSON, STRING_MARK, XML, Dialect, dialect_of
from keenvl.engine.request import Token
from keenvl.engine.steering import Thought, thought_after
from keenvl.server.calls import parse_json, read_compact, read_xml
from keenvl.server.conversation import Conversation

_THOUGHT_FIELDS, _CALLS = ("reasoning_content", "thinking"), "tool_calls"
_OPENING_TOKENS = 64  # of a prompt's end, which hold the start of the assistant's turn


class ToolCall(NamedTuple):
    id: str
    index_in_answer: int
    name: str
    arguments: str


@dataclass
class Delta:
    """What some tokens add to one choice. A whole answer is the sum of its deltas, streamed or not."""

    choice: int
    thought: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # whose log-probabilities are to be reported
    finish_reason: str | None = None

    @staticmethod
    def total(deltas: list["Delta"]) -> "Delta":
        thought, content = "".join(it.thought for it in deltas), "".join(it.content for it in deltas)
        calls, tokens = [call for it in deltas for call in it.calls], [token for it in deltas for token in it.tokens]
        return Delta(deltas[-1].choice, thought, content, calls, tokens, deltas[-1].finish_reason)


class _Trimmer:
    """Drops the white space that only sets a text off from the markup around it."""

    def __init__(self, strips_start: bool) -> None:
        self.strips_start, self.held = strips_start, ""

    def add(self, text: str) -> str:
        text = self.held + (text.lstrip() if self.strips_start else text)
        kept = text.rstrip()
        self.strips_start, self.held = self.strips_start and not kept, text[len(kept) :]
        return kept


class Markup:
    """How one model writes thoughts and calls."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._own = tokenizer, getattr(tokenizer, "response_template", None)
        self._dialect = dialect = dialect_of(tokenizer)
        written = json.dumps([it for name, it in self._own["fields"].items() if name != "content"] if self._own else [])
        written = written.replace("\\", "")
        if not self._own or (dialect is not JSON and dialect.sign in written):  # see `calls.py`
            tags = dialect.thought_tag, dialect.thought_end, dialect.call_start, dialect.call_end, STRING_MARK
            self._own, written = None, " ".join(tags)
        self.special_tokens = {token: it.content for token, it in tokenizer.added_tokens_decoder.items() if it.special}
        self.special_tags = {token: text for token, text in self.special_tokens.items() if text in written}
        self.knows_calls = dialect.call_start in str(tokenizer.chat_template)

    def in_order(self, conversation: Conversation) -> Conversation:
        """A compact template puts a message's text after its calls' results, and then takes the turn as over."""
        messages = []
        for message in conversation.messages:
            if self._dialect is COMPACT and message.get("tool_calls") and message["content"]:
                messages.append({key: value for key, value in message.items() if key != "tool_calls"})
                message = {"role": message["role"], "content": [], "tool_calls": message["tool_calls"]}
            messages.append(message)
        return replace(conversation, messages=messages)

    def parser_for(self, conversation: Conversation, prompt: list[int]) -> "Parser | None":
        """None if all of the answer is content."""
        thought, dialect, form = thought_after(prompt, self._tokenizer), self._dialect, conversation.form
        thinks_anywhere = bool(dialect.thought_label) and not form  # a bare tag is also a word that a page may have
        if not (self._own or form or conversation.tools or thinks_anywhere or thought is not Thought.OVER):
            return None
        if self._own:
            template, opening = self._own, self._tokenizer.decode(prompt[-_OPENING_TOKENS:])
        else:
            template = _template(dialect, thinks_anywhere)
            opening = dialect.thought_start + " " if thought is Thought.OPEN else ""
        absent = set() if conversation.tools else {_CALLS}
        if form and thought is Thought.OVER:
            absent.update(_THOUGHT_FIELDS)
        fields = {name: it for name, it in template["fields"].items() if name not in absent}
        if is_enforced := bool(form and form.tools):
            # As the grammar lays it out. No JSON string holds a line break, so a tag inside one is not taken for these.
            fields[_CALLS] = _call_field(dialect, dialect.line_break)
        read_as = JSON if self._own and not is_enforced else dialect
        return Parser(template | {"fields": fields}, opening, conversation, read_as)


def _call_field(dialect: Dialect, padding: str = "") -> dict[str, Any]:
    tags = {"open": dialect.call_start + padding, "close": padding + dialect.call_end}
    return tags | {"content": "json" if dialect is JSON else "text", "repeats": True}


def _template(dialect: Dialect, thinks_anywhere: bool) -> dict[str, Any]:
    start = ("" if thinks_anywhere else r"\A\s*") + re.escape(dialect.thought_tag)
    thought = {"open_pattern": start + (r"\w*" if dialect.thought_label else ""), "close": dialect.thought_end}
    fields = {_THOUGHT_FIELDS[0]: thought, _CALLS: _call_field(dialect), "content": {}}
    return {"start_anchor_pattern": r"\A", "fields": fields}


class Parser:
    """transformers' parser, except that from a call that cannot be read onwards, all is content."""

    def __init__(self, template: dict[str, Any], opening: str, conversation: Conversation, dialect: Dialect) -> None:
        self._parser: ResponseParser | None = ResponseParser(template, opening, tools=conversation.tools)
        call = template["fields"].get(_CALLS, {})
        self._dialect, self._is_enforced = dialect, bool(conversation.form and conversation.form.tools)
        self._tools = {it["function"]["name"]: it["function"].get("parameters") or {} for it in conversation.tools}
        openers = [call["open"]] if isinstance(call.get("open"), str) else call.get("open", [])
        self._call_start = call.get("open_pattern") or "|".join(map(re.escape, openers))
        self._thought, self._content = _Trimmer(True), _Trimmer(conversation.form is not None)
        self._unread, self._call_text = "", ""  # since the last text or call that was handed out
        self._has_content = self.is_thinking = False
        self.calls = 0
        self._take(self._parser.initial_events, Delta(0))

    def add(self, text: str, is_last: bool, delta: Delta) -> None:
        if self._parser is None:
            delta.content += text
            return
        self._unread += text
        try:
            self._take(self._parser.feed(text), delta)
            if is_last:
                self._take(self._parser.finalize()[1], delta)
                delta.content += "" if self.calls else self._content.held
        except (ValueError, LookupError, TypeError, RecursionError):
            found = re.search(self._call_start, self._unread)
            delta.content += self._content.held + self._unread[found.start() if found else 0 :]
            self._parser, self.is_thinking = None, False

    def _take(self, events: list[dict[str, Any]], delta: Delta) -> None:
        for event in events:
            kind, name = event["type"], event["field"]
            if name in _THOUGHT_FIELDS:
                self.is_thinking = kind != "region_close"
            if name != "content" and not self._has_content:
                self._content = _Trimmer(True)
            if kind == "region_chunk" and name == _CALLS:
                self._call_text += event["text"]
            elif kind == "region_chunk":
                self._unread = self._unread.partition(event["text"])[2]
                if name in _THOUGHT_FIELDS:
                    delta.thought += self._thought.add(event["text"])
                else:
                    delta.content += self._content.add(event["text"])
                    self._has_content = self._has_content or bool(delta.content)
            elif kind == "region_close" and name == _CALLS:
                for value in event["value"] if isinstance(event["value"], list) else [event["value"]]:
                    delta.calls.append(self._call(value))
                self._unread, self._call_text = self._unread.partition(self._call_text or "\0")[2], ""

    def _call(self, value: Any) -> ToolCall:
        if self._dialect is JSON:
            name, text = self._read_json(value)
        else:
            name, text = (
                read_xml(value, self._tools, self._is_enforced) if self._dialect is XML else read_compact(value)
            )
        if not (isinstance(name, str) and isinstance(parse_json(text), dict)):
            raise TypeError("A call has a name, and an object of arguments.")
        (name + text).encode()  # an escape may have spelt a lone surrogate
        self.calls += 1
        return ToolCall(f"call_{uuid.uuid4().hex[:24]}", self.calls - 1, name, text)

    def _read_json(self, value: Any) -> tuple[Any, str]:
        function = value["function"] if "function" in value else value  # noqa: SIM401 (it may not be a dict)
        name, arguments = function["name"], function.get("arguments", {})
        if self._is_enforced:  # as written, since a number may not survive being a float
            return name, self._call_text.partition(BEFORE_ARGUMENTS)[2].rstrip().removesuffix("}")
        return name, json.dumps(json.loads(arguments) if isinstance(arguments, str) else arguments, ensure_ascii=False)
