"""From DocTags to Markdown and blocks, through docling-core. Left to itself, it drops some text without a word."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from keenvl.ocr.output import Block, Box

try:
    from docling_core.types.doc import ContentLayer, DoclingDocument, ImageRef, ImageRefMode, PictureItem, TableItem
    from docling_core.types.doc.document import DocTagsDocument
    from docling_core.types.doc.tokens import DocumentToken
except ImportError as error:
    raise ImportError("Markdown from DocTags needs `pip install keenvl[ocr]`. Raw output does not.") from error

_CANVAS = 1000  # docling-core keeps a list item's box only if the page has a picture
_LESS_THAN = "\ufdd0"  # a noncharacter, in place of a "<" that is text, as in a cell's "<0.05" or in "vector<int>"
_NAMES = {token.strip("</>") for token in DocumentToken.get_special_tokens((0, 0))} | {"references", "group"}
_TAG = rf"</?(?:{'|'.join(map(re.escape, sorted(_NAMES)))}|(?:loc|key|value|link|section_header_level)_\d+)>"
_READ_AS_TEXT = re.compile(r"<(/?)(?:paragraph|references?|handwritten_text|(?:key|value)_\d+)>")
_WRAPPER = re.compile(r"</?(?:key_value_region|form)>")
_BOX = re.compile(r"<loc_(\d{1,3})>" * 4)
_PAIRED = re.compile(
    r"<(/?)(text|title|caption|footnote|formula|code|otsl|list_item|(?:un)?ordered_list|section_header_level_\d)>"
)


def _upright(box: re.Match[str]) -> str:
    """A picture whose box is inverted or empty cannot be cropped."""
    (left, right), (top, bottom) = (sorted(map(int, box.groups()[axis::2])) for axis in (0, 1))
    return "".join(f"<loc_{at}>" for at in (left, top, max(right, left + 1), max(bottom, top + 1)))


def _mended(doctags: str) -> str:
    doctags = re.sub(r"<(?:l|lo|loc|loc_\d*)?$", "", doctags)  # cut off within a box
    doctags = re.sub(rf"(?!{_TAG})<", _LESS_THAN, doctags)
    doctags = _BOX.sub(_upright, _WRAPPER.sub("", _READ_AS_TEXT.sub(r"<\1text>", doctags)))
    unclosed: list[str] = []
    for closes, name in _PAIRED.findall(doctags):
        if not closes:
            unclosed.append(name)
        elif name in unclosed:
            unclosed.remove(name)
    if unclosed[-1:] == ["otsl"] and not doctags.endswith("<nl>"):
        doctags += "<nl>"
    return doctags + "".join(f"</{name}>" for name in reversed(unclosed))


def _with_text(document: Any) -> Iterator[Any]:
    yield from document.texts
    for table in document.tables:
        yield from table.data.table_cells


def _box(item: Any) -> Box:
    left, top, right, bottom = (round(min(1, side / _CANVAS), 3) for side in item.prov[0].bbox.as_tuple())
    return left, top, right, bottom


def convert(doctags: str, link: Callable[[Box], str | None]) -> tuple[str, list[Block], list[str]]:
    """The Markdown, the blocks, and any words that neither has. `link` gives the file of a picture."""
    doctags, canvas = _mended(doctags), Image.new("1", (_CANVAS, _CANVAS))
    document = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([doctags], [canvas]))
    for item in _with_text(document):
        item.text = item.text.replace(_LESS_THAN, "<")
    blocks = []
    for item, _ in document.iterate_items(traverse_pictures=True, included_content_layers=set(ContentLayer)):
        if not item.prov:
            continue
        text = item.export_to_markdown(document) if isinstance(item, TableItem) else getattr(item, "text", "")
        if isinstance(item, PictureItem) and (file := link(_box(item))):
            item.image, text = ImageRef(mimetype="image/png", dpi=72, size=item.image.size, uri=Path(file)), file
        blocks.append(Block(item.label.value, _box(item), text))
    markdown = document.export_to_markdown(image_mode=ImageRefMode.REFERENCED).replace(_LESS_THAN, "<")

    plain = " ".join(re.sub(_TAG, " ", doctags).replace(_LESS_THAN, "<").split())
    if not (markdown or blocks):  # an answer to a prompt of the user's, such as for one formula
        return plain, [], []
    kept = " ".join([markdown, *(item.text for item in _with_text(document))])
    return markdown, blocks, [word for word in dict.fromkeys(re.findall(r"[^\W_]+", plain)) if word not in kept]
