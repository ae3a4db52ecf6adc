"""What the families share in choosing a video's frames: the options, and fitting the choice into the context."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from keenvl.processing.media.clip import Clip
from keenvl.processing.media.limits import require_positive


@dataclass(frozen=True)
class FrameSelection:
    fps: float
    min_frames: int
    max_frames: int
    num_frames: int | None = None
    keeps_all: bool = False

    def with_options(self, clip: Clip, options: Mapping[str, Any]) -> "FrameSelection":
        """These defaults under a call's options. Frames that somebody chose are all kept unless the call says more."""
        chosen = {key: options[key] for key in ("fps", "min_frames", "max_frames", "num_frames") if key in options}
        require_positive(**chosen)
        most = chosen.get("max_frames", max(self.max_frames, chosen.get("min_frames", 0)))
        least = chosen.get("min_frames", min(self.min_frames, most))
        if least > most:
            raise ValueError(f"`min_frames` ({least}) is greater than `max_frames` ({most}).")
        samples = options.get("do_sample_frames", bool(chosen) or not (clip.is_sampled or self.keeps_all))
        if not samples and (unread := sorted(chosen.keys() - ({"fps"} if clip.is_sampled else set()))):
            raise ValueError(f"`do_sample_frames=False` contradicts {', '.join(unread)}.")
        num_frames = chosen.get("num_frames", None if "fps" in chosen else self.num_frames)
        return FrameSelection(chosen.get("fps", self.fps), least, most, num_frames, keeps_all=not samples)

    def count(self, clip: Clip) -> int:
        """How many frames to take: those at `fps`, within the bounds."""
        if self.keeps_all:
            return len(clip)
        at_rate = len(clip) if math.isinf(self.fps) else clip.frames_in(self.fps)
        wanted = self.num_frames or min(max(at_rate, self.min_frames), self.max_frames)
        return min(wanted, len(clip))


def thin_out(
    clip: Clip, indices: list[int], most: int, options: Mapping[str, Any], spread: Callable[[Clip, int], list[int]]
) -> list[int]:
    """Choose fewer frames, across the whole clip, if only `most` fit in the context."""
    if len(indices) <= most:
        return indices
    problem = f"Only {max(most, 0)} of the {len(indices)} frames from {clip.name} fit in the model's context"
    if most < 1 or "num_frames" in options or options.get("do_sample_frames") is False:
        raise ValueError(f"{problem}. Shorten the prompt, or ask for fewer or smaller frames.")
    warnings.warn(f"{problem}, so they are spaced further apart.", stacklevel=2)
    return spread(clip, most)


def clock_time(seconds: float) -> str:
    return "{:02d}:{:02d}".format(*divmod(int(seconds), 60))
