"""The processor of Gemma 4."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    BatchFeature,
    Gemma4AudioFeatureExtractor,
    Gemma4ImageProcessor,
    Gemma4VideoProcessor,
    GemmaTokenizer,
    TokenizersBackend,
)
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

from keenvl.processing.arrays import Picture, as_tensor, resized, size_of
from keenvl.processing.base import Processor
from keenvl.processing.chat import Kind, has_item
from keenvl.processing.checkpoint import Checkpoint
from keenvl.processing.frame_selection import FrameSelection, clock_time, thin_out
from keenvl.processing.length import PictureLength
from keenvl.processing.media.clip import Clip
from keenvl.processing.media.limits import MediaError
from keenvl.processing.media.pixels import Size
from keenvl.processing.options import FIXED_OPTIONS, FRAME_OPTIONS, PIXEL_OPTIONS, VALUE_OPTIONS, build, take
from keenvl.processing.resizing import requested_size
from keenvl.processing.rows import ProcessedMedia

START, END = "<|image>", "<image|>"
BUDGETS = 70, 140, 280, 560, 1120
PATCH_SETTINGS = "patch_size", "pooling_kernel_size"
LENGTH_SETTINGS = "image_seq_length", "audio_seq_length", "audio_ms_per_token"
OUTPUT_NAMES = {"image": ("pixel_values", "image_position_ids"), "video": ("pixel_values_videos", "video_position_ids")}


class Gemma4Processor(Processor):
    """Fits a picture or a frame into a budget of tokens, in its own shape. Sound is left to transformers."""

    image_token, video_token = "<|image|>", "<|video|>"
    return_mm_token_type_ids = True
    _markers: ClassVar[dict[str, Kind]] = {image_token: "image", video_token: "video"}
    _delimiters = (START, END)
    _image_options = PIXEL_OPTIONS - {"size"} | {"max_soft_tokens"}
    _video_options = _image_options | FRAME_OPTIONS
    _tokenizer_type = GemmaTokenizer

    def __init__(
        self,
        feature_extractor: Gemma4AudioFeatureExtractor,
        image_processor: Gemma4ImageProcessor,
        tokenizer: TokenizersBackend,
        video_processor: Gemma4VideoProcessor,
        chat_template: str | None = None,
        image_seq_length: int = 280,
        audio_seq_length: int = 750,
        audio_ms_per_token: int = 40,
        context_length: int | None = None,
    ) -> None:
        if self.video_token not in tokenizer.all_special_tokens:  # as transformers' processor does
            tokenizer.add_special_tokens({"extra_special_tokens": [self.video_token]}, False)
        parts = feature_extractor, image_processor, tokenizer, video_processor
        super().__init__(*parts, chat_template=chat_template, context_length=context_length)
        self.video_token_id, self.boi_token, self.eoi_token = self._token_id(self.video_token), START, END
        self.image_seq_length, self.audio_seq_length = image_seq_length, audio_seq_length
        self.audio_ms_per_token = audio_ms_per_token

    @classmethod
    def _load_parts(cls, checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
        video = checkpoint.video_settings | take(dict(options), VALUE_OPTIONS) | take(options, ["num_frames"])
        sound = dict(checkpoint.processor_config.get("feature_extractor") or {})
        return take(dict(checkpoint.processor_config), LENGTH_SETTINGS) | {
            "feature_extractor": Gemma4AudioFeatureExtractor.from_dict(sound),
            "image_processor": build(
                Gemma4ImageProcessor, checkpoint.image_settings | take(options, cls._image_options)
            ),
            "video_processor": build(Gemma4VideoProcessor, video),
        }

    @property
    def model_input_names(self) -> list[str]:
        return self._for_sound.model_input_names

    @property
    def _fixed_options(self) -> dict[str, Any]:
        return FIXED_OPTIONS | {name: getattr(self.image_processor, name) for name in PATCH_SETTINGS}

    @property
    def _for_sound(self) -> Any:
        parts = self.feature_extractor, self.image_processor, self.tokenizer, self.video_processor, self.chat_template
        return transformers.Gemma4Processor(*parts, **{name: getattr(self, name) for name in LENGTH_SETTINGS})

    def _check_may_hear(self) -> None:
        if not (self.limits.allow_files and self.limits.allow_urls):
            raise MediaError(
                "Cannot read sound: it needs transformers' processor, which opens any file or URL, and "
                "MediaLimits.allow_files or allow_urls is switched off."
            )

    def __call__(
        self,
        images: Any = None,
        text: str | Sequence[str] | None = None,
        videos: Any = None,
        audio: Any = None,
        **kwargs: Any,
    ) -> BatchFeature:
        """See `Processor.__call__`. With `audio`, it takes what transformers' processor takes."""
        if audio is None:
            return super().__call__(images, text, videos, **kwargs)
        self._check_may_hear()
        return self._for_sound(images=images, text=text, videos=videos, audio=audio, **kwargs)

    def apply_chat_template(self, conversation: Any, *args: Any, **kwargs: Any) -> Any:
        """See `Processor.apply_chat_template`. With sound, it takes what transformers' processor takes."""
        if kwargs.get("load_audio_from_video") or has_item(conversation, "audio"):
            self._check_may_hear()
            return self._for_sound.apply_chat_template(conversation, *args, **kwargs)
        return super().apply_chat_template(conversation, *args, **kwargs)

    def _tokens(self, size: Size, processor: Any, options: Mapping[str, Any]) -> int:
        (width, height), patch, side = size, processor.patch_size, processor.pooling_kernel_size
        if (budget := options.get("max_soft_tokens", processor.max_soft_tokens)) not in BUDGETS:
            raise ValueError(f"`max_soft_tokens` must be one of {BUDGETS}, not {budget!r}.")
        if options.get("do_resize", processor.do_resize):
            height, width = get_aspect_ratio_preserving_size(height, width, patch, budget * side**2, side)
        elif height % (patch * side) or width % (patch * side):
            raise ValueError(f"With `do_resize=False`, sides must be multiples of {patch * side}, but got {size}.")
        return height * width // (patch * side) ** 2

    def _low_detail(self) -> dict[str, Any]:
        return {"max_soft_tokens": BUDGETS[0]}

    def _picture_length(self, size: Size, options: Mapping[str, Any]) -> PictureLength:
        return PictureLength(
            self._tokens(requested_size(options, self.limits) or size, self.image_processor, options), 2
        )

    def _as_input(self, image: Picture, options: Mapping[str, Any]) -> torch.Tensor:
        return as_tensor(resized(image, requested_size(options, self.limits) or size_of(image)))

    def _stock_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return take(dict(options), self._image_options) | {
            "input_data_format": "channels_first",
            "return_tensors": "pt",
        }

    def _read_picture(self, image: Picture, options: Mapping[str, Any]) -> ProcessedMedia:
        tokens = self._picture_length(size_of(image), options).placeholders
        output = self.image_processor(self._as_input(image, options), **self._stock_options(options))
        shape = tuple((output.image_position_ids[0].amax(0) + 1).tolist())
        return ProcessedMedia("image", START + self.image_token * tokens + END, tokens, output.pixel_values, shape)

    def _read_video(self, clip: Clip, options: Mapping[str, Any], budget: int | None) -> list[ProcessedMedia]:
        processor = self.video_processor
        most = len(clip) if "fps" in options else processor.num_frames
        defaults = FrameSelection(math.inf, 1, most, keeps_all=not processor.do_sample_frames)
        indices = clip.span_starts(defaults.with_options(clip, options).count(clip))
        self.limits.check("max_frames", len(indices), clip.name)
        tokens = self._tokens(requested_size(options, self.limits) or clip.size, processor, options)
        if budget is not None:
            each = tokens + self._count_tokens(f" {clock_time(clip.duration)} {START}{END}")
            indices = thin_out(clip, indices, budget // each, options, Clip.span_starts)

        frames = (self._as_input(frame.resize(clip.size), options)[None] for frame in clip.read(indices))
        outputs = [processor([frame], do_sample_frames=False, **self._stock_options(options)) for frame in frames]
        pixels = torch.cat([output.pixel_values_videos for output in outputs])
        shape = tuple((outputs[0].video_position_ids[0].amax(0) + 1).tolist())
        text = " ".join(f"{clock_time(time)} {START}{self.video_token * tokens}{END}" for time in clip.times[indices])
        return [ProcessedMedia("video", text, tokens * len(indices), pixels, shape)]

    def _collate(self, rows: list[list[ProcessedMedia]]) -> dict[str, torch.Tensor]:
        """Patches are padded to the largest budget, and the padding has the position -1."""
        inputs: dict[str, torch.Tensor] = {}
        for kind, (pixels_name, positions_name) in OUTPUT_NAMES.items():
            if media := [item for row in rows for item in row if item.kind == kind]:
                pixels = pad_sequence([frame for item in media for frame in item.pixels], batch_first=True)
                positions = torch.full((*pixels.shape[:2], 2), -1)
                for own, item in zip(positions.split([len(item.pixels) for item in media]), media, strict=True):
                    columns, height = item.shape
                    own[:, : columns * height] = torch.cartesian_prod(torch.arange(height), torch.arange(columns)).flip(
                        1
                    )
                inputs |= {pixels_name: pixels, positions_name: positions}
                if kind == "video":
                    inputs["num_frames_per_video"] = torch.tensor([len(item.pixels) for item in media])
        return inputs
