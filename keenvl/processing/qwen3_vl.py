"""The processor of Qwen3-VL and Qwen3.5, dense and MoE."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from transformers import (
    Qwen2Tokenizer,
    Qwen2VLImageProcessor,
    Qwen3_5Tokenizer,
    Qwen3VLVideoProcessor,
    TokenizersBackend,
)
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

from keenvl.processing.chat import Kind
from keenvl.processing.checkpoint import Checkpoint
from keenvl.processing.grid import AREA_OPTIONS, CALL_ONLY, GridProcessor, cell_of
from keenvl.processing.media.clip import Clip
from keenvl.processing.options import VALUE_OPTIONS, build, take
from keenvl.processing.resizing import area_range, cap_area, squeeze_strip

START, END = "<|vision_start|>", "<|vision_end|>"
LEAST_CELLS_PER_FRAME = 128  # The floor in the publisher's qwen-vl-utils.


class Qwen3VLProcessor(GridProcessor):
    """Writes a video as pairs of frames, each after its time in words."""

    image_token, video_token = "<|image_pad|>", "<|video_pad|>"
    # A video brings delimiters for each pair of frames, in place of those around its marker.
    _markers: ClassVar[dict[str, Kind]] = {
        image_token: "image",
        START + video_token + END: "video",
        video_token: "video",
    }
    _delimiters = (START, END)
    _page_separator = END + START
    _video_options = GridProcessor._video_options | {"cap_pixels_per_frame", "max_video_tokens"}
    _spread = Clip.first_to_last
    _patchify_options: ClassVar[dict[str, Any]] = {"cap_pixels_per_frame": False}

    def __init__(
        self,
        image_processor: Qwen2VLImageProcessor,
        tokenizer: TokenizersBackend,
        video_processor: Qwen3VLVideoProcessor,
        chat_template: str | None = None,
        context_length: int | None = None,
    ) -> None:
        super().__init__(
            image_processor, tokenizer, video_processor, chat_template=chat_template, context_length=context_length
        )
        self.video_token_id = self._token_id(self.video_token)

    @classmethod
    def _tokenizer_for(cls, checkpoint: Checkpoint) -> type[TokenizersBackend]:
        """Qwen3.5 splits words by another rule, which keeps combining marks with their letters."""
        named = checkpoint.model_config.get("model_type") or checkpoint.read_json("tokenizer_config.json").get(
            "tokenizer_class"
        )
        return Qwen3_5Tokenizer if str(named).lower().startswith("qwen3_5") else Qwen2Tokenizer

    @classmethod
    def _load_parts(cls, checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
        image = {"size": Qwen2VLImageProcessor.size} | checkpoint.image_settings
        video = (checkpoint.video_settings or checkpoint.image_settings) | take(dict(options), VALUE_OPTIONS)
        image_processor = build(Qwen2VLImageProcessor, cls._image_settings(image, options))
        video_processor = build(Qwen3VLVideoProcessor, video | take(options, cls._video_options - CALL_ONLY))
        return {"image_processor": image_processor, "video_processor": video_processor}

    def _frame_size(self, clip: Clip, count: int, options: Mapping[str, Any]) -> tuple[int, int]:
        """`size` bounds the area of all frames together, and `min_pixels` and `max_pixels` that of each."""
        processor = self.video_processor
        cell, group = cell_of(processor), processor.temporal_patch_size
        padded = math.ceil(count / group) * group
        least, most = area_range(processor.size, {"size": options.get("size", {})})
        most = max(least, options["total_pixels"] * group) if "total_pixels" in options else most
        if options.get("cap_pixels_per_frame", processor.cap_pixels_per_frame):
            cap = options.get("max_video_tokens", processor.max_video_tokens) * cell**2
            most = max(min(cap, most // count), int(least * 1.05)) * count
        if per_frame := {key: options[key] for key in options.keys() & AREA_OPTIONS}:
            defaults = {"shortest_edge": max(1, least // padded), "longest_edge": most // padded}
            least, most = (area * padded for area in area_range(defaults, per_frame))
        height, width = squeeze_strip(clip.size[1], clip.size[0], cell)
        return cap_area(smart_resize(padded, height, width, group, cell, least, most), cell, most // padded)

    def _least_frame_area(self, options: Mapping[str, Any]) -> int:
        return options.get("min_pixels", LEAST_CELLS_PER_FRAME * cell_of(self.video_processor) ** 2)

    def _video_text(self, times: list[float], cells: int) -> str:
        group = self.video_processor.temporal_patch_size
        middles = [(first + last) / 2 for first, last in zip(times[::group], times[group - 1 :: group], strict=True)]
        return "".join(f"<{middle:.1f} seconds>{START}{self.video_token * cells}{END}" for middle in middles)
