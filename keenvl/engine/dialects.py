"""The ways in which models mark thoughts and tool calls. A chat template tells which is its model's."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Dialect:
    sign: str  # which only a template in this dialect holds
    thought_tag: str = "<think>"
    thought_label: str = ""  # the word after that tag
    thought_end: str = "</think>"
    call_start: str = "<tool_call>"
    call_end: str = "</tool_call>"
    line_break: str = "\n"  # inside a call's tags, and between calls

    @property
    def thought_start(self) -> str:
        return self.thought_tag + self.thought_label


STRING_MARK = '<|"|>'
RESULT_START, RESULT_END = "<|tool_response>", "<tool_response|>"  # a compact template has results in the model's turn
# {"name": "zoom", "arguments": {"on": "cat"}}
JSON = Dialect("<tool_call>")
# <function=zoom>\n<parameter=on>\ncat\n</parameter>\n</function>
XML = Dialect("<function=")
# call:zoom{on:<|"|>cat<|"|>}
COMPACT = Dialect("<|tool_call>", "<|channel>", "thought", "<channel|>", "<|tool_call>", "<tool_call|>", "")
DIALECTS = COMPACT, XML, JSON


def dialect_of(tokenizer: Any) -> Dialect:
    template = str(tokenizer.chat_template)
    return next((dialect for dialect in DIALECTS if dialect.sign in template), JSON)
