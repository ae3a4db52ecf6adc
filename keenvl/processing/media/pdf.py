"""Renders the pages of a PDF with PDFium."""

import io
import math
import re
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

from PIL import Image

from keenvl.processing.media.limits import MediaLimits, unreadable
from keenvl.processing.media.pixels import Size
from keenvl.processing.media.sources import MediaFile

POINTS_PER_INCH = 72
BLOCK_BYTES, OVERLAP_BYTES = 2**16, 64
PDF_BODY = re.compile(rb"%PDF-\d|\d\s+\d+\s+obj\b|\bendobj\b|(?<!\S)xref\s+\d")
PAGES_PER_OPENING = 16  # PDFium keeps the data of every page that it has drawn until the document is closed.
MAX_TEXT_CHARACTERS = 50_000  # A dense newspaper page has about 30,000.
XFA_FORM = (
    "It only stands in for an XFA form, which PDFium cannot lay out:"
    " open the form in Adobe Acrobat Reader or Firefox, and print it to a new PDF."
)

_pdfium_lock = threading.RLock()  # PDFium is not thread-safe, even across documents.


class Pdf:
    def __init__(self, media: MediaFile, limits: MediaLimits) -> None:
        self._media, self._limits = media, limits
        self._document: Any = None
        self._rendered = 0
        if not _is_whole(media.file):  # PDFium would draw the lost pages blank, or read an older version.
            raise unreadable(media.name, "the file is cut short")
        with self._pdfium(media.name) as pdfium:
            self.page_count = len(self._open(pdfium))

    def size(self, index: int, dpi: float) -> Size:
        """The width and height that `render` gives, without reading what is on the page."""
        name = self._page_name(index)
        with self._pdfium(name):
            return self._scale(self._document.get_page_size(index), dpi, None, name)[1]

    def render(self, index: int, dpi: float, longest_edge: int | None, with_text: bool) -> Image.Image:
        name = self._page_name(index)
        with self._pdfium(name) as pdfium:
            self._rendered += 1
            if self._rendered % PAGES_PER_OPENING == 0:
                self._open(pdfium)
            with closing(self._document[index]) as page:
                scale, _ = self._scale(page.get_size(), dpi, longest_edge, name)
                with closing(page.render(scale=scale, rev_byteorder=True)) as bitmap:
                    image = bitmap.to_pil().convert("RGB")
                if image.getcolors(1):  # Blank, unless PDFium has silently left out a scan.
                    pictures = page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])
                    if not all(self._decodes(picture, pdfium) for picture in pictures):
                        raise unreadable(name, "a picture on it is damaged")
                if self._document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
                    image.info["undrawn"] = [XFA_FORM]
                if with_text:
                    image.info["text"] = _text_of(page)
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

    def _decodes(self, picture: Any, pdfium: Any) -> bool:
        try:
            if 0 < math.prod(picture.get_px_size()) <= self._limits.max_pixels:
                picture.get_bitmap().close()
                if picture.get_filters()[:1] == ["FlateDecode"]:  # PDFium gives black for what it cannot inflate.
                    zlib.decompressobj().decompress(picture.get_data(), 1)
        except (pdfium.PdfiumError, zlib.error):
            return False
        return True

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


def _text_of(page: Any) -> str:
    """In the order of drawing, which is how writers keep columns apart. PDFium sorts only within a line."""
    with closing(page.get_textpage()) as layer:
        text = layer.get_text_range(count=min(layer.count_chars(), MAX_TEXT_CHARACTERS))
    return text.replace("\r\n", "\n").replace("\ufffe", "")  # U+FFFE marks a word that was split between lines.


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
