"""Gives an appearance to annotations that have none. Viewers make one up; PDFium does so only for some subtypes."""

import ctypes
import html
import re
from collections.abc import Callable
from typing import Any

from pypdfium2 import raw

from keenvl.processing.media.pdf.glyphs import examples, remedy_for
from keenvl.processing.media.pdf.lettering import lettering
from keenvl.processing.media.pdf.objects import Box, annotations_of, entry, number, share_of, words_of
from keenvl.processing.media.pdf.typefaces import Typefaces

NORMAL = raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL
SHAPES = (raw.FPDF_ANNOT_LINE, raw.FPDF_ANNOT_POLYLINE, raw.FPDF_ANNOT_POLYGON)
LETTERED = (raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_STAMP)
NUMBER = r"(?<![\w.])(\d{1,4}(?:\.\d*)?|\.\d+)"
FONT_SIZE = re.compile(rf"{NUMBER}\s+Tf")
MAX_LETTERED, MAX_CHARACTERS = 200, 10_000  # For one page.
DEFAULT_SIZE = 12
UNDRAWN_ANNOTATION = (
    "The text of an annotation or a form field is left out, because the PDF has no appearance for it:"
    " open the PDF in a viewer, and print it to a new PDF."
)


def supply_appearances(page: Any, typefaces: Typefaces, field_at: Callable[[int], dict[str, Any]]) -> list[str]:
    """Changes only PDFium's copy of the page. Returns a sentence for each kind of thing that it cannot supply."""
    undrawn, lacking = [], set[str]()
    boxes = characters = 0
    for annotation, subtype in annotations_of(page):
        is_shown = _has_appearance(annotation)
        if subtype == raw.FPDF_ANNOT_WIDGET and _is_orphan(annotation, page):
            raw.FPDFAnnot_SetStringValue(annotation, b"Subtype", _wide("Stamp"))  # Drawn without a form's help.
            is_shown = raw.FPDFAnnot_GetObjectCount(annotation) > 0  # An empty one was left for the form to fill.
        if subtype not in SHAPES + LETTERED or is_shown:
            continue
        box = _box(annotation)
        if subtype in SHAPES:
            _set_appearance(annotation, _shape(annotation, subtype))
        elif share_of(box, page.get_bbox()) and (words := _label(annotation, subtype, page, field_at)):
            boxes, characters = boxes + 1, characters + len(words)
            if boxes > MAX_LETTERED or characters > MAX_CHARACTERS:
                undrawn = [UNDRAWN_ANNOTATION]
                continue
            font, left = typefaces.best_for({letter for letter in words if not letter.isspace()})
            lacking.update(filter(str.isalnum, left))
            if font:
                raw.FPDFAnnot_SetRect(annotation, raw.FS_RECTF(box[0], box[3], box[2], box[1]))  # Corners in order.
                size = float(match[1]) if (match := FONT_SIZE.search(entry(annotation, b"DA")[:200])) else 0
                size = size or (box[3] - box[1] if subtype == raw.FPDF_ANNOT_STAMP else DEFAULT_SIZE)
                turns = round(number(annotation, b"Rotate") / 90) % 4
                _set_appearance(annotation, lettering(words, font, size, box, turns))
    if lacking:
        undrawn.append(f"Characters such as {examples(lacking)} are left out of an annotation: {remedy_for(lacking)}.")
    return undrawn


def _is_orphan(widget: Any, page: Any) -> bool:
    """PDFium draws only the fields of a form, and programs that merge PDFs often drop the form."""
    return not page.pdf.formenv or raw.FPDFAnnot_GetFormFieldType(page.pdf.formenv, widget) < 0


def _has_appearance(annotation: Any) -> bool:
    """PDFium gives a colour only if there is no appearance. `GetAP` cannot tell an empty one from none."""
    return _colour(annotation, raw.FPDFANNOT_COLORTYPE_Color) is None


