"""Finds the assistant's words in a rendered conversation, whether or not the template marks them.

A template is a black box, so it is asked: how does the text change when one answer is replaced by a probe?
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keenvl.engine.dialects import DIALECTS
from keenvl.processing.chat import Message
from keenvl.processing.text import BREAK

Span = tuple[int, int]

PROBE = "\ufdd2"  # A noncharacter, so no answer begins or ends as it does.
_THOUGHT_TAGS = tuple(it.thought_tag for it in DIALECTS)
_EMPTY_THOUGHT = re.compile(
    "|".join(rf"{re.escape(it.thought_start)}\s*{re.escape(it.thought_end)}\s*\Z" for it in DIALECTS)
)


@dataclass(frozen=True)
class Transcript:
    messages: list[Message]
    text: str
    render: Callable[[list[Message], dict[str, Any]], str]  # Takes template variables besides the caller's.

    def answers(self, first: int = 0) -> list[Span]:
        """Each answer from message `first` on: from where generation would start, through its end-of-turn token."""
        return [self._span(index) for index in self._turns(first)]

    def as_generated(self, first: int, spans: list[Span]) -> tuple[str, list[Span]]:
        """The text and its `spans`, adjusted so that each answer follows the tokens that it follows in `generate`."""
        openings = {len(prompt) for index in self._turns(first) if self.text.startswith(prompt := self._prompt(index))}
        text, moved, done = "", [], 0
        for start, end in spans:
            # Otherwise one token could hold both the end of the prompt and the start of the answer.
            lead = BREAK if start in openings else ""
            if (start, end) == spans[-1]:
                lead = self._skipped_thought(start) or lead
            text += self.text[done:start] + lead
            moved.append((len(text), len(text) + end - start))
            text, done = text + self.text[start:end], end
        return text + self.text[done:], moved

    def _turns(self, first: int) -> list[int]:
        return [index for index in range(first, len(self.messages)) if self.messages[index]["role"] == "assistant"]

    def _prompt(self, index: int, **variables: Any) -> str:
        """What `generate` is given in order to write message `index`."""
        if index == 0:
            raise ValueError("The conversation begins with an answer. Put a user or system message before it.")
        variables |= {"add_generation_prompt": True, "continue_final_message": False}
        return self.render(self.messages[:index], variables)

    def _skipped_thought(self, start: int) -> str:
        """The empty thought that a thinking model is prompted with, and that its template leaves out of an answer."""
        prompt = self._prompt(self._turns(0)[-1], enable_thinking=False)
        lead = prompt[start:] if prompt.startswith(self.text[:start]) else ""
        is_skipped = _EMPTY_THOUGHT.search(lead) and not self.text[start:].lstrip().startswith(_THOUGHT_TAGS)
        return lead + BREAK if is_skipped else ""

    def _span(self, index: int) -> Span:
        content = PROBE if isinstance(self.messages[index]["content"], str) else [{"type": "text", "text": PROBE}]
        upto = [*self.messages[:index], {"role": "assistant", "content": content}]
        before, found, after = self.render([*upto, *self.messages[index + 1 :]], {}).partition(PROBE)
        if not found:
            raise ValueError(f"This model's chat template would drop message {index}, which is an answer.")
        prompt = self._prompt(index)
        start = len(prompt) if self.text.startswith(prompt) else _agreement(before, self.text)
        end = len(self.text) - _agreement(after[::-1], self.text[start:][::-1])
        closing = self.render(upto, {"add_generation_prompt": False}).rpartition(PROBE)[2].rstrip()
        return start, end + (len(closing) if self.text.startswith(closing, end) else 0)


def _agreement(first: str, second: str) -> int:
    """How many characters the two begin with alike."""
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
