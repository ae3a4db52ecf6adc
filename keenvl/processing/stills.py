"""The processor of families that were trained on still pictures alone: SmolVLM and LightOnOCR."""

from collections.abc import Mapping
from typing import Any, ClassVar

from PIL import Image

from keenvl.processing.base import Processor
from keenvl.processing.frame_selection import FrameSelection, thin_out
from keenvl.processing.media.clip import Clip
from keenvl.processing.media.video import DEFAULT_FPS
from keenvl.processing.resizing import thicken
from keenvl.processing.rows import ProcessedMedia

DEFAULT_FRAMES = FrameSelection(fps=DEFAULT_FPS, min_frames=1, max_frames=16)


class StillsProcessor(Processor):
    """A video becomes a run of pictures, so the model is given no video inputs."""

    _template_knows_video = False
    _frame_options: ClassVar[dict[str, Any]] = {}  # How frames differ from other pictures by default.

    def _read_video(self, clip: Clip, options: Mapping[str, Any], budget: int | None) -> list[ProcessedMedia]:
        indices = clip.span_starts(DEFAULT_FRAMES.with_options(clip, options).count(clip))
        self.limits.check("max_frames", len(indices), clip.name)
        picture_options = self._frame_options | {key: options[key] for key in options.keys() & self._image_options}
        if budget is not None:
            first = self._read_picture(next(clip.read([0])), picture_options)
            indices = thin_out(clip, indices, budget // self._count_tokens(first.text), options, Clip.span_starts)
        return [self._read_picture(frame.resize(clip.size), picture_options) for frame in clip.read(indices)]

    def _thickened(self, image: Image.Image, options: Mapping[str, Any]) -> Image.Image:
        size = options.get("size", self.image_processor.size)
        longest_edge = size.get("longest_edge") if hasattr(size, "get") else None
        return thicken(image, longest_edge) if longest_edge else image
