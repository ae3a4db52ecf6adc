"""An opened video, and the rules that choose frames from it by their true times."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image


@dataclass(frozen=True)
class Clip:
    """A video whose frames are listed but not yet decoded.

    Attributes:
        times: When each frame appears, in seconds, ascending.
        duration: When the last frame ends.
        size: The upright width and height.
        read: Decodes the frames at some ascending indices, one at a time. Each is a new RGB image.
        is_sampled: Whether somebody has chosen these frames already.
    """

    name: str
    times: np.ndarray
    duration: float
    size: tuple[int, int]
    read: Callable[[Sequence[int]], Iterator[Image.Image]]
    is_sampled: bool = False

    def __len__(self) -> int:
        return len(self.times)

    def frames_in(self, fps: float) -> int:
        """How many whole periods of 1 / `fps` seconds the clip lasts."""
        return int((self.duration - self.times[0]) * fps + 1e-6)

    def every(self, seconds: float) -> list[int]:
        """The frame nearest to each multiple of `seconds`."""
        indices = self._positions(np.arange(self.times[0], self.duration, seconds)).round()
        return [int(index) for index in indices if index < len(self)]

    def span_starts(self, count: int) -> list[int]:
        """The frame on screen at the start of each of `count` equal spans, or all frames if there are no more."""
        if count >= len(self):
            return list(range(len(self)))
        return self.on_screen_at(np.linspace(self.times[0], self.duration, count, endpoint=False))

    def on_screen_at(self, moments: ArrayLike) -> list[int]:
        return self._positions(np.asarray(moments)).astype(int).tolist()

    def first_to_last(self, count: int) -> list[int]:
        """`count` evenly spaced frames that include both ends, or all frames if there are no more."""
        if count >= len(self):
            return list(range(len(self)))
        return self._positions(np.linspace(self.times[0], self.times[-1], count)).round().astype(int).tolist()

    def _positions(self, moments: np.ndarray) -> np.ndarray:
        """Fractional frame indices: `moment * fps` at a constant rate, less the float error."""
        return np.interp(moments, np.append(self.times, self.duration), np.arange(len(self) + 1)).round(6)
