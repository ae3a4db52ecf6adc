"""Reads a picture, or the pages of a document."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from PIL import ExifTags, Image

from keenvl.processing.media.limits import DEFAULT_LIMITS, MediaLimits, UndrawnWarning, require_positive, unreadable
from keenvl.processing.media.pdf import Pdf
from keenvl.processing.media.pictures import (
    borrowing,
    decode_picture,
    measure_picture,
    name_of,
    open_picture,
    reading_picture,
)
from keenvl.processing.media.pixels import Size, array_size, from_array, is_array
from keenvl.processing.media.sources import PDF, open_source

THUMBNAIL_OR_MASK = 0b101  # Bits of a TIFF directory's NewSubfileType.


class Pages(Iterator[Image.Image]):
    """Decodes one page at each step. `len` is the document's page count, which is known before any is decoded.

    Attributes:
        with_text: Set it to have each later page of a PDF carry its text layer, as `info["text"]`.
    """

    def __init__(
        self,
        name: str,
        count: int,
        read: Callable[[int, bool], Image.Image],
        measure: Callable[[int], list[Size]],
        resources: ExitStack,
    ) -> None:
        self.name = name
        self.with_text = False
        self._count, self._read, self._measure, self._resources = count, read, measure, resources
        self._indices = iter(range(count))

    def __len__(self) -> int:
        return self._count

    def __next__(self) -> Image.Image:
        if (index := next(self._indices, None)) is None:
            self.close()
            raise StopIteration
        page = self._read(index, self.with_text)
        if undrawn := page.info.get("undrawn"):
            message = f"Page {index + 1} of {self.name} is not drawn in full. {' '.join(undrawn)}"
            warnings.warn(message, UndrawnWarning, stacklevel=2)
        return page

    def sizes(self) -> list[list[Size]]:
        """The sizes that each page may have before `longest_edge`. A page has none if only decoding tells."""
        return [self._measure(index) for index in range(self._count)]

    def skip(self) -> None:
        """Pass over the next page without decoding it."""
        next(self._indices, None)

    def close(self) -> None:
        self._indices = iter(range(0))
        self._resources.close()

    __del__ = close


def load_image(source: Any, *, limits: MediaLimits = DEFAULT_LIMITS) -> Image.Image:
    """Read one picture as an upright RGB image, with anything transparent laid on white.

    Args:
        source: A path, an http(s) URL, a data URI, bytes, a binary file, a PIL image, an array or a tensor. The format
            comes from the content. An animation gives its first frame.
        limits: What to refuse.

    Raises:
        MediaError: The source is missing, broken or over a limit, or has several pages.
    """
    with closing(load_pages(source, limits=limits)) as pages:
        if len(pages) > 1:
            raise unreadable(pages.name, f"it has {len(pages)} pages, so read it with load_pages")
        return next(pages)


def load_pages(
    source: Any, *, dpi: float = 200, longest_edge: int | None = None, limits: MediaLimits = DEFAULT_LIMITS
) -> Pages:
    """Iterate lazily over the pages of a PDF, a TIFF or a single picture, each as `load_image` would give it.

    Args:
        source: As for `load_image`.
        dpi: The resolution at which a PDF is rendered.
        longest_edge: A page with a longer side than this, in pixels, is made smaller.
        limits: What to refuse.

    Raises:
        MediaError: At once for a file that cannot be opened, and from `next` for a bad page. The pages after a bad one
            can still be read.

    Warns:
        UndrawnWarning: A page of a PDF lacks something. Its `info["undrawn"]` lists the causes and their remedies.
    """
    require_positive(dpi=dpi, longest_edge=longest_edge)
    with ExitStack() as resources:
        if is_array(source):
            name = "the given array"
            size = array_size(source, name)
            limits.check("max_pixels", math.prod(size), name)
            return Pages(
                name, 1, lambda *_: _shrink(from_array(source, name), longest_edge), lambda _: [size], ExitStack()
            )

        if isinstance(source, Image.Image):
            name, image = name_of(source), resources.enter_context(borrowing(source, limits))
        else:
            media = resources.enter_context(open_source(source, limits))
            name = media.name
            if media.content == PDF:
                pdf = resources.enter_context(closing(Pdf(media, limits)))
                limits.check("max_pages", pdf.page_count, name)
                return Pages(
                    name,
                    pdf.page_count,
                    lambda at, with_text: pdf.render(at, dpi, longest_edge, with_text),
                    lambda at: [pdf.size(at, dpi)],
                    resources.pop_all(),
                )
            image = open_picture(media, limits)

        frames = _page_frames(image, name, limits)

        def page_name(index: int) -> str:
            return f"page {index + 1} of {name}" if len(frames) > 1 else name

        def read(index: int, _with_text: bool) -> Image.Image:
            return _shrink(decode_picture(image, page_name(index), limits, frames[index]), longest_edge)

        def measure(index: int) -> list[Size]:
            return measure_picture(image, page_name(index), limits, frames[index])

        return Pages(name, len(frames), read, measure, resources.pop_all())


def _page_frames(image: Any, name: str, limits: MediaLimits) -> list[int | None]:
    """Which frames are pages. None is the current one, which is also what a caller who has sought to a page means."""
    if image.format != "TIFF" or image.tell() > 0 or not getattr(image, "is_animated", False):
        return [None]
    frames: list[int | None] = []
    with reading_picture(name, limits):
        for frame in range(image.n_frames):
            image.seek(frame)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & THUMBNAIL_OR_MASK:
                frames.append(frame)
    limits.check("max_pages", len(frames), name)
    return frames or [0]


def _shrink(image: Image.Image, longest_edge: int | None) -> Image.Image:
    if longest_edge:
        image.thumbnail((longest_edge, longest_edge), reducing_gap=None)
    return image
