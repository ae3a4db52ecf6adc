"""Renders the pages of a PDF with PDFium."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from PIL import Image

from keenvl.processing.media.limits import MediaLimits, unreadable
from keenvl.processing.media.sources import MediaFile

POINTS_PER_INCH = 72
TRAILER_BYTES = 2**16  # Some writers pad a file after its end marker.
PAGES_PER_OPENING = 16  # PDFium keeps the data of every page that it has drawn until the document is closed.

_pdfium_lock = threading.RLock()  # PDFium is not thread-safe, even across documents.


class Pdf:
    def __init__(self, media: MediaFile, limits: MediaLimits) -> None:
        self._media, self._limits = media, limits
        self._document: Any = None
        self._rendered = 0
        media.file.seek(max(0, media.file.seek(0, io.SEEK_END) - TRAILER_BYTES))
        if b"%%EOF" not in media.file.read():  # PDFium would repair the file, and draw the lost pages blank.
            raise unreadable(media.name, "the file is cut short")
        with self._pdfium(media.name) as pdfium:
            self.page_count = len(self._open(pdfium))

    def render(self, index: int, dpi: float, longest_edge: int | None) -> Image.Image:
        name = f"page {index + 1} of {self._media.name}"
        with self._pdfium(name) as pdfium:
            self._rendered += 1
            if self._rendered % PAGES_PER_OPENING == 0:
                self._open(pdfium)
            with closing(self._document[index]) as page:
                points = page.get_size()
                scale = min(dpi / POINTS_PER_INCH, (longest_edge or math.inf) / max(points))
                scale *= 1 - 1e-9  # Sides are rounded up, so float error could add a pixel.
                self._limits.check("max_pixels", math.prod(math.ceil(side * scale) for side in points), name)
                with closing(page.render(scale=scale, rev_byteorder=True)) as bitmap:
                    return bitmap.to_pil().convert("RGB")

    def close(self) -> None:
        with _pdfium_lock:
            if self._document is not None:
                self._document.close()
                self._document = None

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
