"""What media reading refuses, and the error that it refuses with."""

import math
from dataclasses import dataclass
from numbers import Integral, Real


class MediaError(ValueError):
    """A picture, document or video cannot be read. The message names the file and the cause."""


class UndrawnWarning(UserWarning):
    """A page of a PDF could not be drawn in full. The message names the page, the cause and the remedy."""


@dataclass(frozen=True, kw_only=True)
class MediaLimits:
    """Bounds on untrusted media, each checked before the work that it bounds.

    Attributes:
        max_pixels: Pixels in one picture, rendered page or video frame.
        max_pages: Pages in one document.
        max_frames: Frames sampled from one video.
        max_pictures: Pictures in one prompt, counting every page of a document.
        max_download_bytes: Size of one download.
        download_timeout: Seconds for one download.
        allow_files: Whether a source may name a local file.
        allow_urls: Whether a source may name an http(s) URL.
    """

    max_pixels: int = 256_000_000
    max_pages: int = 5_000
    max_frames: int = 2_048
    max_pictures: int = 1_000
    max_download_bytes: int = 2**30
    download_timeout: float = 60.0
    allow_files: bool = True
    allow_urls: bool = True

    def check(self, limit: str, amount: int, name: str) -> None:
        """Raise a MediaError about `name` if `amount` is over the field called `limit`."""
        if amount > (allowed := getattr(self, limit)):
            raise MediaError(
                f"Cannot read {name}: too many {limit.removeprefix('max_').replace('_', ' ')}"
                f" ({amount:,}; MediaLimits.{limit} is {allowed:,})."
            )


DEFAULT_LIMITS = MediaLimits()


def unreadable(name: str, cause: object) -> MediaError:
    return MediaError(f"Cannot read {name}: {str(cause).rstrip('.')}.")


def require_positive(**numbers: float | None) -> None:
    """Counts of frames must also be whole."""
    for name, number in numbers.items():
        kind, noun = (Integral, "whole number") if name.endswith("_frames") else (Real, "number")
        if number is not None and not (isinstance(number, kind) and 0 < float(number) < math.inf):
            raise ValueError(f"`{name}` must be a positive {noun}, not {number!r}.")
