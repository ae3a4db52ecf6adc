"""Hands PDFium an installed font in place of one that a PDF names but does not embed.

PDFium finds one itself only in the system's folders, and only by its name or if the PDF declares a CJK character set.
"""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import pypdfium2

from keenvl.processing.media.pdf.typefaces import Typefaces

# PDFium asks for these by the names of the standard fonts.
STANDARD_NAMES = re.compile(rb"(arial|timesnewroman|couriernew)(?:ps|mt|bold|italic)*")
STANDARD_FAMILIES = {b"arial": b"helvetica", b"timesnewroman": b"times", b"couriernew": b"courier"}

_offered: dict[bytes, Path] = {}  # By family. PDFium's lock guards it.


def substitutes_for(lacking: dict[bytes, set[str]], typefaces: Typefaces) -> dict[bytes, Path]:
    """A font for each family that lacks characters. It follows from one page alone, whichever were read before."""
    needed: dict[bytes, set[str]] = {}
    for name, characters in lacking.items():
        needed.setdefault(_family(name), set()).update(characters)
    best = {family: typefaces.best_for(characters)[0] for family, characters in needed.items()}
    return {family: path for family, path in best.items() if path and _install()}


@contextmanager
def offered(substitutes: dict[bytes, Path]) -> Iterator[None]:
    """PDFium has one source of fonts for the whole process, and other documents must not see this choice."""
    _offered.update(substitutes)
    try:
        yield
    finally:
        _offered.clear()


def _family(name: bytes) -> bytes:
    family = re.split(rb"[-,]", re.sub(rb"^[A-Z]{6}\+|[ @]", b"", name))[0].lower()
    return STANDARD_FAMILIES[match[1]] if (match := STANDARD_NAMES.fullmatch(family)) else family


@cache
def _install() -> bool:
    """Wrap PDFium's source of fonts, which is left alone until some page needs it."""
    if not hasattr(pypdfium2, "PdfSysfontBase"):  # Early releases of pypdfium2 5.
        return False
    files: list[Path] = []  # A handle of ours is a place in this list, from 1, which is too low to be a pointer.

    class Source(pypdfium2.PdfSysfontBase):
        def MapFont(self, this: Any, weight: int, italic: int, charset: int, pitch: int, face: Any, exact: Any) -> Any:
            asked = _family(ctypes.string_at(face))
            for family, path in _offered.items():
                if family == asked or (asked and family.startswith(asked)):  # PDFium drops a "Bold" from the end.
                    if path not in files:
                        files.append(path)
                    return files.index(path) + 1
            return super().MapFont(this, weight, italic, charset, pitch, face, exact)

        def GetFontData(self, this: Any, handle: int, table: int, buffer: Any, size: int) -> int:
            if handle > len(files):
                return super().GetFontData(this, handle, table, buffer, size)
            if not table:  # The whole file. Of a collection, PDFium then takes the first font.
                with suppress(OSError), files[handle - 1].open("rb") as file:
                    return _give(file.read(size), buffer, size) if size else file.seek(0, 2)
            return 0

        def GetFaceName(self, this: Any, handle: int, buffer: Any, size: int) -> int:
            if handle > len(files):
                return super().GetFaceName(this, handle, buffer, size)
            return _give(b"Substitute %d\0" % handle, buffer, size)  # PDFium caches a font under this name.

        def GetFontCharset(self, this: Any, handle: int) -> int:
            return super().GetFontCharset(this, handle) if handle > len(files) else 0

        def DeleteFont(self, this: Any, handle: int) -> None:
            if handle > len(files):
                super().DeleteFont(this, handle)

    Source(pypdfium2.PdfSysfontBase.SINGLETON).setup()
    return True


def _give(data: bytes, buffer: Any, size: int) -> int:
    if len(data) <= size:
        ctypes.memmove(buffer, data, len(data))
    return len(data)
