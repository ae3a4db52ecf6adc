"""The processor of families that were trained on still pictures alone: SmolVLM, LightOnOCR and Gemma 3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from transformers.image_processing_utils import get_size_dict
from transformers.image_utils import SizeDict

from keenvl.processing.arrays import Picture, resized, size_of
from keenvl.processing.base import Processor
from keenvl.processing.frame_selection import FrameSelection, thin_out
from keenvl.processing.media.clip import Clip
from keenvl.processing.media.limits import require_positive
from keenvl.processing.media.pixels import Size
from keenvl.processing.media.video import DEFAULT_FPS
from keenvl.processing.options import take
from keenvl.processing.resizing import requested_size, thicken
from keenvl.processing.rows import ProcessedMedia

DEFAULT_FRAMES = FrameSelection(fps=DEFAULT_FPS, min_frames=1, max_frames=16)


class StillsProcessor(Processor):
    """A video becomes a run of pictures, so the model is given no video inputs."""

    _template_knows_video = False
    _frame_options: ClassVar[dict[str, Any]] = {}  # How frames differ from other pictures by default.

    def _read_video(self, clip: Clip, options: Mapping[str, Any], budget: int | None) -> list[ProcessedMedia]:
        indices = clip.span_starts(DEFAULT_FRAMES.with_options(clip, options).count(clip))
        self.limits.check("max_frames", len(indices), clip.name)
        picture_options = self._frame_options | dict(options)
        if budget is not None:
            first = self._read_picture(next(clip.read([0])), picture_options)
            indices = thin_out(clip, indices, budget // self._count_tokens(first.text), options, Clip.span_starts)
        return [self._read_picture(frame.resize(clip.size), picture_options) for frame in clip.read(indices)]

    def _setting(self, name: str, options: Mapping[str, Any]) -> Any:
        return options.get(name, getattr(self.image_processor, name))

    def _bounds(self, options: Mapping[str, Any]) -> dict[str, int]:
        """The `size` setting, which holds either a `longest_edge`, or a `height` and a `width`."""
        size = self._setting("size", options)
        bounds = get_size_dict(dict(size) if isinstance(size, SizeDict) else size)
        if "longest_edge" not in bounds and "height" not in bounds:
            raise ValueError(f'`size` takes a "longest_edge", or a "height" and a "width", but got {size!r}.')
        require_positive(**bounds)
        return bounds

    def _input_size(self, size: Size, options: Mapping[str, Any]) -> Size:
        """The size at which transformers' processor is handed a picture."""
        size, longest_edge = requested_size(options, self.limits) or size, self._bounds(options).get("longest_edge")
        return thicken(size, longest_edge) if longest_edge else size

    def _as_input(self, image: Picture, options: Mapping[str, Any]) -> Picture:
        return resized(image, self._input_size(size_of(image), options))

    def _stock_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return take(dict(options), self._image_options) | {"input_data_format": "channels_first"}
