"""The processor of families that cut pictures and videos into a grid of patches: ERNIE and Qwen3-VL."""

import math
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, ClassVar

import torch
from PIL import Image
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import SizeDict

from keenvl.processing.arrays import Picture, as_tensor, size_of
from keenvl.processing.base import Processor
from keenvl.processing.frame_selection import FrameSelection, thin_out
from keenvl.processing.length import PictureLength
from keenvl.processing.media.clip import Clip
from keenvl.processing.media.limits import require_positive
from keenvl.processing.media.pixels import Size
from keenvl.processing.media.video import DEFAULT_FPS
from keenvl.processing.options import FIXED_OPTIONS, FRAME_OPTIONS, PIXEL_OPTIONS, VALUE_OPTIONS, take
from keenvl.processing.reading import LOW_DETAIL_EDGE
from keenvl.processing.resizing import area_range, cap_area, fit_area, requested_size
from keenvl.processing.rows import ProcessedMedia

AREA_OPTIONS = frozenset({"min_pixels", "max_pixels"})
CALL_ONLY = frozenset({"total_pixels", "video_metadata"})  # Video options that have no default.
PATCH_SETTINGS = ("patch_size", "temporal_patch_size", "merge_size")
OUTPUT_NAMES = {"image": ("pixel_values", "image_grid_thw"), "video": ("pixel_values_videos", "video_grid_thw")}
GROUPS_PER_CHUNK = 2  # Normalising copies its input three times, so a video goes through a few frames at a time.


