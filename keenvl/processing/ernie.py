"""The processor of ERNIE-4.5-VL."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import transformers
from PIL import Image
from transformers import AddedToken, BaseVideoProcessor, Ernie4_5_VLMoeImageProcessor, TokenizersBackend

from keenvl.processing.chat import Kind
from keenvl.processing.checkpoint import Checkpoint
from keenvl.processing.ernie_compat import PublisherInterface, video_options
from keenvl.processing.frame_selection import FrameSelection
from keenvl.processing.grid import CALL_ONLY, GridProcessor, cell_of
from keenvl.processing.media.clip import Clip
from keenvl.processing.media.fonts import installed_font
from keenvl.processing.options import VALUE_OPTIONS, build, given, take
from keenvl.processing.resizing import area_range, fit_area
from keenvl.processing.rows import TOKEN_TYPES
from keenvl.processing.timestamps import FONT_NAME, draw_timestamp

IMAGE, IMAGE_START, IMAGE_END = "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_START|>", "<|IMAGE_END|>"
VIDEO, VIDEO_START, VIDEO_END = "<|VIDEO_PLACEHOLDER|>", "<|VIDEO_START|>", "<|VIDEO_END|>"
END_OF_TURN = "<|end_of_sentence|>"

# The published files say 6144 tokens, but the publisher's processor overrides that with its own default of 6177.
PUBLISHED_MAX_PIXELS = 6144 * 28 * 28
PUBLISHER_IMAGE_SETTINGS = ("image_min_pixels", "image_max_pixels")
PUBLISHER_VIDEO_SETTINGS = tuple(
    f"video_{name}"
    for name in ("min_pixels", "max_pixels", "min_frames", "max_frames", "target_frames", "frames_sample", "fps")
)


class Ernie4_5_VLMoeVideoProcessor(transformers.Ernie4_5_VLMoeVideoProcessor):
    """transformers' class, under its name, except that it can be printed and saved where there is no font."""

    def to_dict(self) -> dict[str, Any]:
        return BaseVideoProcessor.to_dict(self) | {"font": Path(self.font).name}


