"""Finding the documents among files and folders, and choosing their pages."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from keenvl.ocr.output import FIGURE_LINK
from keenvl.processing.media.limits import DEFAULT_LIMITS, MediaError
from keenvl.processing.media.pdf import Pdf
from keenvl.processing.media.sources import HEAD_BYTES, HEIC, PDF, PICTURE, open_source

# A file with one of these is a document even if its content is not, so that a broken one is reported.
DOCUMENT_SUFFIXES = {
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".ico", ".j2k", ".jp2", ".jpeg", ".jpg", ".pbm", ".pdf", ".pgm", ".png",
    ".pnm", ".ppm", ".psd", ".qoi", ".tga", ".tif", ".tiff", ".webp",
}  # fmt: skip
_OUTPUT_SUFFIXES = {".md", ".jsonl"}


def _is_document(file: Path) -> bool:
    if file.suffix.lower() in DOCUMENT_SUFFIXES:
        return file.is_file() or not file.exists()  # a broken link is reported, and a pipe would wait for good
    if file.suffix in _OUTPUT_SUFFIXES or not file.is_file():
        return False
    try:
        with open_source(file, DEFAULT_LIMITS) as media:
            if media.content == PDF and not re.match(rb"(?s)%PDF-.*\d\s+obj", media.file.read(HEAD_BYTES)):
                Pdf(media, DEFAULT_LIMITS).close()  # raises for a text that only quotes the signature
            return media.content in (PICTURE, HEIC, PDF)
    except MediaError:
        return False


@dataclass(frozen=True)
class PageRanges:
    spans: tuple[range, ...]

    @classmethod
    def of(cls, pages: str | int | Iterable[int]) -> "PageRanges":
        text = ",".join(map(str, pages)) if isinstance(pages, Iterable) and not isinstance(pages, str) else str(pages)
        spans = []
        for part in text.split(","):
            found = re.fullmatch(r"\s*([0-9]+)\s*(-\s*([0-9]*)\s*)?", part)
            last = found and (found[3] or sys.maxsize - 1 if found[2] else found[1])
            if not (found and last and 1 <= int(found[1]) <= int(last)):
                raise ValueError(f"Pages count from 1, and are given as in 1-5,9,12-. {part!r:.40} is no such range.")
            spans.append(range(int(found[1]), int(last) + 1))
        return cls(tuple(spans))

    def among(self, count: int) -> list[int]:
        return sorted({number for span in self.spans for number in range(span.start, min(span.stop, count + 1))})


@dataclass
class Inputs:
    documents: dict[Path, Path] = field(default_factory=dict)  # each absolute path, and its path within its input
    skipped: int = 0
    problems: list[str] = field(default_factory=list)

    @classmethod
    def find(cls, paths: Iterable[Path]) -> "Inputs":
        """In an order that depends on the names alone, so that all ranks agree."""
        inputs = cls()
        for path in paths:
            if path.is_dir():
                inputs._walk(path)
            else:
                inputs._add(path, Path(path.name))
        return inputs

    def _add(self, file: Path, relative: Path) -> None:
        try:
            file.stat()
        except OSError as error:
            self._note(error)
        else:
            self.documents.setdefault(file.parent.resolve() / file.name, relative)

    def _note(self, error: OSError) -> None:
        self.problems.append(f"Cannot read {error.filename}: {error.strerror}.")

    def _walk(self, root: Path) -> None:
        visited = set()
        for parent, folders, names in os.walk(root, onerror=self._note, followlinks=True):
            if (real := Path(parent).resolve()) in visited:  # a link back
                folders.clear()
                continue
            visited.add(real)
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
                relative = file.relative_to(root)
                if FIGURE_LINK.fullmatch("/".join(relative.parts[-2:])):  # an earlier run's
                    continue
                if _is_document(file):
                    self._add(file, relative)
                else:
                    self.skipped += 1
