"""Renders the pages of a PDF with PDFium."""

import io
import math
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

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


class Pdf:
    def __init__(self, media: MediaFile, limits: MediaLimits) -> None:
        self._media, self._limits = media, limits
        self._document: Any = None
        self._rendered = 0
        self._present: dict[bytes, set[str]] = {}
        if not _is_whole(media.file):  # PDFium would draw the lost pages blank, or read an older version.
            raise unreadable(media.name, "the file is cut short")
        with self._pdfium(media.name) as pdfium:
            from keenvl.processing.media.pdf.substitutes import Substitutes

            self._typefaces = Typefaces()
            self._substitutes = Substitutes(self._typefaces)
            self.page_count = len(self._open(pdfium))

    def size(self, index: int, dpi: float) -> Size:
        """The width and height that `render` gives, without reading what is on the page."""
        name = self._page_name(index)
        with self._pdfium(name):
            return self._scale(self._document.get_page_size(index), dpi, None, name)[1]

    def render(self, index: int, dpi: float, longest_edge: int | None, with_text: bool) -> Image.Image:
        name = self._page_name(index)
        with self._pdfium(name) as pdfium, self._substitutes.offered(), ExitStack() as resources:
            from keenvl.processing.media.pdf.page import Page

            self._rendered += 1
            if self._rendered % PAGES_PER_OPENING == 0:
                self._open(pdfium)
            loaded = resources.enter_context(closing(self._document[index]))
            scale, _ = self._scale(loaded.get_size(), dpi, longest_edge, name)
            page = Page(loaded, resources, self._present)
            if self._substitutes.choose(page.glyphs.lacking):
                resources.close()
                self._present.clear()
                page = Page(resources.enter_context(closing(self._open(pdfium)[index])), resources, self._present)
            image = page.draw(scale, self._typefaces, name, self._limits)
            if with_text:
                image.info["text"] = page.text()
            return image

    def close(self) -> None:
        with _pdfium_lock:
            if self._document is not None:
                self._document.close()
                self._document = None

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

    def _open(self, pdfium: Any) -> Any:
        self.close()
        self._document = pdfium.PdfDocument(self._media.file)
        self._document.init_forms()  # Without this, filled-in fields are left blank.
        return self._document

    @contextmanager
    def _pdfium(self, name: str) -> Iterator[Any]:
        try:
            import pypdfium2
        except ImportError as error:
            raise ImportError(f"Reading {name} needs `pip install pypdfium2`.") from error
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
