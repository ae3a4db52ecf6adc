"""Draws one page, supplying what PDFium would leave out and reporting what is still missing."""

import ctypes
import re
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import Any

from PIL import Image
from pypdfium2 import PdfiumError, raw

from keenvl.processing.media.limits import MediaLimits, unreadable
from keenvl.processing.media.pdf.appearances import supply_appearances
from keenvl.processing.media.pdf.glyphs import Glyphs
from keenvl.processing.media.pdf.objects import Objects
from keenvl.processing.media.pdf.scans import has_damaged_picture
from keenvl.processing.media.pdf.structure import Structure
from keenvl.processing.media.pdf.typefaces import Typefaces

MAX_TEXT_CHARACTERS = 50_000  # A dense newspaper page has about 30,000.
XFA_NOTICE = re.compile(r"Please wait\.\.\.|requires Adobe Reader")
XFA_FORM = (
    "It only stands in for an XFA form, which PDFium cannot lay out:"
    " open the form in Adobe Acrobat Reader or Firefox, and print it to a new PDF."
)
DAMAGED_CONTENT = "All or part of what is on it is left out, because the PDF is damaged: get another copy of the file."
PICTURE_REMEDY = "get another copy of the file, or print it to a new PDF from a viewer that shows the picture"


class Page:
    """Valid within the lock on PDFium, until `resources` is closed."""

    def __init__(
        self, page: Any, resources: ExitStack, present: dict[bytes, set[str]], structure: Structure, index: int
    ) -> None:
        self._page, self._structure, self._index = page, structure, index
        self._layer = cache(lambda: resources.enter_context(closing(page.get_textpage())))
        self.objects = Objects.of_page(page)
        self.glyphs = Glyphs(page, self.objects, self._layer, present)

    def draw(self, scale: float, typefaces: Typefaces, name: str, limits: MediaLimits, is_damaged: bool) -> Image.Image:
        undrawn = [XFA_FORM] if self._stands_in_for_xfa() else []
        undrawn += [DAMAGED_CONTENT] if is_damaged else []
        undrawn += self.glyphs.undrawn()
        undrawn += supply_appearances(self._page, typefaces, partial(self._structure.field, self._index))
        with closing(self._page.render(scale=scale)) as bitmap:  # in BGR, as a scan takes half as long again in RGB
            image = bitmap.to_pil()  # which copies it to RGB
        is_blank = bool(self.objects.pictures and image.getcolors(1))
        if has_damaged_picture(self._page, self.objects, image, is_blank, limits.max_pixels):
            if is_blank:
                raise unreadable(name, f"a picture on it is damaged: {PICTURE_REMEDY}")
            undrawn.append(f"All or part of a picture is left out, because it is damaged: {PICTURE_REMEDY}.")
        if undrawn:
            image.info["undrawn"] = undrawn
        return image

    def text(self) -> str:
        """In the order of drawing, which is how writers keep columns apart. PDFium sorts only within a line."""
        try:
            layer = self._layer()
        except PdfiumError:  # The picture is still worth reading.
            return ""
        count = min(layer.count_chars(), MAX_TEXT_CHARACTERS)
        # pypdfium2's `get_text_range` recurses once for each control character at either end.
        units = (ctypes.c_ushort * (2 * count + 1))()
        written = raw.FPDFText_GetText(layer, 0, count, units)
        text = bytes(units)[: 2 * max(written - 1, 0)].decode("utf-16-le", "ignore")
        return text.replace("\r\n", "\n").replace("\ufffe", "")  # U+FFFE marks a word that was split between lines.

    def _stands_in_for_xfa(self) -> bool:
        """A static form's pages are the form itself. A dynamic one should say that it is, but may not."""
        document = self._page.pdf
        if (kind := document.get_formtype()) == raw.FORMTYPE_XFA_FOREGROUND:
            return len(document) == 1 and bool(XFA_NOTICE.search(self.text()))
        return kind == raw.FORMTYPE_XFA_FULL
