"""`keenvl.ocr`."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from keenvl.loading import NamedModel, stopping_with_its_turn
from keenvl.ocr.inputs import Inputs
from keenvl.ocr.options import DEFAULT_MODEL, Options
from keenvl.ocr.output import Page, to_markdown
from keenvl.ocr.reading import Job, Reader
from keenvl.processing.media.limits import MediaError
from keenvl.processing.media.pixels import is_array


@dataclass
class Document:
    source: Any
    error: str | None = None  # why it could not be opened; then asking for its text raises
    _pages: list[Page] = field(default_factory=list, repr=False)

    @property
    def pages(self) -> list[Page]:
        if self.error is not None:
            raise MediaError(self.error)
        return self._pages

    @property
    def markdown(self) -> str:
        """As `keenvl ocr` writes it."""
        return to_markdown(self.pages)


def ocr(
    sources: Any,
    model: Any = None,
    processor: Any = None,
    *,
    prompt: str | None = None,
    max_new_tokens: int = Options.max_new_tokens,
    pages: str | int | Iterable[int] | None = None,
    dpi: float | None = None,
    raw: bool = False,
    figures: bool = False,
    drafts: bool = True,
) -> Iterator[Document]:
    """Read documents with a model, many pages at once, and yield them in the order of `sources`.

    Args:
        sources: A folder or anything that `load_pages` takes, or an iterable of them, which is read lazily.
        model: A loaded model, or the folder or Hub name of a model or an adapter. By default LightOnOCR 2.
        processor: The model's. A loaded model needs it.
        prompt: Sent with each page, in place of the model's own.
        pages: Which to read of each document, from 1: numbers, or text such as "1-5,9,12-".
        dpi: For PDFs, in place of the model's own resolution and limit of size.
        raw: Keep the model's own markup, such as DocTags.
        figures: Crop each picture that the model boxes into its page's `figures`, and link it.
        drafts: Guess tokens from a PDF's own text and from the answer so far. It changes only the speed.
    """
    options = Options(prompt, max_new_tokens, pages, dpi, raw, figures, drafts)
    if model is None or isinstance(model, str | os.PathLike):
        named = NamedModel.of(None if model is None else os.fspath(model), None, lambda: DEFAULT_MODEL)
        processor = processor or named.load_processor()
        recipe = options.recipe(named.config, processor)
        model = stopping_with_its_turn(named.load_model(None, None), processor)
    elif processor is None:
        raise TypeError("A loaded model needs its processor: keenvl.ocr(sources, model, processor).")
    else:
        recipe = options.recipe(model.config, processor)
    is_one = isinstance(sources, str | bytes | bytearray | memoryview) or is_array(sources) or hasattr(sources, "read")
    each = [sources] if is_one or not isinstance(sources, Iterable) else sources
    return _in_order(Reader(model, processor, options, recipe), _jobs(each))


def _jobs(sources: Iterable[Any]) -> Iterator[Job]:
    for source in sources:
        if not (isinstance(source, str | os.PathLike) and os.path.isdir(source)):  # noqa: PTH112 - Path raises for a long data URI
            yield Job(source)
            continue
        inputs = Inputs.find([Path(source)])
        yield from map(Job, inputs.documents)
        for problem in inputs.problems or ([] if inputs.documents else [f"There is no PDF or picture in {source}."]):
            yield Job(source, error=problem)


def _in_order(reader: Reader, jobs: Iterable[Job]) -> Iterator[Document]:
    begun: deque[Job] = deque()
    pages: dict[Job, list[Page]] = {}
    ended: set[Job] = set()

    def noting() -> Iterator[Job]:
        for job in jobs:
            begun.append(job)
            yield job

    with closing(reader.read(noting())) as events:
        for job, page in events:
            if page is not None:
                pages.setdefault(job, []).append(page)
                continue
            ended.add(job)
            while begun and begun[0] in ended:
                ended.remove(first := begun.popleft())
                yield Document(first.source, first.error, sorted(pages.pop(first, []), key=lambda page: page.page))