class Ernie4_5_VLProcessor(GridProcessor, PublisherInterface):
    """Loads the published files, and those that transformers saves."""

    image_token = IMAGE
    _markers: ClassVar[dict[str, Kind]] = {
        "<|image@placeholder|>": "image",
        "<|video@placeholder|>": "video",
        IMAGE: "image",
        VIDEO: "video",
    }
    _delimiters = (IMAGE_START, IMAGE_END, VIDEO_START, VIDEO_END)
    _page_separator = IMAGE_END + IMAGE_START
    _video_options = GridProcessor._video_options | {"draw_on_frames"}
    _spread = Clip.span_starts
    _patchify_options: ClassVar[dict[str, Any]] = {"draw_on_frames": False}

    def __init__(
        self,
        image_processor: Ernie4_5_VLMoeImageProcessor,
        tokenizer: TokenizersBackend,
        video_processor: transformers.Ernie4_5_VLMoeVideoProcessor,
        chat_template: str | None = None,
        context_length: int | None = None,
    ) -> None:
        super().__init__(
            image_processor, tokenizer, video_processor, chat_template=chat_template, context_length=context_length
        )
        # The published tokenizer has no video token: the publisher fills videos with the image's.
        self.video_token = IMAGE if tokenizer.backend_tokenizer.token_to_id(VIDEO) is None else VIDEO
        self.video_token_id = self._token_id(self.video_token)
        self._delimiter_types = {
            self._token_id(token): TOKEN_TYPES[kind]
            for kind, tokens in {"image": (IMAGE_START, IMAGE_END), "video": (VIDEO_START, VIDEO_END)}.items()
            for token in tokens
        }
        # Published as ordinary tokens, these would survive `skip_special_tokens`.
        tokenizer.add_tokens(
            [AddedToken(token, special=True, normalized=False) for token in (IMAGE, *self._delimiters)]
        )

    @classmethod
    def _load_parts(cls, checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
        def publisher_settings(names: tuple[str, ...]) -> dict[str, Any]:
            settings = take(dict(checkpoint.processor_config), names) | take(options, names)
            return {name.partition("_")[2]: value for name, value in settings.items()}

        vision = checkpoint.model_config.get("vision_config") or {}
        patches = given({"patch_size": vision.get("patch_size"), "merge_size": vision.get("spatial_merge_size")})

        values = take(dict(options), VALUE_OPTIONS)
        image = patches | checkpoint.image_settings | {"crop_size": None}
        if "longest_edge" not in (image.get("size") or {}):  # The published 224 x 224 is read by nothing.
            image["size"] = Ernie4_5_VLMoeImageProcessor.size
        if image.get("max_pixels") == PUBLISHED_MAX_PIXELS:
            del image["max_pixels"]
        image = cls._image_settings(image | publisher_settings(PUBLISHER_IMAGE_SETTINGS), options)

        shared = take(dict(image), ("patch_size", "merge_size", "image_mean", "image_std"))
        video = shared | checkpoint.video_settings | values
        overrides = video_options(publisher_settings(PUBLISHER_VIDEO_SETTINGS))
        overrides |= take(options, cls._video_options - CALL_ONLY)
        least, most = area_range(video.get("size") or Ernie4_5_VLMoeVideoProcessor.size, overrides)
        font = checkpoint.find(Path(video.get("font") or FONT_NAME).name) or installed_font() or FONT_NAME
        video |= overrides | {"size": {"shortest_edge": least, "longest_edge": most}, "font": str(font)}
        return {
            "image_processor": build(Ernie4_5_VLMoeImageProcessor, image),
            "video_processor": build(Ernie4_5_VLMoeVideoProcessor, video),
        }

    @property
    def model_input_names(self) -> list[str]:
        return [*super().model_input_names, "moe_mm_token_type_ids"]

    @property
    def _label_swaps(self) -> dict[int, int]:
        """The template closes an answer with a token that generation does not stop on. Baidu's trainer swaps it too."""
        written, stop = self.tokenizer.backend_tokenizer.token_to_id(END_OF_TURN), self.tokenizer.eos_token_id
        return {} if written is None or stop is None else {written: stop}

    def _companion_files(self) -> list[Path]:
        return [*super()._companion_files(), Path(self.video_processor.font)]

    def _extra_text_inputs(self, ids: list[int], token_types: list[int]) -> dict[str, list[int]]:
        """Delimiters take text positions but go to the vision experts, so routing has token types of its own."""
        routes = [self._delimiter_types.get(token, kind) for token, kind in zip(ids, token_types, strict=True)]
        return {"moe_mm_token_type_ids": routes}

    def _choose_frames(self, clip: Clip, selection: FrameSelection) -> list[int]:
        by_rate = not (selection.keeps_all or selection.num_frames)
        if by_rate and selection.min_frames <= clip.frames_in(selection.fps) <= selection.max_frames:
            return clip.every(1 / selection.fps)
        return super()._choose_frames(clip, selection)

    def _frame_size(self, clip: Clip, count: int, options: Mapping[str, Any]) -> tuple[int, int]:
        width, height = clip.size
        return fit_area(height, width, cell_of(self.video_processor), *area_range(self.video_processor.size, options))

    def _least_frame_area(self, options: Mapping[str, Any]) -> int:
        return area_range(self.video_processor.size, options)[0]

    def _annotate(self, frame: Image.Image, time: float, options: Mapping[str, Any]) -> Image.Image:
        if options.get("draw_on_frames", self.video_processor.draw_on_frames):
            draw_timestamp(frame, time, self.video_processor.font)
        return frame

    def _video_text(self, times: list[float], cells: int) -> str:
        return self.video_token * (cells * len(times) // self.video_processor.temporal_patch_size)
