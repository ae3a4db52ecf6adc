"""Lists what a page holds, through PDFium's raw calls: pypdfium2's wrappers cost more than drawing the objects."""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from pypdfium2 import PdfMatrix, raw

Box = tuple[float, float, float, float]  # Left, bottom, right and top, in the page's own space.
INVISIBLE_MODES = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)


def quick(function: Any) -> Any:
    """One of PDFium's functions, called without releasing Python's lock.

    A page takes thousands of these calls, and beside a busy thread each would wait to get the lock back.
    """
    return ctypes.cast(function, ctypes.PYFUNCTYPE(function.restype, *function.argtypes))


_object_of_page, _object_of_form = quick(raw.FPDFPage_GetObject), quick(raw.FPDFFormObj_GetObject)
_kind_of = quick(raw.FPDFPageObj_GetType)


class ImageObject(NamedTuple):
    handle: Any
    box: Box
    texts_below: int  # How many of the page's texts are drawn before it.


class Objects:
    """Text and pictures in the order of drawing, at any depth of nested forms."""

    def __init__(self, count: int, get: Callable[[int], Any]) -> None:
        self.texts: list[Any] = []
        self.pictures: list[ImageObject] = []
        self.forms = 0
        self._add(count, get, PdfMatrix())

    @classmethod
    def of_page(cls, page: Any) -> "Objects":
        return cls(raw.FPDFPage_CountObjects(page), partial(_object_of_page, page.raw))

    @classmethod
    def of_annotation(cls, annotation: Any) -> "Objects":
        return cls(raw.FPDFAnnot_GetObjectCount(annotation), partial(raw.FPDFAnnot_GetObject, annotation))

    def _add(self, count: int, get: Callable[[int], Any], to_page: PdfMatrix) -> None:
        for item in map(get, range(count)):
            kind = _kind_of(item)
            if kind == raw.FPDF_PAGEOBJ_TEXT:
                self.texts.append(item)
            elif kind == raw.FPDF_PAGEOBJ_IMAGE:
                self.pictures.append(
                    ImageObject(item, _matrix(item).multiply(to_page).on_rect(0, 0, 1, 1), len(self.texts))
                )
            elif kind == raw.FPDF_PAGEOBJ_FORM:
                self.forms += 1
                inner = _matrix(item).multiply(to_page)
                self._add(raw.FPDFFormObj_CountObjects(item), partial(_object_of_form, item), inner)


def annotations_of(page: Any) -> Iterator[tuple[Any, int]]:
    """Each annotation that a viewer would show, with its subtype. A handle lasts until the next is given."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        if annotation := raw.FPDFPage_GetAnnot(page, index):
            try:
                if not raw.FPDFAnnot_GetFlags(annotation) & (raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW):
                    yield annotation, raw.FPDFAnnot_GetSubtype(annotation)
            finally:
                raw.FPDFPage_CloseAnnot(annotation)


def words_of(annotation: Any, subtype: int, page: Any) -> str:
    """What a text box, or a field of a form, shows. Other annotations keep their words for a pop-up."""
    if subtype == raw.FPDF_ANNOT_FREETEXT:
        return entry(annotation, b"Contents")
    if subtype != raw.FPDF_ANNOT_WIDGET:
        return ""
    form = page.pdf.formenv
    kind = raw.FPDFAnnot_GetFormFieldType(form, annotation) if form else -1
    if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, annotation))
        if chosen := [at for at in options if raw.FPDFAnnot_IsOptionSelected(form, annotation, at)]:
            return "\n".join(_wide_string(partial(raw.FPDFAnnot_GetOptionLabel, form, annotation, at)) for at in chosen)
    if kind in (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        is_secret = raw.FPDFAnnot_GetFormFieldFlags(form, annotation) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
        return "" if is_secret else _wide_string(partial(raw.FPDFAnnot_GetFormFieldValue, form, annotation))
    is_secret = int(number(annotation, b"Ff")) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
    return entry(annotation, b"V") if entry(annotation, b"FT") in ("Tx", "Ch") and not is_secret else ""


def entry(annotation: Any, key: bytes) -> str:
    """A string or a name from the annotation's dictionary, or "" if it has none."""
    return _wide_string(partial(raw.FPDFAnnot_GetStringValue, annotation, key))


def number(annotation: Any, key: bytes, default: float = 0) -> float:
    value = ctypes.c_float()
    return value.value if raw.FPDFAnnot_GetNumberValue(annotation, key, value) else default


def share_of(outer: Box, inner: Box) -> float:
    """How much of `outer` lies under `inner`."""
    width = min(outer[2], inner[2]) - max(outer[0], inner[0])
    height = min(outer[3], inner[3]) - max(outer[1], inner[1])
    return width * height / (outer[2] - outer[0]) / (outer[3] - outer[1]) if width > 0 and height > 0 else 0


def address(handle: Any) -> int:
    """The same for each of ctypes' wrappers of one handle."""
    return ctypes.addressof(handle.contents) if handle else 0


def _matrix(item: Any) -> PdfMatrix:
    raw.FPDFPageObj_GetMatrix(item, matrix := raw.FS_MATRIX())
    return PdfMatrix.from_raw(matrix)


def _wide_string(read: Callable[[Any, int], int]) -> str:
    buffer = ctypes.create_string_buffer(read(None, 0))
    read(ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
    return buffer.raw[:-2].decode("utf-16-le", "replace")
