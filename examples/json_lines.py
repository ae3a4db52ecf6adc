"""Reads a training set from a JSON Lines file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MEDIA_KEYS = {"image", "images", "image_url", "video", "videos", "video_url", "url", "path"}
NESTING_KEYS = {"messages", "prompt", "completion", "content"}
# Besides line ends: the marks that joining files leaves behind, and the punctuation of a file that is one JSON array.
BETWEEN_ROWS = re.compile(r"[\s\ufeff\x1a,\[\]]*")


def read_rows(file: Path) -> list[dict[str, Any]]:
    """Each row gets its place in the file as its `id`, for errors, and its media paths start at the file's folder."""
    rows = [_located(row, file.parent) | {"id": f"{file.name}, line {line}"} for line, row in _objects(file)]
    if not rows:
        raise ValueError(f"{file} has no rows.")
    return rows


def _text(file: Path) -> str:
    content = file.read_bytes()
    encoding = json.detect_encoding(content)
    try:
        return re.sub(r"\r\n?", "\n", content.decode(encoding))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{file}, line {line}: this is not {encoding.upper()}. Save the file as UTF-8.") from None


def _objects(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    text, decoder = _text(file), json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while (gap := BETWEEN_ROWS.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{file}, line {line}: this row is not valid JSON ({error}).") from None
        if not isinstance(row, dict):
            raise ValueError(f"{file}, line {line}: a row is a JSON object, not {row!r:.60}.")
        yield line, row


def _located(value: Any, folder: Path, is_media: bool = False) -> Any:
    if isinstance(value, list):
        return [_located(item, folder, is_media) for item in value]
    if isinstance(value, dict):
        nested = value.keys() & (MEDIA_KEYS | NESTING_KEYS)
        return value | {key: _located(value[key], folder, key in MEDIA_KEYS) for key in nested}
    if is_media and isinstance(value, str):
        for path in (folder / value, folder / value.replace("\\", "/")):  # as written, or as written on Windows
            if _is_file(path):
                return str(path)
    return value


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # too long for a name, as a data URI is
        return False
