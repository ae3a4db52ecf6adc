"""What PDFium has no call for, read with pypdf: whether a page's drawing commands are whole, and inherited entries."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

from pypdf import PdfReader
from pypdf.errors import PdfReadError
from pypdf.filters import decode_stream_data
from pypdf.generic import ArrayObject, ContentStream, DecodedStreamObject, NameObject, StreamObject

from keenvl.processing.media.pdf.objects import Objects
from keenvl.processing.media.pdf.streams import inflated, may_be_damaged

MAX_FIELD_DEPTH = 32
INVOKED = re.compile(rb"(/[^\s/]+)\s+Do\b")

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # It would print each harmless flaw that it mends.


class Structure:
    """pypdf only adds to what PDFium reads. Where it fails, which it may in any way, it has nothing to say."""

    def __init__(self, file: IO[bytes], page_count: int) -> None:
        self._file, self._page_count = file, page_count
        self._has_damage = False

    @cached_property
    def _pages(self) -> list[Any]:
        with suppress(Exception):
            if len(pages := list(_open(self._file).pages)) == self._page_count:
                return pages
        return []

    def has_damaged_content(self, index: int, reads: dict[int, int], objects: Objects) -> bool:
        """`reads` are PDFium's, as it loaded the page. It does not read again what an earlier page shares."""
        is_damaged = (self._has_damage or may_be_damaged(self._file, reads, objects)) and self._is_damaged(index)
        self._has_damage |= is_damaged
        return is_damaged

    def _is_damaged(self, index: int) -> bool:
        with suppress(Exception):
            page = self._pages[index]
            contents = _entry(page, "/Contents")
            parts = contents if isinstance(contents, list) else [page.raw_get("/Contents")]
            return _is_damaged(parts, _entry(_entry(page, "/Resources"), "/XObject") or {}, set())
        return False

    def field(self, index: int, annotation: int) -> dict[str, Any]:
        """A widget's entries, with those that it inherits."""
        found: dict[str, Any] = {}
        with suppress(Exception):
            node = self._pages[index]["/Annots"][annotation].get_object()
            for _ in range(MAX_FIELD_DEPTH):
                found = {key: _direct(node[key]) for key in ("/FT", "/Ff", "/V", "/AS", "/Opt") if key in node} | found
                node = node["/Parent"]
        return found


def _open(file: IO[bytes]) -> PdfReader:
    try:
        return PdfReader(file)
    except PdfReadError:  # It rebuilds the table of objects if the pointer to it is wrong, but not if that is lost.
        file.seek(0)
        return PdfReader(io.BytesIO(file.read() + b"\nstartxref\n0\n%%EOF\n"))


def _entry(dictionary: Any, key: str) -> Any:
    return dictionary[key] if isinstance(dictionary, dict) and key in dictionary else None


def _direct(value: Any) -> Any:
    return [_direct(item.get_object()) for item in value] if isinstance(value, list) else value


def _load(reference: Any) -> Any:
    """None if the file lacks it. pypdf would keep every scan of the document in memory."""
    if isinstance(found := reference.get_object(), StreamObject):
        reference.pdf.resolved_objects.pop((reference.generation, reference.idnum), None)
    return found


def _is_damaged(parts: list[Any], xobjects: Any, seen: set[int]) -> bool:
    """Of the streams of a page or a form, and of the forms that they draw."""
    streams = list(map(_load, parts))
    decoded = [_decoded(stream) for stream in streams if isinstance(stream, StreamObject)]
    if None in streams or None in decoded:
        return True
    for name in _invoked(b"\n".join(filter(None, decoded)), xobjects):
        if name not in xobjects:
            return True
        if (reference := xobjects.raw_get(name)).idnum in seen:
            continue
        seen.add(reference.idnum)
        if (drawn := _load(reference)) is None:
            return True
        inner = _entry(_entry(drawn, "/Resources"), "/XObject") or xobjects
        if _entry(drawn, "/Subtype") == "/Form" and _is_damaged([reference], inner, seen):
            return True
    return False


def _invoked(commands: bytes, xobjects: Any) -> Iterator[str]:
    """Parsing is slow, so it is only to confirm a name that is missing, which may be words in a string."""
    names = {name.decode("latin-1") for name in INVOKED.findall(commands)} if b"Do" in commands else set()
    if all(name in xobjects for name in names):
        return iter(names)
    (stream := DecodedStreamObject()).set_data(commands)
    return (operands[-1] for operands, operator in ContentStream(stream, None).operations if operator == b"Do")


def _decoded(stream: Any) -> bytes | None:
    """None if it is damaged. Both libraries keep what inflates without a word."""
    filters = found if isinstance(found := _direct(_entry(stream, "/Filter")), list) else [found]
    if filters[-1:] != ["/FlateDecode"] or "/DecodeParms" in stream:
        return stream.get_data()
    (outer := StreamObject()).set_data(StreamObject.get_data(stream))
    outer[NameObject("/Filter")] = ArrayObject(filters[:-1])
    return inflated(data) if (data := decode_stream_data(outer)).strip() else b""
