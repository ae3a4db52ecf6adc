"""A page's result, and the text of a document's output file."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Format = Literal["markdown", "jsonl"]
SUFFIXES: dict[Format, str] = {"markdown": ".md", "jsonl": ".jsonl"}
TOKEN_LIMIT, LOOP, EMPTY = "token_limit", "loop", "empty"
UNDRAWN, UNCONVERTED, FAILED = "undrawn", "unconverted", "failed"
FIGURE_LINK = re.compile(r"figures/[0-9a-f]{16}\.png")
_PAGE_COMMENT = re.compile(r"^<!-- page (\d+)(?:: ([a-z_, ]+))? -->$", re.MULTILINE)
# A line of a page's text that looks like one is written with a space before it.
_LOOKALIKE = r"(?= *<!-- page \d.*-->(?![^\r\n]))"
_TO_INDENT, _INDENT = re.compile(rf"(?<![^\r\n]){_LOOKALIKE}"), re.compile(rf"(?<![^\r\n]) {_LOOKALIKE}")

Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the page's sides


@dataclass(frozen=True)
class Block:
    kind: str
    box: Box
    text: str


@dataclass(frozen=True)
class Page:
    page: int  # from 1
    text: str
    tokens: int
    flags: list[str]
    notes: list[str] = field(default_factory=list)  # the flags' causes and remedies
    blocks: list[Block] = field(default_factory=list)
    figures: dict[str, bytes] = field(default_factory=dict, repr=False)  # PNG files, by their links in `text`

    def to_record(self) -> dict[str, Any]:
        extras = {"notes": self.notes, "blocks": list(map(asdict, self.blocks))}
        record = {"page": self.page, "text": self.text, "tokens": self.tokens, "flags": self.flags}
        return record | {name: value for name, value in extras.items() if value}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Page":
        blocks = [Block(block["kind"], tuple(block["box"]), block["text"]) for block in record.get("blocks", ())]
        return cls(record["page"], record["text"], record["tokens"], record["flags"], record.get("notes", []), blocks)


def figure_link(png: bytes) -> str:
    """Named by its content, so that no figure replaces another."""
    return f"figures/{hashlib.sha256(png).hexdigest()[:16]}.png"


def _markdown(page: Page, is_alone: bool) -> str:
    text = _TO_INDENT.sub(" ", page.text)
    if is_alone and page.page == 1 and not page.flags:
        return text
    flags = f": {', '.join(page.flags)}" if page.flags else ""
    return f"<!-- page {page.page}{flags} -->\n\n{text}".rstrip()


def to_markdown(pages: Sequence[Page]) -> str:
    return "\n\n".join(_markdown(page, len(pages) == 1) for page in pages) + "\n"


def render(source: Path, pages: Sequence[Page], format: Format) -> str:
    if format == "markdown":
        return to_markdown(pages)
    return "".join(json.dumps({"source": str(source), **page.to_record()}, ensure_ascii=False) + "\n" for page in pages)


def parse(content: str, format: Format) -> list[Page]:
    """The pages of an output. Markdown keeps only their numbers, texts and flags."""
    if format == "jsonl":
        return [Page.from_record(json.loads(line)) for line in content.split("\n") if line.strip()]
    first, *rest = _PAGE_COMMENT.split(content)
    pages = [Page(1, _INDENT.sub("", first).strip(), 0, [])] if first.strip() or not rest else []
    for number, flags, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        pages.append(Page(int(number), _INDENT.sub("", text).strip(), 0, flags.split(", ") if flags else []))
    return pages