class GridProcessor(Processor):
    """A token stands for one cell of `merge_size` x `merge_size` patches, over one group of a video's frames."""

    return_mm_token_type_ids = True
    _image_options = PIXEL_OPTIONS | AREA_OPTIONS
    _video_options = PIXEL_OPTIONS | AREA_OPTIONS | FRAME_OPTIONS | {"total_pixels"}
    _spread: ClassVar[Callable[[Clip, int], list[int]]]  # The family's way to choose some number of frames.
    _patchify_options: ClassVar[dict[str, Any]] = {}

    def _frame_size(self, clip: Clip, count: int, options: Mapping[str, Any]) -> tuple[int, int]:
        raise NotImplementedError

    def _least_frame_area(self, options: Mapping[str, Any]) -> int:
        """To fit the context, frames shrink to this area before any are dropped."""
        raise NotImplementedError

    def _video_text(self, times: list[float], cells: int) -> str:
        raise NotImplementedError

    def _annotate(self, frame: Image.Image, time: float, options: Mapping[str, Any]) -> Image.Image:
        return frame

    def _choose_frames(self, clip: Clip, selection: FrameSelection) -> list[int]:
        return type(self)._spread(clip, selection.count(clip))

    @property
    def model_input_names(self) -> list[str]:
        return [*super().model_input_names, "mm_token_type_ids"]

    @property
    def _fixed_options(self) -> dict[str, Any]:
        patches = {name: getattr(self.video_processor, name) for name in PATCH_SETTINGS}
        return FIXED_OPTIONS | patches

    @classmethod
    def _image_settings(cls, settings: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's settings under the options of `from_pretrained`, with the areas in `size` alone."""
        overrides = take(options, cls._image_options)
        least, most = area_range(settings["size"], {key: settings[key] for key in AREA_OPTIONS if settings.get(key)})
        least, most = area_range({"shortest_edge": least, "longest_edge": most}, overrides)
        areas = {"size": {"shortest_edge": least, "longest_edge": most}, "min_pixels": None, "max_pixels": None}
        return {**settings, **overrides, **areas}

    def _fixed_size(self, size: Size, processor: Any, options: Mapping[str, Any]) -> tuple[int, int] | None:
        """The height and width, if the caller has set them or switched resizing off."""
        cell = cell_of(processor)
        if requested := requested_size(options, self.limits):
            width, height = (max(1, round(side / cell)) * cell for side in requested)
            return height, width
        if options.get("do_resize", processor.do_resize):
            return None
        if any(side % cell for side in size):
            raise ValueError(f"With `do_resize=False`, sides must be multiples of {cell}, but got {size}.")
        return size[1], size[0]

    def _picture_size(self, size: Size, options: Mapping[str, Any]) -> tuple[int, int]:
        """The height and width to resize to."""
        processor, (width, height) = self.image_processor, size
        return self._fixed_size(size, processor, options) or fit_area(
            height, width, cell_of(processor), *area_range(processor.size, options)
        )

    def _low_detail(self) -> dict[str, Any]:
        return {"max_pixels": min(LOW_DETAIL_EDGE**2, self.image_processor.size["longest_edge"] // 4)}

    def _picture_length(self, size: Size, options: Mapping[str, Any]) -> PictureLength:
        return PictureLength(math.prod(self._picture_size(size, options)) // cell_of(self.image_processor) ** 2)

    def _read_picture(self, image: Picture, options: Mapping[str, Any]) -> ProcessedMedia:
        processor, size = self.image_processor, self._picture_size(size_of(image), options)
        output = processor(_resize(image, size, processor, options), **_normalizing(options))
        cells = math.prod(size) // cell_of(processor) ** 2
        grid = tuple(output["image_grid_thw"][0].tolist())
        return ProcessedMedia("image", self.image_token * cells, cells, output["pixel_values"], grid)

    def _sample(self, clip: Clip, options: Mapping[str, Any]) -> list[int]:
        processor = self.video_processor
        defaults = FrameSelection(
            processor.fps or DEFAULT_FPS,
            processor.min_frames,
            processor.max_frames,
            processor.num_frames,
            keeps_all=not processor.do_sample_frames,
        )
        return self._choose_frames(clip, defaults.with_options(clip, options))

    def _read_video(self, clip: Clip, options: Mapping[str, Any], budget: int | None) -> list[ProcessedMedia]:
        processor = self.video_processor
        cell, group = cell_of(processor), processor.temporal_patch_size
        require_positive(total_pixels=options.get("total_pixels"))
        indices = self._sample(clip, options)
        self.limits.check("max_frames", len(indices), clip.name)
        fixed_size = self._fixed_size(clip.size, processor, options)
        size = fixed_size or self._frame_size(clip, len(indices), options)
        if "total_pixels" in options and not fixed_size:  # A group of frames counts once, as it does in tokens.
            size = cap_area(size, cell, options["total_pixels"] // math.ceil(len(indices) / group))
        if budget is not None:
            overhead = self._count_tokens(self._video_text([clip.duration] * group, 0))
            overhead += 2 * bool(overhead)  # Another time may take more tokens to write.
            if not fixed_size:
                cells = budget // math.ceil(len(indices) / group) - overhead
                size = cap_area(size, cell, max(cells * cell**2, self._least_frame_area(options)))
            most = budget // (math.prod(size) // cell**2 + overhead) * group
            indices = thin_out(clip, indices, most, options, type(self)._spread)

        indices += indices[-1:] * (-len(indices) % group)
        times, cells = clip.times[indices].tolist(), math.prod(size) // cell**2
        pixels, grid = self._patchify(clip, indices, size, options)
        return [ProcessedMedia("video", self._video_text(times, cells), cells * len(indices) // group, pixels, grid)]

    def _patchify(
        self, clip: Clip, indices: list[int], size: tuple[int, int], options: Mapping[str, Any]
    ) -> tuple[torch.Tensor, tuple[int, ...]]:
        processor = self.video_processor
        frames = (
            _resize(self._annotate(frame, clip.times[index], options), size, processor, options)
            for frame, index in zip(clip.read(indices), indices, strict=True)
        )
        pixels, filled, depth = torch.empty(0), 0, 0
        while chunk := list(islice(frames, GROUPS_PER_CHUNK * processor.temporal_patch_size)):
            output = processor(
                [torch.stack(chunk)], do_sample_frames=False, **self._patchify_options, **_normalizing(options)
            )
            patches, (steps, rows, columns) = output["pixel_values_videos"], output["video_grid_thw"][0].tolist()
            if not filled:
                pixels = patches.new_empty(len(patches) * len(indices) // len(chunk), patches.shape[1])
            pixels[filled : filled + len(patches)] = patches
            filled, depth = filled + len(patches), depth + steps
        return pixels, (depth, rows, columns)

    def _collate(self, rows: list[list[ProcessedMedia]]) -> dict[str, torch.Tensor]:
        inputs = {}
        for kind, (pixels_name, grid_name) in OUTPUT_NAMES.items():
            if media := [item for row in rows for item in row if item.kind == kind]:
                pixels = [item.pixels for item in media]
                inputs[pixels_name] = torch.cat(pixels) if len(pixels) > 1 else pixels[0]
                inputs[grid_name] = torch.tensor([item.shape for item in media])
        return inputs


def cell_of(processor: Any) -> int:
    return processor.patch_size * processor.merge_size


def _resize(image: Picture, size: tuple[int, int], processor: Any, options: Mapping[str, Any]) -> torch.Tensor:
    pixels = as_tensor(image)
    resample = options.get("resample", processor.resample)
    return TorchvisionBackend.resize(processor, pixels, SizeDict(height=size[0], width=size[1]), resample)


def _normalizing(options: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that leave one of transformers' processors only the normalising and the cutting into patches."""
    fixed = {"do_resize": False, "input_data_format": "channels_first", "return_tensors": "pt"}
    return fixed | {key: options[key] for key in VALUE_OPTIONS if key in options}
