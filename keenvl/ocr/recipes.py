"""What each OCR model is sent, and how its answer becomes a page."""

import bisect
import importlib
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from keenvl.engine.dialects import DIALECTS
from keenvl.ocr.output import Block, Box, figure_link
from keenvl.processing.lightonocr import LightOnOCRProcessor

# The Markdown, the blocks, and the words that were lost. The function gives the link for a picture's box.
Convert = Callable[[str, Callable[[Box], str | None]], tuple[str, list[Block], list[str]]]
_BOXED_PICTURE = re.compile(r"!\[image\]\((image_\d+\.png)\) ?(\d{1,4}),(\d{1,4}),(\d{1,4}),(\d{1,4})")


def _from_lighton(text: str, link: Callable[[Box], str | None]) -> tuple[str, list[Block], list[str]]:
    """Its bbox variants follow a picture's link with its box, in thousandths."""
    blocks = []

    def picture(found: re.Match[str]) -> str:
        left, top, right, bottom = (min(1, int(side) / 1000) for side in found.groups()[1:])
        file = link(box := (min(left, right), min(top, bottom), max(left, right), max(top, bottom)))
        blocks.append(Block("picture", box, file or ""))
        return f"![image]({file or found[1]})"

    return _BOXED_PICTURE.sub(picture, text), blocks, []


@dataclass(frozen=True)
class Recipe:
    prompt: str = "Transcribe all the text on this page as Markdown."
    dpi: float = 200
    longest_edge: int | None = 1540
    convert: Convert | None = None  # for a model that gives boxes
    writes_tags: bool = False  # as special tokens

    @classmethod
    def of(cls, config: Any, processor: Any, raw: bool) -> "Recipe":
        """As each model's makers recommend. A DocTags model has another family's architecture."""
        if "<doctag>" in processor.tokenizer.get_vocab():
            convert = None if raw else importlib.import_module("keenvl.ocr.doctags").convert  # which needs an extra
            return cls("Convert this page to docling.", 144, 2048, convert, writes_tags=True)
        if isinstance(processor, LightOnOCRProcessor):
            return cls("", convert=None if raw else _from_lighton)
        return cls("OCR:") if config.model_type == "paddleocr_vl" else cls()


def without_thought(tokenizer: Any, prompt: Sequence[int], answer: list[int], skip_special_tokens: bool) -> str:
    """The answer's text. A thought's tags may be special tokens, or be spelt in pieces."""

    def decode(ids: Sequence[int], skip: bool = False) -> str:
        return tokenizer.decode(ids, skip_special_tokens=skip)

    before, opening = decode(prompt[-16:]).rstrip(), decode(answer[:16]).lstrip()
    ends = (
        it.thought_end for it in DIALECTS if before.endswith(it.thought_start) or opening.startswith(it.thought_tag)
    )
    if (tag := next(ends, None)) is None:
        return decode(answer, skip_special_tokens).strip()
    end = bisect.bisect_left(range(len(answer) + 1), True, key=lambda count: tag in decode(answer[:count]))
    return (decode(answer[:end]).partition(tag)[2] + decode(answer[end:], skip_special_tokens)).strip()


def crop(image: Image.Image, box: Box) -> tuple[str, bytes]:
    """A figure's link and its file."""
    left, top, right, bottom = (round(share * side) for share, side in zip(box, image.size * 2, strict=True))
    image.crop((left, top, max(right, left + 1), max(bottom, top + 1))).save(file := io.BytesIO(), "PNG")
    return figure_link(file.getvalue()), file.getvalue()
