"""From prompts and their sources to rows: every picture is measured, and then pictures and videos are processed."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, ClassVar

from transformers import TokenizersBackend

from keenvl.processing.arrays import Picture, as_given, for_8_bits, in_stated_layout, size_of
from keenvl.processing.chat import Kind, MediaItem
from keenvl.processing.layout import with_metadata
from keenvl.processing.length import LengthCheck, PictureLength
from keenvl.processing.media.clip import Clip
from keenvl.processing.media.document import load_pages
from keenvl.processing.media.limits import DEFAULT_LIMITS, MediaLimits
from keenvl.processing.media.pixels import Size
from keenvl.processing.media.sources import rereadable
from keenvl.processing.media.video import check_sampling, open_clip
from keenvl.processing.options import FRAME_OPTIONS, PIXEL_OPTIONS, SOURCE_OPTIONS, Options, check_known, take
from keenvl.processing.rows import ProcessedMedia, Row, truncation_length
from keenvl.processing.text import encode

MAX_ANSWER_TOKENS = 4096  # Videos leave an eighth of the context, up to this much, for the answer.
LOW_DETAIL_EDGE = 512


class MediaReader:
    """The part of a processor that reads media."""

    tokenizer: TokenizersBackend
    image_processor: Any
    context_length: int | None
    limits: MediaLimits = DEFAULT_LIMITS
    _caller_truncates = False  # Whether whoever calls it cuts the result to a length that it is not told.
    _is_strict = True  # False where it stands in for transformers' processor, which passes unknown options by.

    # What a family declares.
    image_token: str
    _markers: ClassVar[dict[str, Kind]]  # What stands for one picture or video in a prompt.
    _page_separator = ""  # Goes between the pages of a document, which share one marker.
    _image_options = PIXEL_OPTIONS
    _video_options = FRAME_OPTIONS

    def _picture_length(self, size: Size, options: Mapping[str, Any]) -> PictureLength:
        """The tokens that `_read_picture` writes for a picture of this size."""
        raise NotImplementedError

    def _low_detail(self) -> dict[str, Any]:
        """The options for `"detail": "low"`: about 512 x 512 pixels, and at most a quarter of the usual area."""
        raise NotImplementedError

    def _read_picture(self, image: Picture, options: Mapping[str, Any]) -> ProcessedMedia:
        raise NotImplementedError

    def _read_video(self, clip: Clip, options: Mapping[str, Any], budget: int | None) -> list[ProcessedMedia]:
        """Sample and process a video so that it takes at most `budget` tokens."""
        raise NotImplementedError

    def _marker(self, kind: Kind) -> str:
        return next(marker for marker, marked in self._markers.items() if marked == kind)

    def _split_at_markers(self, prompt: str) -> list[str]:
        """Text and markers by turns, starting and ending with text."""
        return re.split(f"({'|'.join(map(re.escape, self._markers))})", prompt)

    def _marker_kinds(self, prompt: str) -> list[Kind]:
        return [self._markers[marker] for marker in self._split_at_markers(prompt)[1::2]]

    def _read_rows(
        self, prompts: Sequence[str], media: list[list[MediaItem]], options: Options, must_fit: int | None = None
    ) -> list[Row]:
        """Measure every row, and only then draw any. A caller who cuts rows says how many characters `must_fit`."""
        must_fit = 0 if self._caller_truncates else must_fit
        if "video_metadata" in options.video:
            media = with_metadata(media, options.video.pop("video_metadata"))
        for items in media:
            self.limits.check("max_pictures", sum(item.kind == "image" for item in items), "the prompt")
        with ExitStack() as fetched:
            media = [[self._fetch(item, options, fetched) for item in items] for items in media]
            rows = list(zip(prompts, media, strict=True))
            checks = [self._measure(prompt[:must_fit], items, options) for prompt, items in rows]
            return [self._read_row(*row, check) for row, check in zip(rows, checks, strict=True)]

    def _fetch(self, item: MediaItem, options: Options, fetched: ExitStack) -> MediaItem:
        """The item with all the options that apply to it, and a source that is ready to be read."""
        is_picture = item.kind == "image"
        known = self._image_options if is_picture else self._video_options
        reader = "an image item" if is_picture else "a video item"
        own = dict(item.options)
        if self._is_strict and (detail := own.pop("detail", None)) is not None:  # transformers passes it by
            if detail != "low":
                raise ValueError(f'detail is "auto", "low", "high" or "original", not {detail!r:.60}.')
            own = take(self._low_detail(), known) | own
        own = check_known(own, known | SOURCE_OPTIONS, reader, self._is_strict)
        settings = dict(options.image if is_picture else options.video)
        if own.keys() & {"fps", "num_frames"}:  # The item's choice replaces the call's, of either kind.
            take(settings, ("fps", "num_frames"))
        settings |= own
        source = in_stated_layout(item.source, settings.pop("input_data_format", None))
        if is_picture:
            source = fetched.enter_context(rereadable(source, self.limits))
        return MediaItem(item.kind, source, settings)

    def _measure(self, prompt: str, items: list[MediaItem], options: Options) -> LengthCheck:
        """Check `prompt`, which may end before its last items, by the sizes that its pictures declare."""
        lengths: list[list[PictureLength]] = [[] for _ in items]
        for item, pages_of_item in zip(items, lengths, strict=True):
            if item.kind == "image":
                with closing(load_pages(item.source, limits=self.limits)) as pages:
                    count = sum(map(len, lengths)) + len(pages)
                    self.limits.check("max_pictures", count, f"the prompt with {pages.name}")
                    pages_of_item += [self._least_length(page, item.options) for page in pages.sizes()]

        parts = self._split_at_markers(prompt)
        lengths = lengths[: len(parts) // 2]
        parts[1::2] = [self._page_separator.join([self.image_token] * len(pages)) for pages in lengths]
        check = LengthCheck(
            "".join(parts),
            partial(self._count_tokens, add_special_tokens=options.text.get("add_special_tokens", True)),
            deque(length for pages in lengths for length in pages),
            self.context_length,
            truncation_length(self.tokenizer, options.text),
        )
        check.check()
        return check

    def _least_length(self, sizes: list[Size], options: Mapping[str, Any]) -> PictureLength:
        return min((self._picture_length(size, options) for size in sizes), default=PictureLength(1))

    def _read_row(self, prompt: str, items: list[MediaItem], check: LengthCheck) -> Row:
        """Read the pictures, and then the videos into the budget that is left. Each is dropped once processed."""
        row = Row(self._split_at_markers(prompt), [[] for _ in items], self._page_separator)
        for item, filling in zip(items, row.fillings, strict=True):
            if item.kind == "image":
                filling += self._read_pages(item.source, item.options, check)

        videos = [(item, filling) for item, filling in zip(items, row.fillings, strict=True) if item.kind == "video"]
        for done, (item, filling) in enumerate(videos):
            settings = for_8_bits(item.source, item.options, getattr(self, "video_processor", self.image_processor))
            check_sampling(settings.get("fps"), settings.get("num_frames"))
            budget, metadata = self._video_budget(row), settings.pop("video_metadata", None)
            with open_clip(item.source, self.limits, fps=settings.get("fps"), metadata=metadata) as clip:
                filling += self._read_video(clip, settings, None if budget is None else budget // (len(videos) - done))
        return row

    def _read_pages(self, source: Any, options: Mapping[str, Any], check: LengthCheck) -> Iterator[ProcessedMedia]:
        if (pixels := as_given(source, options, self.image_processor)) is not None:
            check.found(self._picture_length(size_of(pixels), options))
            yield self._read_picture(pixels, options)
            return
        options = for_8_bits(source, options, self.image_processor)
        with closing(load_pages(source, limits=self.limits)) as pages:
            for page in pages:
                check.found(self._picture_length(page.size, options))
                yield self._read_picture(page, options)

    def _video_budget(self, row: Row) -> int | None:
        if self.context_length is None:
            return None
        for_answer = min(self.context_length // 8, MAX_ANSWER_TOKENS)
        return self.context_length - for_answer - self._count_tokens(row.text)

    def _count_tokens(self, text: str, add_special_tokens: bool = False) -> int:
        return len(encode(self.tokenizer, text, add_special_tokens).ids)
