"""Renders the pages of a PDF with PDFium."""

import io
import math
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from PIL import Image

from keenvl.processing.media.limits import MediaLimits, unreadable
from keenvl.processing.media.pdf.typefaces import Typefaces
from keenvl.processing.media.pixels import Size
from keenvl.processing.media.sources import MediaFile

POINTS_PER_INCH = 72
BLOCK_BYTES, OVERLAP_BYTES = 2**16, 64
PDF_BODY = re.compile(rb"%PDF-\d|\d\s+\d+\s+obj\b|\bendobj\b|(?<!\S)xref\s+\d")
PAGES_PER_OPENING = 16  # PDFium keeps the data of every page that it has drawn until the document is closed.

_pdfium_lock = threading.RLock()  # PDFium is not thread-safe, even across documents.


class _Opening(NamedTuple):
    """PDFium keeps the fonts that a document first got, so other substitutes need it opened again."""

    document: Any
    substitutes: dict[bytes, Path]
    present: dict[bytes, set[str]]  # The letters that each font is known to have.


class Pdf:
    def __init__(self, media: MediaFile, limits: MediaLimits) -> None:
        self._media, self._limits = media, limits
        self._openings: list[_Opening] = []  # One without substitutes, and then the last one with any.
        self._rendered = 0
        if not _is_whole(media.file):  # PDFium would draw the lost pages blank, or read an older version.
            raise unreadable(media.name, "the file is cut short")
        with self._pdfium(media.name) as pdfium:
            from keenvl.processing.media.pdf.streams import WatchedFile
            from keenvl.processing.media.pdf.structure import Structure

            self._file = WatchedFile(media.file)
            self._typefaces = Typefaces()
            self.page_count = len(self._opened(pdfium, {}).document)
            self._structure = Structure(media.file, self.page_count)

    def size(self, index: int, dpi: float) -> Size:
        """The width and height that `render` gives, without reading what is on the page."""
        name = self._page_name(index)
        with self._pdfium(name) as pdfium:
            return self._scale(self._opened(pdfium, {}).document.get_page_size(index), dpi, None, name)[1]

    def render(self, index: int, dpi: float, longest_edge: int | None, with_text: bool) -> Image.Image:
        name = self._page_name(index)
        with self._pdfium(name) as pdfium, ExitStack() as resources:
            from keenvl.processing.media.pdf.page import Page
            from keenvl.processing.media.pdf.substitutes import offered, substitutes_for

            self._rendered += 1
            if self._rendered % PAGES_PER_OPENING == 0:
                self.close()
            opening = self._opened(pdfium, {})
            self._file.reads.clear()
            loaded = resources.enter_context(closing(opening.document[index]))
            scale, _ = self._scale(loaded.get_size(), dpi, longest_edge, name)
            page = Page(loaded, resources, opening.present, self._structure, index)
            is_damaged = self._structure.has_damaged_content(index, self._file.reads, page.objects)
            if substitutes := substitutes_for(page.glyphs.lacking, self._typefaces):
                resources.close()
                resources.enter_context(offered(substitutes))
                opening = self._opened(pdfium, substitutes)
                loaded = resources.enter_context(closing(opening.document[index]))
                page = Page(loaded, resources, opening.present, self._structure, index)
            image = page.draw(scale, self._typefaces, name, self._limits, is_damaged)
            if with_text:
                image.info["text"] = page.text()
            return image

    def close(self) -> None:
        with _pdfium_lock:
            while self._openings:
                self._openings.pop().document.close()

    def _page_name(self, index: int) -> str:
        return f"page {index + 1} of {self._media.name}"

    def _scale(
        self, points: tuple[float, float], dpi: float, longest_edge: int | None, name: str
    ) -> tuple[float, Size]:
        """Pixels to the point, and the page's size in pixels, which must be within the limits."""
        scale = min(dpi / POINTS_PER_INCH, (longest_edge or math.inf) / max(points))
        scale *= 1 - 1e-9  # Sides are rounded up, so float error could add a pixel.
        width, height = (math.ceil(side * scale) for side in points)
        self._limits.check("max_pixels", width * height, name)
        return scale, (width, height)

    def _opened(self, pdfium: Any, substitutes: dict[bytes, Path]) -> _Opening:
        for opening in self._openings:
            if opening.substitutes == substitutes:
                return opening
        if len(self._openings) > 1:
            self._openings.pop().document.close()
        self._openings.append(opening := _Opening(pdfium.PdfDocument(self._file), substitutes, {}))
        opening.document.init_forms()  # Without this, filled-in fields are left blank.
        return opening

    @contextmanager
    def _pdfium(self, name: str) -> Iterator[Any]:
        try:
            import pypdf  # noqa: F401
            import pypdfium2
        except ImportError as error:
            raise ImportError(f"Reading {name} needs `pip install pypdfium2 pypdf`.") from error
        with _pdfium_lock:
            try:
                yield pypdfium2
            except pypdfium2.PdfiumError as error:
                if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
                    raise unreadable(name, "it is password-protected") from None
                raise unreadable(name, f"the PDF is damaged or has no pages ({error})") from error


def _is_whole(file: IO[bytes]) -> bool:
    """Each save appends objects and an end marker. Padding may follow the last marker, but no more objects."""
    for start in reversed(range(0, file.seek(0, io.SEEK_END), BLOCK_BYTES)):
        file.seek(start)
        _, marker, rest = file.read(BLOCK_BYTES + OVERLAP_BYTES).rpartition(b"%%EOF")
        if PDF_BODY.search(rest):
            return False
        if marker:
            return True
    return False
