"""The processor of SmolVLM2, which was trained on video too."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
from transformers import SmolVLMImageProcessor, SmolVLMVideoProcessor, TokenizersBackend
from transformers.models.smolvlm.processing_smolvlm import (
    DEFAULT_MEDIA_OUTTRO,
    DEFAULT_VIDEO_INTRO,
    FRAME_TIMESTAMP_MESSAGE,
)

from keenvl.processing.arrays import as_tensor
from keenvl.processing.chat import MediaItem
from keenvl.processing.checkpoint import Checkpoint
from keenvl.processing.frame_selection import FrameSelection, clock_time, thin_out
from keenvl.processing.media.clip import Clip
from keenvl.processing.media.limits import require_positive
from keenvl.processing.options import FRAME_OPTIONS, PIXEL_OPTIONS, VALUE_OPTIONS, Options, build, take
from keenvl.processing.resizing import requested_size
from keenvl.processing.rows import ProcessedMedia
from keenvl.processing.smolvlm import TilesProcessor, tiled_text

FPS, MAX_FRAMES = 1, 64  # Those of every published checkpoint.
SKIPPED_SECONDS = 1  # At each end of a long video.


class SmolVLMProcessor(TilesProcessor):
    """Writes a video as its length in words, and then one tile for each frame, after its time."""

    _image_processor_type = SmolVLMImageProcessor
    _video_options = PIXEL_OPTIONS | FRAME_OPTIONS
    _template_knows_video = True
    _video_is_text = True

    def __init__(
        self,
        image_processor: SmolVLMImageProcessor,
        tokenizer: TokenizersBackend,
        video_processor: SmolVLMVideoProcessor,
        image_seq_len: int = 169,
        chat_template: str | None = None,
        context_length: int | None = None,
    ) -> None:
        parts = image_processor, tokenizer, video_processor
        super().__init__(*parts, chat_template=chat_template, context_length=context_length)
        self.image_seq_len = image_seq_len

    @classmethod
    def _load_parts(cls, checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
        video = checkpoint.video_settings or checkpoint.image_settings
        if sampling := video.get("video_sampling"):
            video = video | {"fps": sampling["fps"], "num_frames": sampling["max_frames"]}
            video.setdefault("size", sampling["video_size"])
        video = video | take(dict(options), {*VALUE_OPTIONS, "max_image_size"}) | take(options, ("fps", "num_frames"))
        return super()._load_parts(checkpoint, options) | {"video_processor": build(SmolVLMVideoProcessor, video)}

    def _fetch(self, item: MediaItem, options: Options, fetched: ExitStack) -> MediaItem:
        """To this family `num_frames` is an upper bound, which may come with `fps`."""
        item = super()._fetch(item, options, fetched)
        settings = dict(item.options)
        if "num_frames" in settings:
            require_positive(num_frames=settings["num_frames"])
            settings["max_frames"] = settings.pop("num_frames")
        return replace(item, options=settings)

    def _sample(self, clip: Clip, options: Mapping[str, Any]) -> list[int]:
        processor = self.video_processor
        choice = FrameSelection(processor.fps or FPS, 1, processor.num_frames or MAX_FRAMES).with_options(clip, options)
        if choice.keeps_all:
            return list(range(len(clip)))
        start, end = clip.times[0], clip.duration
        count = min(max(round(choice.fps * (end - start)), choice.min_frames), choice.max_frames)
        first, last = 0, len(clip) - 1
        if end - start - 2 * SKIPPED_SECONDS > choice.max_frames * choice.fps:
            first, last = clip.on_screen_at([start + SKIPPED_SECONDS, end - SKIPPED_SECONDS])
        return np.unique(np.linspace(first, last, count, dtype=int)).tolist()

    def _video_texts(self, clip: Clip, indices: list[int]) -> list[str]:
        """One for each frame."""
        from num2words import num2words

        tile = tiled_text(0, 0, self.image_token * self.image_seq_len)
        texts = [FRAME_TIMESTAMP_MESSAGE.format(timestamp=clock_time(time)) + tile for time in clip.times[indices]]
        length = timedelta(seconds=int(clip.times[-1] if clip.is_sampled else clip.duration))
        texts[0] = DEFAULT_VIDEO_INTRO.format(frame_count=num2words(len(indices)), video_duration=length) + texts[0]
        texts[-1] += DEFAULT_MEDIA_OUTTRO
        return texts

    def _read_video(self, clip: Clip, options: Mapping[str, Any], budget: int | None) -> list[ProcessedMedia]:
        indices = self._sample(clip, options)
        self.limits.check("max_frames", len(indices), clip.name)
        if budget is not None:
            first, *others = map(self._count_tokens, self._video_texts(clip, indices))
            most = 1 + (budget - first) // max(others, default=first)
            indices = thin_out(clip, indices, most, options, Clip.first_to_last)

        size = requested_size(options, self.limits) or clip.size
        settings = take(dict(options), PIXEL_OPTIONS) | {"input_data_format": "channels_first", "do_pad": False}
        frames = (as_tensor(frame.resize(size)) for frame in clip.read(indices))
        tiles = (self.video_processor([it[None]], do_sample_frames=False, **settings).pixel_values[0] for it in frames)
        texts = self._video_texts(clip, indices)
        return [ProcessedMedia("image", text, self.image_seq_len, it) for text, it in zip(texts, tiles, strict=True)]
