"""One HTML file, with each page beside its text."""

import base64
import io
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from html import escape
from pathlib import Path

from keenvl.ocr.journal import Journal
from keenvl.ocr.output import Page, parse
from keenvl.processing.media.document import load_pages
from keenvl.processing.media.limits import MediaError

LONGEST_EDGE = 1200
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>keenvl ocr</title>
<style>
body { font-family: system-ui, sans-serif; margin: 2rem }
section { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem; align-items: start; content-visibility: auto }
h2, .flags { grid-column: 1 / -1; font-size: 1rem; margin-bottom: 0 }
.flags { color: #b3261e }
img { max-width: 100%; border: 1px solid #ccc }
pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 0 }
</style>
"""


def _pictures(source: Path, numbers: set[int]) -> Iterator[tuple[int, tuple[str, list[str]]]]:
    """Each page's element, and what was not drawn. A pipe cannot be read again."""
    if not (numbers and source.is_file()):
        return
    try:
        pages = load_pages(source, longest_edge=LONGEST_EDGE)
    except (MediaError, ImportError):
        return
    with closing(pages):
        for number in range(1, min(len(pages), max(numbers)) + 1):
            if number not in numbers:
                pages.skip()
                continue
            try:
                (image := next(pages)).save(file := io.BytesIO(), "JPEG", quality=70)
            except MediaError as error:
                yield number, ("<p>No picture.</p>", [str(error)])
                continue
            data = base64.b64encode(file.getvalue()).decode()
            element = f'<img alt="Page {number}" src="data:image/jpeg;base64,{data}">'
            yield number, (element, image.info.get("undrawn", []))


def _sections(source: Path, pages: Sequence[Page]) -> Iterator[str]:
    pictures = dict(_pictures(source, {page.page for page in pages}))
    for page in pages:
        picture, notes = pictures.get(page.page, ("<p>No picture.</p>", []))
        told = escape(". ".join([", ".join(page.flags), *(page.notes or notes)]))
        flags = f'<p class="flags">{told}</p>' if page.flags else ""
        # A browser drops a line break that comes first in <pre>.
        text = f'<pre dir="auto">\n{escape(page.text)}</pre>'
        yield f"<section><h2>{escape(str(source))}, page {page.page}</h2>{flags}{picture}{text}</section>\n"


def may_replace(path: Path) -> bool:
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return not (head := file.read(len(_HEAD))) or b"<title>keenvl ocr</title>" in head


def _pages(journal: Journal) -> list[Page]:
    if journal.error is not None:  # any output is an earlier run's
        raise ValueError(journal.error)
    pages = parse((journal.folder / journal.output).read_text("utf-8-sig"), journal.format)
    return [replace(page, notes=page.notes or journal.notes.get(str(page.page), [])) for page in pages]


def write_report(path: Path, journals: Sequence[Journal]) -> None:
    """From the outputs, so that it covers what earlier runs read. Flagged pages come first."""
    documents, unread = [], []
    for journal in journals:
        try:
            documents.append((journal.source, _pages(journal)))
        except (OSError, ValueError, LookupError, TypeError) as error:  # the user may have edited it
            unread.append(f'<p class="flags">{escape(f"{journal.source} has no output to show: {error}")}</p>\n')
    flags = [bool(page.flags) for _, pages in documents for page in pages]
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines([_HEAD, f"<h1>{len(flags)} pages, {sum(flags)} flagged</h1>\n", *unread])
        for are_flagged in (True, False):
            for source, pages in documents:
                file.writelines(_sections(source, [page for page in pages if bool(page.flags) == are_flagged]))
