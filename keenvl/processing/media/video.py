"""Reads a video from a file, an animation or frames in memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from keenvl.processing.media.clip import Clip
from keenvl.processing.media.container import VideoFile
from keenvl.processing.media.document import load_image
from keenvl.processing.media.limits import DEFAULT_LIMITS, MediaLimits, require_positive, unreadable
from keenvl.processing.media.pictures import (
    borrowing,
    decode_picture,
    is_animation,
    name_of,
    open_picture,
    reading_picture,
)
from keenvl.processing.media.pixels import array_size, from_array, is_array, white_level
from keenvl.processing.media.sources import HEIC, PICTURE, open_source

DEFAULT_FPS = 2.0
DEFAULT_DELAY_MS = 100  # What browsers give an animation's frame that declares no delay.


@dataclass(frozen=True, eq=False)
class Video:
    """Frames sampled from a video. Processors take one wherever they take a video, and keep its frames and times.

    Attributes:
        frames: Upright RGB frames, as uint8 of shape (frames, height, width, 3).
        times: When each frame appears, in seconds.
    """

    frames: np.ndarray = field(repr=False)
    times: list[float]


def load_video(
    source: Any,
    *,
    fps: float | None = None,
    num_frames: int | None = None,
    max_pixels: int | None = None,
    limits: MediaLimits = DEFAULT_LIMITS,
) -> Video:
    """Sample frames from a video, with their true times. Only the sampled frames are ever held.

    Args:
        source: A video file or an animation in any form that `load_image` takes, a list of pictures, or an array or
            tensor with frames on its first axis.
        fps: Take the first frame of every 1 / `fps` seconds; 2 by default. No frame is taken twice, so a high rate
            gives them all. Frames in memory carry no times, and are taken to be at this rate.
        num_frames: Instead of `fps`, take a frame from each of this many equal spans, or all if there are fewer.
        max_pixels: Larger frames are shrunk to this area as they are decoded.
        limits: What to refuse.

    Raises:
        MediaError: The source is missing, broken or over a limit.
    """
    check_sampling(fps, num_frames)
    require_positive(max_pixels=max_pixels)
    with open_clip(source, limits, fps=fps) as clip:
        if num_frames:
            indices = clip.span_starts(num_frames)
        else:
            periods = np.floor(clip.times * (fps or DEFAULT_FPS) + 1e-6)
            indices = np.unique(periods, return_index=True)[1].tolist()
        return collect(clip, indices, limits, max_pixels)


def check_sampling(fps: float | None, num_frames: int | None) -> None:
    require_positive(fps=fps, num_frames=num_frames)
    if fps is not None and num_frames is not None:
        raise ValueError("Give `fps` or `num_frames`, not both.")


def collect(clip: Clip, indices: Sequence[int], limits: MediaLimits, max_pixels: int | None = None) -> Video:
    limits.check("max_frames", len(indices), clip.name)
    scale = min(1, math.sqrt((max_pixels or math.inf) / math.prod(clip.size)))
    width, height = (max(1, int(side * scale)) for side in clip.size)
    frames = np.empty((len(indices), height, width, 3), np.uint8)
    for index, frame in enumerate(clip.read(indices)):
        frames[index] = np.asarray(frame.resize((width, height)))
    return Video(frames, clip.times[list(indices)].tolist())


@contextmanager
def open_clip(
    source: Any, limits: MediaLimits, *, fps: float | None = None, metadata: Mapping[str, Any] | None = None
) -> Iterator[Clip]:
    """Open any source. Frames in memory are timed by transformers' `VideoMetadata` if given, else by `fps`."""
    if is_array(source) or isinstance(source, list | tuple):
        yield _frames_clip(source, limits, fps or DEFAULT_FPS, metadata or {})
    elif metadata is not None:
        raise ValueError("`video_metadata` is for arrays and lists of frames. This video has times of its own.")
    elif isinstance(source, Video):
        yield _with_times(_frames_clip(source.frames, limits, DEFAULT_FPS, {}), source.times)
    elif isinstance(source, Image.Image):
        with borrowing(source, limits) as image:
            yield _animation_clip(image, name_of(source), limits)
    else:
        with open_source(source, limits) as media:
            if media.content in (PICTURE, HEIC):
                yield _animation_clip(open_picture(media, limits), media.name, limits)
            else:
                yield VideoFile(media, limits).as_clip()


def _frames_clip(frames: Any, limits: MediaLimits, fps: float, metadata: Mapping[str, Any]) -> Clip:
    name = "the given frames"
    if is_array(frames) and frames.ndim != 4:
        raise unreadable(name, f"their shape {tuple(frames.shape)} is not (T, H, W, C) or (T, C, H, W)")
    if not len(frames):
        raise unreadable(name, "there are none")
    white = None
    if is_array(frames):
        limits.check("max_pixels", math.prod(array_size(frames[0], name)), name)
        white = white_level(frames, name)  # Once for all: a dark frame alone would look like values from 0 to 1.

    def read(indices: Sequence[int]) -> Iterator[Image.Image]:
        for index in indices:
            yield from_array(frames[index], name, white) if white else load_image(frames[index], limits=limits)

    rate, kept = metadata.get("fps"), metadata.get("frames_indices")
    require_positive(fps=rate)
    times = np.arange(len(frames) + 1) / (rate or fps)
    clip = Clip(name, times[:-1], times[-1], next(read([0])).size, read, is_sampled=rate is None)
    return clip if rate is None or kept is None else _with_times(clip, [int(index) / rate for index in kept])


def _with_times(clip: Clip, times: Sequence[float]) -> Clip:
    gaps = np.diff(times)
    if len(times) != len(clip) or (gaps < 0).any():
        raise unreadable(clip.name, f"{len(clip)} frames need as many ascending times, but came with {list(times)}")
    duration = times[-1] + (gaps.mean() if gaps.any() else 1 / DEFAULT_FPS)
    return replace(clip, times=np.asarray(times, float), duration=duration, is_sampled=True)


def _animation_clip(image: Image.Image, name: str, limits: MediaLimits) -> Clip:
    """An animated GIF, PNG, WebP or AVIF. A still picture is a video of one frame."""
    is_animated = is_animation(image, name, limits)

    def read(indices: Sequence[int]) -> Iterator[Image.Image]:
        return (decode_picture(image, name, limits, index if is_animated else None) for index in indices)

    size, delays = next(read([0])).size, []
    with reading_picture(name, limits):
        for index in range(getattr(image, "n_frames", 1) if is_animated else 1):
            if is_animated:
                image.seek(index)
                limits.check("max_pixels", image.width * image.height, name)
                image.load()  # WebP and AVIF give a frame's delay only once it is decoded.
            delays.append(image.info.get("duration") or DEFAULT_DELAY_MS)
    times = np.cumsum([0, *delays]) / 1000
    return Clip(name, times[:-1], times[-1], size, read)
