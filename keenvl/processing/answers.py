"""Finds the assistant's words in a rendered conversation, whether or not the template marks them.

A template is a black box, so it is asked: how does the text change when one answer is replaced by a probe?
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keenvl.engine.dialects import COMPACT, DIALECTS, RESULT_END, RESULT_START
from keenvl.processing.chat import Message
from keenvl.processing.text import BREAK

Span = tuple[int, int]

PROBE = "\ufdd2"  # A noncharacter, so no answer begins or ends as it does.
_THOUGHT_TAGS = tuple(it.thought_tag for it in DIALECTS)
_EMPTY_THOUGHT = re.compile(
    "|".join(rf"{re.escape(it.thought_start)}\s*{re.escape(it.thought_end)}\s*\Z" for it in DIALECTS)
)
_THOUGHT = re.compile(rf"{re.escape(COMPACT.thought_start)}(.*?){re.escape(COMPACT.thought_end)}", re.DOTALL)
# A model writes the first tag, to hand over to the tools, and nothing from there to the end of their last result.
_RESULT_END = rf"{re.escape(RESULT_END)}(?:<\|\w+\|>)*+"  # with the markers of its pictures
_RESULTS = re.compile(rf"(?<={re.escape(RESULT_START)}).*?{_RESULT_END}(?!{re.escape(RESULT_START)})", re.DOTALL)


@dataclass(frozen=True)
class Transcript:
    messages: list[Message]
    text: str
    render: Callable[[list[Message], dict[str, Any]], str]  # Takes template variables besides the caller's.

    def answers(self, first: int = 0) -> list[Span]:
        """Each answer from message `first` on: from where generation would start, through its end-of-turn token."""
        spans: list[Span] = []
        for start, end in map(self._span, self._turns(first)):
            edges = [start, *(at for it in _RESULTS.finditer(self.text, start, end) for at in it.span())]
            *parts, last = zip(edges[::2], [*edges[1::2], end], strict=True)
            spans += parts if parts and last[0] == end else [*parts, last]
        return spans

    def as_generated(self, first: int, spans: list[Span]) -> tuple[str, list[Span]]:
        """The text and its `spans`, adjusted so that each answer follows the tokens that it follows in `generate`."""
        openings = {len(prompt) for index in self._turns(first) if self.text.startswith(prompt := self._prompt(index))}
        text, moved, done = "", [], 0
        opener = self._opener_of_last_turn()
        turn_start = self._span(opener)[0]
        last_turn = next((start for start, end in spans if end > turn_start), None)
        for start, end in spans:
            # Otherwise one token could hold both the end of the prompt and the start of the answer.
            lead = BREAK if start in openings else ""
            if start == last_turn:
                lead = self._skipped_thought(opener, start) or lead
            text += self.text[done:start] + lead
            moved.append((len(text), len(text) + end - start))
            text, done = text + self.text[start:end], end
        return text + self.text[done:], moved

    def drops_last_thought(self) -> bool:
        """Templates leave earlier thoughts out by design. A compact one also strips any from an answer's text."""
        if (last := self.messages[-1])["role"] != "assistant":
            return False
        content = last["content"]
        texts = [content] if isinstance(content, str) else [item.get("text", "") for item in content]
        thoughts = [last.get("reasoning_content"), *(it for text in texts for it in _THOUGHT.findall(text))]
        return any(isinstance(thought, str) and thought.strip() not in self.text for thought in thoughts)

    def _turns(self, first: int) -> list[int]:
        return [index for index in range(first, len(self.messages)) if self.messages[index]["role"] == "assistant"]

    def _prompt(self, index: int, **variables: Any) -> str:
        """What `generate` is given in order to write message `index`."""
        if index == 0:
            raise ValueError("The conversation begins with an answer. Put a user or system message before it.")
        variables |= {"add_generation_prompt": True, "continue_final_message": False}
        return self.render(self.messages[:index], variables)

    def _opener_of_last_turn(self) -> int:
        """The last answer, or the call that it follows where a template keeps calls and results in one turn."""
        *earlier, index = self._turns(0)
        while earlier and re.search(_RESULT_END + r"\Z", self._prompt(index, enable_thinking=False)):
            index = earlier.pop()
        return index

    def _skipped_thought(self, index: int, start: int) -> str:
        """The empty thought that a thinking model is prompted with, and that its template leaves out of an answer."""
        prompt = self._prompt(index, enable_thinking=False)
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
