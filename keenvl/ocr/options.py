"""What a caller has asked of a reading."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from keenvl.engine.params import whole
from keenvl.ocr.inputs import PageRanges
from keenvl.ocr.recipes import Recipe
from keenvl.processing.media.limits import require_positive

DEFAULT_MODEL = "lightonai/LightOnOCR-2-1B"


@dataclass
class Options:
    prompt: str | None = None
    max_new_tokens: int = 4096
    pages: str | int | Iterable[int] | None = None
    dpi: float | None = None
    raw: bool = False
    figures: bool = False
    drafts: bool = True

    def __post_init__(self) -> None:
        whole("max_new_tokens", self.max_new_tokens, 1)
        require_positive(dpi=self.dpi)
        self.ranges = PageRanges.of("1-" if self.pages is None else self.pages)
        if self.raw and self.figures:
            raise ValueError("Raw output has no links to figures. Ask for one or the other.")

    def recipe(self, config: Any, processor: Any) -> Recipe:
        recipe = Recipe.of(config, processor, self.raw)
        if self.figures and recipe.convert is None:
            raise ValueError("This model gives no boxes for figures. granite-docling and LightOnOCR's bbox models do.")
        if self.dpi is not None:
            recipe = dataclasses.replace(recipe, dpi=self.dpi, longest_edge=None)
        return recipe if self.prompt is None else dataclasses.replace(recipe, prompt=self.prompt)
