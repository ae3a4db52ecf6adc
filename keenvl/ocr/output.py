"""A page's result, and the text of a document's output file."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np

Format = Literal["markdown", "jsonl"]
SUFFIXES: dict[Format, str] = {"markdown": ".md", "jsonl": ".jsonl"}
TOKEN_LIMIT, LOOP, FAILED = "token_limit", "loop", "failed"

# A few empty table rows repeat too, so a loop has to be long.
LOOP_TOKENS, LOOP_REPEATS, LONGEST_PERIOD = 256, 4, 512


@dataclass(frozen=True)
class Page:
    page: int  # from 1
    text: str
    tokens: int
    flags: list[str]


def has_loop(tokens: Sequence[int]) -> bool:
    ids = np.asarray(tokens)
    for period in range(1, min(LONGEST_PERIOD, len(ids) // LOOP_REPEATS) + 1):
        repeats = (ids[period:] == ids[:-period]).tobytes()
        if b"\1" * (max(LOOP_TOKENS, LOOP_REPEATS * period) - period) in repeats:
            return True
    return False


def _markdown(page: Page, is_alone: bool) -> str:
    if is_alone and not page.flags:
        return page.text
    flags = f": {', '.join(page.flags)}" if page.flags else ""
    return f"<!-- page {page.page}{flags} -->\n\n{page.text}".rstrip()


def render(source: Path, pages: Sequence[Page], format: Format) -> str:
    if format == "markdown":
        return "\n\n".join(_markdown(page, len(pages) == 1) for page in pages) + "\n"
    return "".join(json.dumps({"source": str(source), **asdict(page)}, ensure_ascii=False) + "\n" for page in pages)
