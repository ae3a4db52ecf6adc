"""Pairs the media of a call with the markers in its prompts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from keenvl.processing.chat import Kind, MediaItem
from keenvl.processing.media.limits import DEFAULT_LIMITS
from keenvl.processing.media.pictures import is_animation, name_of
from keenvl.processing.media.pixels import is_array


def pair_up(kinds: Sequence[Sequence[Kind]], images: Any, videos: Any) -> list[list[MediaItem]]:
    """Each row's media in prompt order, given the kinds of each row's markers."""
    sources = {
        "image": iter(_in_order("image", images, [row.count("image") for row in kinds])),
        "video": iter(_in_order("video", videos, [row.count("video") for row in kinds])),
    }
    return [[MediaItem(kind, next(sources[kind])) for kind in row] for row in kinds]


def fill_in(rows: list[list[MediaItem]], images: Any, videos: Any) -> list[list[MediaItem]]:
    """Give the items that name no source those from `images` and `videos`."""
    paired = pair_up([[item.kind for item in row if item.source is None] for row in rows], images, videos)
    spare = (item.source for row in paired for item in row)
    return [[replace(item, source=next(spare)) if item.source is None else item for item in row] for row in rows]


def with_metadata(rows: list[list[MediaItem]], metadata: Any) -> list[list[MediaItem]]:
    """Hand each video its entry of `video_metadata`."""
    entries, count = flatten(metadata), sum(item.kind == "video" for row in rows for item in row)
    if len(entries) != count:
        raise ValueError(f"`video_metadata` has {len(entries)} entries for {count} videos.")
    spare = ({"video_metadata": entry} for entry in entries)
    return [
        [replace(item, options=next(spare) | item.options) if item.kind == "video" else item for item in row]
        for row in rows
    ]


def flatten(nested: Any) -> list[Any]:
    if isinstance(nested, list | tuple):
        return [leaf for branch in nested for leaf in flatten(branch)]
    return [nested]


def as_list(kind: Kind, sources: Any) -> list[Any]:
    if sources is None:
        return []
    if isinstance(sources, list | tuple):
        is_one_video = kind == "video" and len(sources) > 0 and all(map(_is_frame, sources))
        return [sources] if is_one_video else list(sources)
    is_stack = is_array(sources) and sources.ndim == {"image": 4, "video": 5}[kind]
    return list(sources) if is_stack else [sources]


def _is_frame(source: Any) -> bool:
    if isinstance(source, Image.Image):
        return not is_animation(source, name_of(source), DEFAULT_LIMITS)
    return is_array(source) and source.ndim < 4


def _in_order(kind: Kind, sources: Any, counts: list[int]) -> list[Any]:
    """Flatten media that came as one list for the whole batch or as one list a row."""
    items = as_list(kind, sources)
    if len(items) == len(counts) and all(item is None or isinstance(item, list | tuple) for item in items):
        lengths = [len(item or ()) for item in items]
        if lengths == counts:
            return [source for row in items for source in row or ()]
        if kind == "image":  # For videos, an inner list may instead be the frames of one.
            raise ValueError(f"The prompts have {counts} image markers, row by row, but {lengths} images were given.")
    items = [item for item in (flatten(items) if kind == "image" else items) if item is not None]
    if len(items) != sum(counts):
        raise ValueError(
            f"The text has {sum(counts)} {kind} markers, but {len(items)} {kind}s were given. "
            "`apply_chat_template` writes one marker for each picture or video in a conversation."
        )
    return items
