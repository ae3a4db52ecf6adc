"""From DocTags to Markdown and blocks, through docling-core. Left to itself, it drops some text without a word."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from keenvl.ocr import escaping
from keenvl.ocr.output import Block, Box

try:
    from docling_core.types.doc import ContentLayer, DoclingDocument, ImageRef, ImageRefMode, PictureItem, TableItem
    from docling_core.types.doc.document import DocTagsDocument

    from keenvl.ocr.mending import LESS_THAN, TAG, mended
except ImportError as error:
    raise ImportError('Markdown from DocTags needs `pip install "keenvl[ocr]"`. Raw output does not.') from error

_CANVAS = 1000  # docling-core keeps a list item's box only if the page has a picture
_LANGUAGE = re.compile(rf"(<code>(?:<loc_\d+>)*\s*){LESS_THAN}(_[^<>]+_>)")


def _cells(document: Any) -> Iterator[Any]:
    for table in document.tables:
        yield from table.data.table_cells
    for picture in document.pictures:
        if picture.meta and picture.meta.tabular_chart:
            yield from picture.meta.tabular_chart.chart_data.table_cells


def _words(texts: Iterable[str]) -> Counter[str]:
    return Counter(re.findall(r"[^\W_]+", " ".join(texts)))


def _space_runs(document: Any) -> None:
    """DocTags drops the spaces between the runs of a line, such as its words and a formula."""
    for group in document.groups:
        for run in [child.resolve(document) for child in group.children[1:]] if group.label == "inline" else ():
            if run.label != "text" or not run.text.startswith(tuple(".,;:!?)]")):
                document.insert_text(run, "text", " ", after=False)


def _box(item: Any) -> Box:
    left, top, right, bottom = (round(min(1, side / _CANVAS), 3) for side in item.prov[0].bbox.as_tuple())
    return left, top, right, bottom


def convert(doctags: str, link: Callable[[Box], str | None]) -> tuple[str, list[Block], list[str]]:
    """The Markdown, the blocks, and any words that neither has. `link` gives the file of a picture."""
    if all(tag.startswith(("<loc_", "</", "<doctag>")) for tag in re.findall(TAG, doctags)):
        # An answer to a prompt of the user's, such as for one formula.
        return escaping.formula(" ".join(re.sub(rf"{TAG}|<(?:l|lo|loc|loc_\d*)?$", " ", doctags).split())), [], []
    doctags, canvas = _LANGUAGE.sub(r"\1<\2", mended(doctags)), Image.new("1", (_CANVAS, _CANVAS))
    document = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([doctags], [canvas]))
    for item in (items := [*document.texts, *_cells(document)]):
        item.text = item.text.replace(LESS_THAN, "<")
    lost = _words(re.split("<[^>]*>", doctags)) - _words(item.text for item in items)

    for cell in _cells(document):
        cell.text = escaping.cell(cell.text)
    blocks = []
    for item, _ in document.iterate_items(traverse_pictures=True, included_content_layers=set(ContentLayer)):
        if not item.prov:
            continue
        text = item.export_to_markdown(document) if isinstance(item, TableItem) else getattr(item, "text", "")
        if isinstance(item, PictureItem) and (file := link(_box(item))):
            item.image, text = ImageRef(mimetype="image/png", dpi=72, size=item.image.size, uri=Path(file)), file
        blocks.append(Block(item.label.value, _box(item), text))
    for item in document.texts:
        if item.label != "code":
            item.text = (escaping.formula if item.label == "formula" else escaping.paragraph)(item.text)
    _space_runs(document)
    return document.export_to_markdown(image_mode=ImageRefMode.REFERENCED), blocks, list(lost)
