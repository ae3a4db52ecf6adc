"""Rewrites whatever a model wrote as DocTags that docling-core reads in full. Well-formed ones keep their meaning."""

import re
from dataclasses import dataclass, field

from docling_core.types.doc.tokens import DocumentToken

LESS_THAN = "\ufdd0"  # a noncharacter, in place of a "<" that is text, as in a cell's "<0.05" or in "vector<int>"
_NAMES = {token.strip("</>") for token in DocumentToken.get_special_tokens((0, 0))} | {"references", "group"}
TAG = rf"</?(?:{'|'.join(map(re.escape, sorted(_NAMES)))}|(?:loc|key|value|link|section_header_level)_\d+)>"
_PIECE = re.compile(rf"(?:<loc_\d+>)+|{TAG}|<?[^<]+|<")
_LEAF = re.compile(
    r"text|title|caption|footnote|formula|code|list_item|page_(?:head|foot)er|checkbox_\w+|section_header_level_[1-6]"
)
_READ_AS_TEXT = re.compile(r"paragraph|references?|handwritten_text|smiles|(?:key|value|section_header_level)_\d+")
_LISTS, _TABLES, _NOTES = ("ordered_list", "unordered_list"), ("otsl", "chart"), ("caption", "footnote")
_CHILDREN = {
    **dict.fromkeys((*_TABLES, "picture"), _NOTES),
    **dict.fromkeys(_LISTS, ("list_item", *_LISTS)),
    "inline": ("text", "formula", "code"),
    "code": ("footnote",),
}
_FILLED, _UNFILLED = ("<fcel>", "<ched>", "<rhed>", "<srow>"), ("<ecel>", "<lcel>", "<ucel>", "<xcel>")
_CELL = re.compile(f"({'|'.join(_FILLED + _UNFILLED)})([^<]*)")
_GRID = (*_FILLED, *_UNFILLED, "<nl>")
_SIDE = 500


@dataclass
class _Element:
    name: str
    box: str = ""
    text: str = ""  # or a table's cells
    kind: str = ""  # a picture's, such as <logo>
    children: list["_Element"] = field(default_factory=list)

    def __str__(self) -> str:
        text = _rectangular(self.text) if self.name in _TABLES else self.text
        return f"<{self.name}>{self.box}{self.kind}{text}{self._inner()}</{self.name}>"

    def _inner(self) -> str:
        """docling-core has no lists within lists."""
        return "".join(child._inner() if self.name and child.name in _LISTS else str(child) for child in self.children)


def _upright(locations: str) -> str:
    """A picture whose box is inverted, empty or huge cannot be cropped."""
    if len(sides := [min(int(side[:9]), _SIDE) for side in re.findall(r"\d+", locations)[:4]]) < 4:
        return ""
    (left, right), (top, bottom) = sorted(sides[::2]), sorted(sides[1::2])
    return "".join(f"<loc_{at}>" for at in (left, top, max(right, left + 1), max(bottom, top + 1)))


def _rectangular(cells: str) -> str:
    """Rows of one length, whose tags say truly which cells have text."""

    def cell(tag: str, text: str) -> str:
        if text.strip():
            return (tag if tag in _FILLED else "<fcel>") + text
        return "<ecel>" if tag in _FILLED else tag

    lines = (re.sub(r"^\s*(?=[^<\s])", "<fcel>", line) for line in cells.split("<nl>"))
    rows = [row for line in lines if (row := [cell(*found) for found in _CELL.findall(line)])]
    width = max(map(len, rows), default=0)
    return "".join("".join(row) + "<ecel>" * (width - len(row)) + "<nl>" for row in rows)


def _name(tag: str) -> str:
    name = tag.strip("</>")
    if _READ_AS_TEXT.fullmatch(name) and not _LEAF.fullmatch(name):
        return "text"
    return "otsl" if name == "document_index" else name


class _Parser:
    def __init__(self) -> None:
        self.page = _Element("")
        self._open = [self.page]

    def add(self, piece: str, rest: str) -> None:
        top, name = self._open[-1], _name(piece)
        if piece.startswith("<loc_") and piece.endswith(">"):
            top.box = top.box or _upright(piece)
        elif top.name in _TABLES and piece in _GRID:
            top.text += piece
        elif not re.fullmatch(TAG, piece) or self._is_spelt(piece, rest):
            self._write(piece.replace("<", LESS_THAN))
        elif piece.startswith("</"):
            if depth := max((at for at, element in enumerate(self._open) if element.name == name), default=0):
                del self._open[depth:]
        elif name in _CHILDREN or _LEAF.fullmatch(name):
            self._begin(name)
        elif piece in _GRID:
            self._write(" ")
        else:
            top.kind = top.kind or (piece if top.name in ("picture", "chart") else "")

    def _is_spelt(self, tag: str, rest: str) -> bool:
        """Whether the page's own words spell this tag, as a manual of HTML does. A new block comes with its box."""
        top, name = self._open[-1], _name(tag)
        is_in_words = _LEAF.fullmatch(top.name) or (top.name in _TABLES and top.text)
        if not is_in_words or name in ("doctag", "page_break") or name.startswith("link_"):
            return False
        if not tag.startswith("</"):
            is_note = name in _CHILDREN.get(top.name, ()) and top.text.endswith("<nl>")
            return not (is_note or rest.startswith(("<loc_", "<list_item>")))
        opening, closing = (f"{LESS_THAN}{slash}{tag[2:]}" for slash in ("", "/"))
        is_paired = top.text.count(opening) > top.text.count(closing)
        if any(element.name == name for element in self._open):
            return is_paired and tag in rest.partition("<loc_")[0]
        return is_paired or not re.match(rf"\s*(?:$|</doctag>|{TAG}<loc_)", rest)

    def _begin(self, name: str) -> None:
        """What cannot hold it has lost its closing tag."""
        while len(self._open) > 1 and name not in _CHILDREN.get(self._open[-1].name, ()):
            self._open.pop()
        if name == "list_item" and len(self._open) == 1:
            self._begin("unordered_list")
        self._open[-1].children.append(element := _Element(name))
        self._open.append(element)

    def _write(self, text: str) -> None:
        if not (_LEAF.fullmatch(name := self._open[-1].name) or name in _TABLES):
            if text.isspace():
                return
            self._begin("text")
        self._open[-1].text += text


def mended(doctags: str) -> str:
    if cut := re.search(r"</?(?:[a-z][a-z_\d]*)?$", doctags):  # within a tag
        names = (*_NAMES, "loc_", "key_", "value_", "link_")
        if any(name.startswith(cut[0].lstrip("</").rstrip("0123456789")) for name in names):
            doctags = doctags[: cut.start()]
    parser = _Parser()
    for piece in _PIECE.finditer(doctags):
        parser.add(piece[0], doctags[piece.end() :])
    return "".join(map(str, parser.page.children))
