"""Finds the text that PDFium leaves out, or draws as other letters, because its font is not embedded."""

import ctypes
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

from pypdfium2 import raw

from keenvl.processing.media.pdf.objects import INVISIBLE_MODES, Objects, address, annotations_of, quick, words_of
from keenvl.processing.media.pdf.scans import texts_under_a_scan

SYMBOL_FONT = re.compile(rb"symbol|dings|dingbat|extra|math|marlett", re.IGNORECASE)
UNASSIGNED = 0x2FEF  # No font has it, so it shows what a font draws for a character that it lacks.
MAX_LOOKALIKES = 3  # Latin, Greek and Cyrillic may share a glyph. One that serves more letters is a stand-in.

_font_of, _mode_of = quick(raw.FPDFTextObj_GetFont), quick(raw.FPDFTextObj_GetTextRenderMode)
_code_at, _is_unmapped_at = quick(raw.FPDFText_GetUnicode), quick(raw.FPDFText_HasUnicodeMapError)
_text_at = quick(raw.FPDFText_GetTextObject)


class Glyphs:
    """What is wrong with a page's fonts, by their names.

    Attributes:
        lacking: The letters that the font which PDFium took instead does not have.
        unmapped: Fonts for which the PDF gives only glyph numbers, which mean nothing in any other font.
    """

    def __init__(self, page: Any, objects: Objects, layer: Callable[[], Any], present: dict[bytes, set[str]]) -> None:
        """`present` gathers the letters that each font was found to have, which later pages need not try."""
        self._present = present
        self.lacking: dict[bytes, set[str]] = {}
        self.unmapped: list[bytes] = []
        if fonts := _substituted(objects):
            self._check_text(layer().raw, objects, fonts, 0)
            if (self.lacking or self.unmapped) and (hidden := texts_under_a_scan(page, objects)):
                self.lacking, self.unmapped = {}, []
                self._check_text(layer().raw, objects, fonts, hidden)
        for annotation, subtype in annotations_of(page):
            words = words_of(annotation, subtype, page)
            if letters := {letter for letter in words if letter.isalnum() and not letter.isascii()}:
                self._check_appearance(Objects.of_annotation(annotation), letters)

    def undrawn(self) -> list[str]:
        sentences = []
        if self.lacking:
            letters = set().union(*self.lacking.values())
            sentences.append(
                f"Characters such as {examples(letters)} are left out, because their font"
                f" ({_listed(self.lacking)}) is not embedded: {remedy_for(letters)}."
            )
        if self.unmapped:
            sentences.append(
                f"Text is left out or garbled, because its font ({_listed(self.unmapped)}) is not embedded and the PDF"
                " does not say which characters it stands for: install that very font, or export the PDF again with"
                " its fonts embedded."
            )
        return sentences

    def _check_text(self, layer: Any, objects: Objects, fonts: dict[int, Any], hidden: int) -> None:
        font_of = {
            address(text): font
            for text in objects.texts[hidden:]
            if (font := address(_font_of(text))) in fonts and _mode_of(text) not in INVISIBLE_MODES
        }
        letters: defaultdict[int, set[str]] = defaultdict(set)
        unmapped: defaultdict[int, set[int]] = defaultdict(set)
        for index in range(raw.FPDFText_CountChars(layer) if font_of else 0):
            code, is_unmapped = _code_at(layer, index), _is_unmapped_at(layer, index)
            if code < 0x80 and not is_unmapped:  # PDFium falls back on a font of its own for ASCII.
                continue
            if font := font_of.get(address(_text_at(layer, index)), 0):
                if is_unmapped:
                    unmapped[font].add(code)
                elif code <= sys.maxunicode and chr(code).isalnum():  # A lost bullet is not worth an alarm.
                    letters[font].add(chr(code))
        for font, used in letters.items():
            present = self._present.setdefault(name := _name(fonts[font]), set())
            if lacking := _lacking(fonts[font], used - present):
                self.lacking.setdefault(name, set()).update(lacking)
            present |= used - lacking
        self.unmapped = [_name(fonts[font]) for font, codes in unmapped.items() if _is_garbled(fonts[font], codes)]

    def _check_appearance(self, objects: Objects, letters: set[str]) -> None:
        """An appearance has no text layer, so any of its fonts may be the one for a letter."""
        fonts = _substituted(objects)
        if not fonts or any(address(_font_of(text)) not in fonts for text in objects.texts):
            return
        if lacking := set.intersection(*(_lacking(font, letters) for font in fonts.values())):
            for font in fonts.values():
                self.lacking.setdefault(_name(font), set()).update(lacking)


def examples(characters: Collection[str]) -> str:
    return repr("".join(sorted(characters)[-4:]))


def remedy_for(characters: Collection[str]) -> str:
    is_cjk = any(unicodedata.east_asian_width(character) in "WFH" for character in characters)
    package = "fonts-noto-cjk" if is_cjk else "fonts-noto-core"
    return f"install a font that has them (`apt install {package}`, or put one in ~/.local/share/fonts)"


def _substituted(objects: Objects) -> dict[int, Any]:
    """The fonts of letters that are not embedded, or are damaged. Type 3 fonts draw themselves, and have no data."""
    fonts = {address(font): font for font in map(_font_of, objects.texts)}
    size = ctypes.c_size_t()
    return {
        key: font
        for key, font in fonts.items()
        if not raw.FPDFFont_GetIsEmbedded(font)
        and raw.FPDFFont_GetFontData(font, None, 0, size)
        and size.value
        and not SYMBOL_FONT.search(_name(font))
    }


def _lacking(font: Any, letters: set[str]) -> set[str]:
    """PDFium keeps one outline for each glyph, so an outline's address tells the glyph."""
    outlines = {letter: address(raw.FPDFFont_GetGlyphPath(font, ord(letter), 1)) for letter in letters}
    stand_ins = {outline for outline, count in Counter(outlines.values()).items() if count > MAX_LOOKALIKES}
    stand_ins |= {0, address(raw.FPDFFont_GetGlyphPath(font, UNASSIGNED, 1))}
    return {letter for letter, outline in outlines.items() if outline in stand_ins}


def _is_garbled(font: Any, codes: set[int]) -> bool:
    """A stray code or two is a tab or a bullet. The numbers are right if the font itself is installed."""
    names = _name(font), _name(font, raw.FPDFFont_GetFamilyName)
    name, taken = (re.sub(rb"\W", b"", each).lower() for each in names)
    return len(codes) > 2 and not (taken and taken in name)


def _name(font: Any, read: Any = raw.FPDFFont_GetBaseFontName) -> bytes:
    buffer = ctypes.create_string_buffer(read(font, None, 0))
    read(font, buffer, len(buffer))
    return buffer.value


def _listed(names: Collection[bytes]) -> str:
    """A name is bytes in no stated encoding. Chinese writers use GBK."""
    readable = set()
    for name in names:
        try:
            text = name.decode()
        except UnicodeDecodeError:
            text = name.decode("gbk", "replace")
        readable.add("".join(filter(str.isprintable, text[:64])) or "unnamed")
    return ", ".join(sorted(readable)[:4])
