"""Renders conversations with a checkpoint's chat template, and refuses what the template would drop."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError
from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import _get_template_variables, render_jinja_template

from keenvl.engine.dialects import COMPACT, XML
from keenvl.processing.answers import Span, Transcript
from keenvl.processing.chat import MediaItem, Message, as_batch, escape_messages, split_media, with_parsed_arguments
from keenvl.processing.text import Escaper

RENDERER_ARGUMENTS = frozenset({"add_generation_prompt", "continue_final_message"})


class _RenderingError(ValueError, TemplateError, TypeError):
    """A ValueError that is still caught by TRL, which probes what a template takes by the other two."""


@dataclass(frozen=True)
class RenderedChat:
    prompt: str
    media: list[MediaItem]
    answers: list[Span]  # The spans of the prompt that are the assistant's.


@dataclass(frozen=True)
class Template:
    source: str
    tokenizer: TokenizersBackend
    protected: Collection[str] | None  # Strings to escape in messages, besides control tokens. None escapes nothing.
    stand_in: tuple[str, str] | None  # For a template that knows no video: its image marker, and a video's, as long.
    video_text: str | None = None  # Where the template is to take a video's marker as a piece of text.

    @property
    def variables(self) -> frozenset[str]:
        """Those that a caller may give."""
        return self._read_variables | ({"enable_thinking"} if self._has_thinking_mode else set())

    @property
    def _read_variables(self) -> frozenset[str]:
        with self._naming_errors():
            return RENDERER_ARGUMENTS | _get_template_variables(self.source)

    @property
    def _has_thinking_mode(self) -> bool:
        """ERNIE's Thinking model has `options.thinking_mode` where others have `enable_thinking`."""
        return "thinking_mode" in self.source and "options" in self._read_variables

    def split_arguments(self, kwargs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arguments that rendering reads, and the rest."""
        read = self.variables
        for name in ("tools", "documents"):
            if name not in read and kwargs.pop(name, None):
                raise ValueError(f"This model's chat template has no place for `{name}`.")
        variables = {"add_generation_prompt": False} | {key: kwargs[key] for key in kwargs.keys() & read}
        if variables["add_generation_prompt"] and variables.get("continue_final_message"):
            raise ValueError("Give `add_generation_prompt` or `continue_final_message`, not both.")
        return variables, {key: kwargs[key] for key in kwargs.keys() - read}

    def render(
        self, conversation: Any, variables: dict[str, Any], find_answers: bool
    ) -> tuple[list[RenderedChat], bool]:
        """Render one conversation or a batch, and say which it was."""
        conversations, is_batched = as_batch(conversation)
        chats = []
        for messages, media in map(split_media, conversations):
            transcript, spans = self._transcribe(messages, variables, find_answers)
            if find_answers and not self._marks_answers:
                spans = transcript.answers()
            chats.append(self._with_media(transcript.text, media, spans))
        return chats, is_batched

    def render_example(
        self, messages: list[Message], media: list[MediaItem], variables: dict[str, Any], first: int
    ) -> RenderedChat:
        """Render a conversation to train on, with the answers from message `first` on."""
        self._check_read("reasoning_content", messages, first)
        transcript, marked = self._transcribe(messages, variables, find_answers=True)
        if transcript.drops_last_thought():
            raise ValueError(
                "This model's chat template would drop the thought of the last answer. "
                "Put it in `reasoning_content`, with a template that writes that."
            )
        spans = transcript.answers(first)
        if self._marks_answers:
            spans = [(start, end) for start, end in marked if end > spans[0][0]]
        text, spans = transcript.as_generated(first, spans)
        return self._with_media(text, media, spans)

    @property
    def _marks_answers(self) -> bool:
        return re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source) is not None

    def _transcribe(
        self, messages: list[Message], variables: dict[str, Any], find_answers: bool
    ) -> tuple[Transcript, list[Span]]:
        """The rendered conversation and, if asked, the spans that the template marks as the assistant's."""
        if XML.sign in self.source or COMPACT.sign in self.source:  # which write each argument apart
            messages = list(map(with_parsed_arguments, messages))
        if self.protected is not None:
            control_tokens = self._control_tokens().union(self.protected)
            variables = Escaper(control_tokens).escape(variables)
            messages = escape_messages(messages, control_tokens, self._structural(control_tokens, self.protected))
        messages = [self._with_known_items(message) for message in messages]
        self._check_roles(messages, variables)
        messages = self._with_readable_system_text(messages, variables)
        self._check_read("tool_calls", messages)
        text, marked = self._render(messages, variables, find_answers and self._marks_answers)
        return Transcript(messages, text, lambda turns, more: self._render(turns, variables | more)[0]), marked

    def _with_known_items(self, message: Message) -> Message:
        """Write each picture and video in a form that the template knows."""
        if not isinstance(content := message.get("content"), list):
            return message
        return message | {"content": [item if item["type"] == "text" else self._item(item["type"]) for item in content]}

    def _item(self, kind: str) -> dict[str, Any]:
        if kind == "video" and self.video_text:
            return {"type": "text", "text": self.video_text}
        kind = "image" if self.stand_in else kind
        knows_only_urls = f"{kind}_url" in self.source and not re.search(f"['\"]{kind}['\"]", self.source)
        return {"type": f"{kind}_url", f"{kind}_url": {"url": ""}} if knows_only_urls else {"type": kind}

    def _with_readable_system_text(self, messages: list[Message], variables: dict[str, Any]) -> list[Message]:
        """Some templates read only the first item of a system message, and some print a list as Python does."""
        first, *others = messages
        items = first["content"]
        if first["role"] not in ("system", "developer") or not isinstance(items, list):
            return messages
        if any(item["type"] != "text" for item in items):
            return messages
        probes = [f"probe\t{index}probe" for index in range(len(items))]  # a printed list has the tab escaped
        probed = first | {"content": [{"type": "text", "text": probe} for probe in probes]}
        prompt, _ = self._render([probed, *others], variables | {"continue_final_message": False})
        if all(probe in prompt for probe in probes):
            return messages
        return [first | {"content": "".join(item["text"] for item in items)}, *others]

    def _with_media(self, text: str, media: list[MediaItem], answers: list[Span]) -> RenderedChat:
        return RenderedChat(_mark_videos(text, media, *self.stand_in) if self.stand_in else text, media, answers)

    def _render(
        self, messages: list[Message], variables: dict[str, Any], find_answers: bool = False
    ) -> tuple[str, list[Span]]:
        with self._naming_errors():
            if "enable_thinking" in variables and self._has_thinking_mode:
                mode = {"thinking_mode": "open" if variables["enable_thinking"] else "close"}
                variables = variables | {"options": {**variables.get("options", {}), **mode}}
            prompts, answers = render_jinja_template(
                conversations=[messages],
                chat_template=self.source,
                return_assistant_tokens_mask=find_answers,
                **self.tokenizer.special_tokens_map | variables,
            )
        return prompts[0], answers[0] if find_answers else []

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        name = f"The chat template for {self.tokenizer.name_or_path or 'this model'}"
        try:
            yield
        except TemplateSyntaxError as error:
            raise _RenderingError(f"{name} has a syntax error on line {error.lineno}: {error.message}") from error
        except Exception as error:  # A template is a program, and may raise anything.
            raise _RenderingError(f"{name} cannot render this conversation: {error}") from error

    def _control_tokens(self) -> frozenset[str]:
        """Special tokens, and the tags in the template, such as `<tool_response>`, that are tokens of their own."""
        backend = self.tokenizer.backend_tokenizer
        special = (token.content for token in backend.get_added_tokens_decoder().values() if token.special)
        tags = (tag for tag in re.findall(r"<[^<>\s]+>", self.source) if backend.token_to_id(tag) is not None)
        return frozenset({*special, *tags})

    def _structural(self, control_tokens: frozenset[str], protected: Collection[str]) -> frozenset[str]:
        """The tokens that lay out a conversation: its turns, its ends, and its pictures and videos."""
        named = (token for token in self.tokenizer.special_tokens_map.values() if isinstance(token, str))
        return frozenset({*protected, *named, *(token for token in control_tokens if token in self.source)})

    def _check_read(self, key: str, messages: list[Message], first: int = 0) -> None:
        for index, message in enumerate(messages[first:], start=first):
            if message.get(key) and key not in self.source:
                raise ValueError(f"This model's chat template would drop the `{key}` of message {index}.")

    def _check_roles(self, messages: list[Message], variables: dict[str, Any]) -> None:
        """Templates skip a role that they don't know, and some skip all but a leading system message."""
        probes = {
            index: f"probe{index}probe"
            for index, message in enumerate(messages)
            if message["role"] not in ("user", "assistant")
        }
        if not probes:
            return
        probed = [turn | {"content": probes[at]} if at in probes else turn for at, turn in enumerate(messages)]
        prompt, _ = self._render(probed, variables)
        for index, probe in probes.items():
            if probe not in prompt:
                role = messages[index]["role"]
                raise ValueError(f"This model's chat template would drop message {index}, whose role is {role!r}.")


def _mark_videos(prompt: str, media: list[MediaItem], image_marker: str, video_marker: str) -> str:
    markers = (video_marker if item.kind == "video" else image_marker for item in media)
    return re.sub(re.escape(image_marker), lambda _: next(markers, image_marker), prompt)