def _label(annotation: Any, subtype: int, page: Any, field_at: Callable[[int], dict[str, Any]]) -> str:
    if subtype == raw.FPDF_ANNOT_STAMP:  # A name such as "NotApproved".
        return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", entry(annotation, b"Name") or "Draft").upper()
    words = words_of(annotation, subtype, page)
    if subtype == raw.FPDF_ANNOT_WIDGET and _is_orphan(annotation, page):
        words = _filled_in(field_at(raw.FPDFPage_GetAnnotIndex(page, annotation)), words)
    if not words and subtype == raw.FPDF_ANNOT_FREETEXT:
        rich = re.sub(r"</p>|<br\s*/?>", "\n", entry(annotation, b"RC"))
        words = html.unescape(re.sub(r"<[^<>]*>", "", rich))
    return "".join(letter for letter in words if letter.isprintable() or letter.isspace()).strip()


def _filled_in(field: dict[str, Any], otherwise: str) -> str:
    kind, value, flags = field.get("/FT"), field.get("/V"), field.get("/Ff")
    if kind == "/Btn":  # Radio buttons share their value, and each has its own state.
        return "" if field.get("/AS", value) in (None, "/Off", "") else "X"
    if isinstance(flags, int) and flags & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    pairs = options if isinstance(options := field.get("/Opt"), list) else []
    labels = {str(pair[0]): str(pair[1]) for pair in pairs if isinstance(pair, list) and len(pair) == 2}
    values = value if isinstance(value, list) else [value]
    return "\n".join(labels.get(each, each) for each in values if isinstance(each, str)) or otherwise


def _shape(annotation: Any, subtype: int) -> str:
    if subtype == raw.FPDF_ANNOT_LINE:
        ends = [raw.FS_POINTF(), raw.FS_POINTF()]
        points = ends if raw.FPDFAnnot_GetLine(annotation, *ends) else []
    else:
        vertices = (raw.FS_POINTF * raw.FPDFAnnot_GetVertices(annotation, None, 0))()
        raw.FPDFAnnot_GetVertices(annotation, vertices, len(vertices))
        points = list(vertices)
    if not points:
        return ""
    width = ctypes.c_float(1)  # PDFium reads `Border`, but has no call for `BS`.
    raw.FPDFAnnot_GetBorder(annotation, ctypes.c_float(), ctypes.c_float(), width)
    across, down = [point.x for point in points], [point.y for point in points]
    # The appearance is clipped to this, and writers give a level line a box of no height.
    edge = max(width.value, 1)
    box = raw.FS_RECTF(min(across) - edge, max(down) + edge, max(across) + edge, min(down) - edge)
    raw.FPDFAnnot_SetRect(annotation, box)
    path = " ".join(f"{point.x:.2f} {point.y:.2f} {'l' if index else 'm'}" for index, point in enumerate(points))
    paint = "s" if subtype == raw.FPDF_ANNOT_POLYGON else "S"  # Never filled, which could only hide text.
    return f"{_colour(annotation, raw.FPDFANNOT_COLORTYPE_Color)} RG {width.value:.2f} w {path} {paint}"


def _colour(annotation: Any, kind: int) -> str | None:
    channels = [ctypes.c_uint() for _ in "RGBA"]
    if not raw.FPDFAnnot_GetColor(annotation, kind, *channels):
        return None
    return " ".join(f"{channel.value / 255:.3f}" for channel in channels[:3])


def _box(annotation: Any) -> Box:
    raw.FPDFAnnot_GetRect(annotation, box := raw.FS_RECTF())
    return min(box.left, box.right), min(box.bottom, box.top), max(box.left, box.right), max(box.bottom, box.top)


def _set_appearance(annotation: Any, drawing: str) -> None:
    if number(annotation, b"CA", 1) < 1:
        drawing = f"/GS gs {drawing}"  # PDFium defines this state, with the annotation's opacity.
    raw.FPDFAnnot_SetAP(annotation, NORMAL, _wide(drawing))


def _wide(text: str) -> Any:
    return ctypes.cast(ctypes.create_string_buffer(f"{text}\0".encode("utf-16-le")), raw.FPDF_WIDESTRING)
