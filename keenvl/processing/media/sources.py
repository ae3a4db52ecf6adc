"""Turns a path, a URL, a data URI or bytes into an open file, and tells from its first bytes what it is."""

import base64
import io
import os
import re
import string
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any

from keenvl.processing.media.limits import MediaLimits, unreadable

HEAD_BYTES = 1024  # A PDF's signature may lie anywhere within this many.
SPOOL_BYTES = 16 * 2**20  # Larger downloads go to disk.

PICTURE, HEIC, PDF, VIDEO = "a picture", "a HEIC picture", "a PDF", "a video"
SIGNATURES = {
    PICTURE: (
        rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0|....ftypavi[fs]"
        rb"|\0\0\0\x0cjP  |\xff\x4f\xff\x51"  # JPEG 2000, boxed and bare.
        rb"|P[1-6](\s|#[^\n]*\n)+\d+\s+\d+\s|8BPS\0\x01|qoif\0|\0\0\x01\0[^\0]\0"  # PPM, PSD, QOI and ICO.
    ),
    HEIC: rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    VIDEO: rb"....(ftyp|moov|mdat)|\x1aE\xdf\xa3|RIFF....AVI |FLV\x01",
    "an SVG drawing": rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg",
    "an HTML page": rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<(?i:!doctype html|html|head|body)",
    "a Git LFS pointer": rb"version https://git-lfs",
    "a ZIP archive or an Office file": rb"PK\x03\x04",
    PDF: rb".*%PDF-\d",
}


@dataclass(frozen=True)
class MediaFile:
    """A seekable file, what to call it in an error, and the key of SIGNATURES that it matches, if any."""

    file: IO[bytes]
    name: str
    content: str | None


@contextmanager
def open_source(source: Any, limits: MediaLimits) -> Iterator[MediaFile]:
    name, opened = _open(source, limits)
    with opened as file:
        file.seek(0)
        head = file.read(HEAD_BYTES)
        file.seek(0)
        if not head:
            raise unreadable(name, "the file is empty")
        yield MediaFile(file, name, _identify(head))


@contextmanager
def rereadable(source: Any, limits: MediaLimits) -> Iterator[Any]:
    """Give a source that can be opened again. A URL or a pipe is read once, and a file on disk is not held open."""
    if isinstance(source, str | os.PathLike) or hasattr(source, "read"):
        with open_source(source, limits) as media:
            if isinstance(media.file, io.BytesIO | tempfile.SpooledTemporaryFile):
                yield media
                return
    yield source


def _identify(head: bytes) -> str | None:
    return next((content for content, signature in SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


def _open(source: Any, limits: MediaLimits) -> tuple[str, Any]:
    if isinstance(source, MediaFile):
        return source.name, nullcontext(source.file)
    if isinstance(source, bytes | bytearray | memoryview):
        return "the given bytes", io.BytesIO(source)
    if hasattr(source, "read"):
        name = str(getattr(source, "name", "the given file object"))
        if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
            raise unreadable(name, "the file object must be open in binary mode")
        return name, nullcontext(source) if source.seekable() else io.BytesIO(source.read())
    if isinstance(source, os.PathLike):
        return _open_path(os.fsdecode(source), limits)
    if not isinstance(source, str):
        raise TypeError(
            f"Expected a path, a URL, a data URI, bytes, a PIL image or an array, but got {type(source).__name__}."
        )
    scheme = source[:8].lower()
    if scheme.startswith(("http://", "https://")):
        return _download(source, limits)
    if scheme.startswith("data:"):
        return "the data URI", io.BytesIO(_decode_data_uri(source))
    if scheme.startswith("file://"):
        return _open_path(urllib.request.url2pathname(urllib.parse.urlsplit(source).path), limits)
    if _is_base64_of_media(source):
        return "the base64 string", io.BytesIO(_decode_base64(source, "the base64 string"))
    return _open_path(source, limits)


def _open_path(name: str, limits: MediaLimits) -> tuple[str, IO[bytes]]:
    shown = name if 0 < len(name) <= 300 else repr(name[:60])
    if not limits.allow_files:
        raise unreadable(shown, "reading local files is switched off (MediaLimits.allow_files)")
    try:
        file = Path(os.path.expanduser(name)).open("rb")  # noqa: PTH111, SIM115 (Path's raises on "~draft.png")
    except FileNotFoundError:
        raise unreadable(shown, "there is no such file") from None
    except (OSError, ValueError) as error:
        raise unreadable(shown, getattr(error, "strerror", error)) from None
    if file.seekable():
        return shown, file
    with file:  # A pipe.
        return shown, io.BytesIO(file.read())


def _is_base64_of_media(text: str) -> bool:
    try:
        return _identify(base64.b64decode(text[:32], validate=True)) is not None
    except ValueError:
        return False


def _decode_base64(text: str, name: str) -> bytes:
    text = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")  # Wrapped or URL-safe too.
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise unreadable(name, "it is not valid base64") from None


def _decode_data_uri(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    if header.lower().endswith(";base64"):
        return _decode_base64(urllib.parse.unquote(payload), "the data URI")
    return urllib.parse.unquote_to_bytes(payload)


def _download(url: str, limits: MediaLimits) -> tuple[str, IO[bytes]]:
    name = re.sub(r"(?<=//)[^/]*@", "", url).partition("?")[0]  # Errors get logged, so leave secrets out.
    if not limits.allow_urls:
        raise unreadable(name, "fetching URLs is switched off (MediaLimits.allow_urls)")
    file = tempfile.SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115 (the caller closes it)
    try:
        for chunk in _fetch(url, name, limits):
            file.write(chunk)
    except BaseException:
        file.close()
        raise
    return name, file


def _fetch(url: str, name: str, limits: MediaLimits) -> Iterator[bytes]:
    deadline = time.monotonic() + limits.download_timeout
    received = declared = 0
    try:
        request = urllib.request.Request(urllib.parse.quote(url, string.punctuation), headers={"User-Agent": "keenvl"})
        with urllib.request.urlopen(request, timeout=limits.download_timeout) as response:
            declared = response.length or 0
            while max(received, declared) <= limits.max_download_bytes and (chunk := response.read1(2**20)):
                if time.monotonic() > deadline:  # The socket's timeout restarts with every byte.
                    raise TimeoutError
                received += len(chunk)
                yield chunk
    except urllib.error.HTTPError as error:
        error.close()
        raise unreadable(name, f"the server answered {error.code} {error.reason}") from None
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        if isinstance(reason, TimeoutError):
            reason = f"it timed out (MediaLimits.download_timeout is {limits.download_timeout:g} s)"
        raise unreadable(name, f"the download failed: {reason}") from None
    limits.check("max_download_bytes", max(received, declared), name)
    if received < declared:
        raise unreadable(name, f"the download was cut short, at {received:,} of {declared:,} bytes")
