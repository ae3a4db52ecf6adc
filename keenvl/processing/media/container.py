"""Decodes video files with PyAV."""

import bisect
import struct
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from keenvl.processing.media.broadcast import JITTER, on_one_clock
from keenvl.processing.media.clip import Clip
from keenvl.processing.media.lengths import lacks_bytes
from keenvl.processing.media.limits import MediaLimits, unreadable
from keenvl.processing.media.pixels import on_white
from keenvl.processing.media.sources import VIDEO, MediaFile

# Only self-contained formats: FFmpeg's playlist formats would open the files and URLs that they name.
DEMUXERS = "mov,matroska,avi,flv,mpegts,mpeg,asf,ogg,mxf,nut,dv,rm,ivf,obu,h264,hevc,m4v,mpegvideo,yuv4mpegpipe"
SOUND_DEMUXERS = "mp3,wav,flac,aac"  # Opened only to say that they hold no video.
INDEXED_DEMUXERS = ("mov", "matroska")  # These seek exactly, and declare a duration that can be trusted.
BROADCAST_DEMUXERS = ("mpegts", "mpeg")  # A whole recording of these may start and stop anywhere.
FALLBACK_FPS = 25
DAMAGED = "the file is damaged or cut short"

# The signs of the 2x2 part of a display matrix, and what turns such a frame upright.
UPRIGHT_BY_MATRIX = {
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class VideoFile:
    """Lists a file's frames from its packets, with no decoding, and then decodes only as much as is asked for."""

    def __init__(self, media: MediaFile, limits: MediaLimits) -> None:
        self._media, self._limits = media, limits
        self._stamps: np.ndarray | None = None  # Each frame's timestamp, where the file has usable ones.
        self._keyframes: list[int] = []  # The timestamps that are safe to seek to.

    def as_clip(self) -> Clip:
        with self._opened() as (container, stream):
            times, duration = self._list_frames(container, stream)
        size = next(self.read([0])).size
        return Clip(self._media.name, times, duration, size, self.read)

    def read(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        with self._opened() as (container, stream):
            stream.thread_type = "AUTO"
            frames = enumerate(_decode(container, stream))
            frame, position = None, None
            for index in indices:
                target = index if self._stamps is None else int(self._stamps[index])
                if (keyframe := self._keyframe_ahead(position, target)) is not None:
                    container.seek(keyframe, stream=stream)
                    frames = enumerate(_decode(container, stream))
                while position is None or position < target:
                    count, frame = next(frames, (0, None))
                    if frame is None:
                        raise unreadable(self._media.name, f"{DAMAGED} at frame {index}")
                    position = count if self._stamps is None else frame.pts
                yield self._as_displayed(frame, stream)

    def _keyframe_ahead(self, position: int | None, target: int) -> int | None:
        """The last keyframe up to `target`, if jumping there skips any decoding."""
        found = bisect.bisect_right(self._keyframes, target) - 1
        return self._keyframes[found] if found > 0 and (position is None or self._keyframes[found] > position) else None

    def _list_frames(self, container: Any, stream: Any) -> tuple[np.ndarray, float]:
        name, demuxer = self._media.name, _demuxer(container)
        stamps = array("q")
        keyframes: list[int] = []
        count, video_end, file_end, ends_badly = 0, 0, 0.0, False
        for packet in _packets(container, stream) if demuxer in BROADCAST_DEMUXERS else container.demux():
            if not packet.size:
                continue
            ends_badly = packet.is_corrupt and demuxer not in BROADCAST_DEMUXERS
            if packet.pts is not None:
                file_end = max(file_end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
            if packet.stream.index != stream.index or packet.is_discard:
                continue
            count += 1
            if packet.pts is not None:
                if demuxer in ("matroska", "flv") and stamps and _restarts(packet, stamps[-1]):
                    raise unreadable(name, "its timestamps start again, as when two files are joined end to end")
                stamps.append(packet.pts)
                video_end = max(video_end, packet.pts + (packet.duration or 0))
                if packet.is_keyframe:
                    keyframes.append(packet.pts)

        period = 1 / float(stream.average_rate or stream.guessed_rate or FALLBACK_FPS)
        declared = (container.duration or 0) / 1e6
        lacks_time = demuxer in INDEXED_DEMUXERS and declared - file_end > max(0.5, 0.05 * declared)
        # Writers of these two often misstate the size, so it counts only if frames are missing too.
        has_all_frames = {"avi": count >= stream.frames, "flv": declared - file_end < period / 2}.get(demuxer)
        if not count or ends_badly or lacks_time or (not has_all_frames and lacks_bytes(self._media.file, demuxer)):
            raise unreadable(name, "the file is cut short")

        if len(stamps) < count or demuxer == "avi":  # AVI stores no times, and FFmpeg guesses them out of order.
            return np.arange(count) * period, count * period
        self._stamps = np.unique(stamps)
        if demuxer in INDEXED_DEMUXERS:
            self._keyframes = sorted(keyframes)
        tick = stream.time_base
        times = (np.append(self._stamps, video_end) - self._stamps[0]) * tick.numerator / tick.denominator
        return times[:-1], float(times[-1] if times[-1] > times[-2] else times[-2] + period)

    def _as_displayed(self, frame: Any, stream: Any) -> Image.Image:
        width = max(1, round(frame.width * (stream.sample_aspect_ratio or 1)))  # DVD pixels are not square.
        self._limits.check("max_pixels", width * frame.height, self._media.name)
        has_alpha = any(component.is_alpha for component in frame.format.components)
        pixels = frame.to_ndarray(width=width, format="rgba" if has_alpha else "rgb24")
        image = on_white(Image.fromarray(pixels)) if has_alpha else Image.fromarray(pixels)
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return image
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        turn = UPRIGHT_BY_MATRIX.get(tuple(np.sign([a, b, c, d]).tolist()))
        return image if turn is None else image.transpose(turn)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        name, content = self._media.name, self._media.content
        try:
            import av
        except ImportError as error:
            raise ImportError(f"Reading {name} needs `pip install av`.") from error
        if content not in (VIDEO, None):
            raise unreadable(name, f"it is {content}, not a video")
        self._media.file.seek(0)
        options = {"format_whitelist": f"{DEMUXERS},{SOUND_DEMUXERS}"}
        try:
            with av.open(self._media.file, "r", container_options=options, metadata_errors="ignore") as container:
                cover_art = av.stream.Disposition.attached_pic
                streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
                if not streams:
                    raise unreadable(name, "it has no video stream" if container.streams.audio else DAMAGED)
                if streams[0].codec_context is None:
                    raise unreadable(name, "the file is cut short, or its codec is not supported")
                self._limits.check("max_pixels", streams[0].width * streams[0].height, name)
                yield container, streams[0]
        except (av.FFmpegError, OSError) as error:
            cause = DAMAGED if content else "it is damaged, or in no known video format"
            raise unreadable(name, f"{cause} ({error.strerror})") from error


def _demuxer(container: Any) -> str:
    return container.format.name.split(",")[0]


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    packets = container.demux(stream)
    return on_one_clock(packets) if _demuxer(container) in BROADCAST_DEMUXERS else packets


def _decode(container: Any, stream: Any) -> Iterator[Any]:
    return (frame for packet in _packets(container, stream) for frame in packet.decode())


def _restarts(packet: Any, previous_pts: int) -> bool:
    return packet.is_keyframe and (previous_pts - packet.pts) * packet.time_base > JITTER
