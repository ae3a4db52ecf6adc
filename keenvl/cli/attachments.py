"""From the files that a user names to `ask` or `chat`, to the items of a message."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from keenvl.ocr.inputs import DOCUMENT_SUFFIXES
from keenvl.processing.media.container import VideoFile
from keenvl.processing.media.limits import DEFAULT_LIMITS, MediaError, unreadable
from keenvl.processing.media.pictures import open_picture
from keenvl.processing.media.sources import VIDEO, MediaFile, open_source

_SUFFIXES = DOCUMENT_SUFFIXES | {".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
_URL = re.compile(r"(https?|file)://\S+", re.IGNORECASE)


def _is_file(text: str) -> bool:
    return os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113 (Path's raise on "~draft" and on long text)


def _is_video(media: MediaFile) -> bool:
    """Many video formats have no signature, and nor has TGA, so such a file is tried as each."""
    if media.content is not None:
        return media.content == VIDEO
    with suppress(MediaError):
        VideoFile(media, DEFAULT_LIMITS).as_clip()
        return True
    with suppress(MediaError):
        open_picture(media, DEFAULT_LIMITS)
        return False
    raise unreadable(media.name, "it is damaged, or in no known picture or video format")


def attachment(source: str) -> dict[str, Any]:
    """A message item for a path or URL, which is fetched once however many turns follow."""
    with open_source(source, DEFAULT_LIMITS) as media:
        kind = "video" if _is_video(media) else "image"
        media.file.seek(0)
        return {"type": kind, kind: source if _is_file(source) else media.file.read()}


def looks_like_file(text: str) -> bool:
    """Whether what stands in a question's place is more likely a file, even a mistyped one."""
    suffix = PurePath(text).suffix.lower()
    return bool(_URL.fullmatch(text) or (suffix and _is_file(text)) or (suffix in _SUFFIXES and len(text.split()) == 1))


def typed_sources(text: str) -> list[str]:
    """What `text` names as it stands, or else without the quoting that a terminal gives dragged files."""
    if not _is_file(text) and not _URL.fullmatch(text):
        with suppress(ValueError):  # an unclosed quote
            words = shlex.split(text)
            if len(words) == 1 or any(map(_is_file, words)):
                return words
    return [text]
