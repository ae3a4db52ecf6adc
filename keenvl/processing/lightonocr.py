"""The processor of LightOnOCR."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from transformers import PixtralImageProcessor, Qwen2Tokenizer, TokenizersBackend
from transformers.models.pixtral.image_processing_pixtral import get_resize_output_image_size

from keenvl.processing.arrays import Picture, size_of
from keenvl.processing.chat import Kind
from keenvl.processing.checkpoint import Checkpoint
from keenvl.processing.length import PictureLength
from keenvl.processing.media.pixels import Size
from keenvl.processing.options import FRAME_OPTIONS, PIXEL_OPTIONS, build, take
from keenvl.processing.reading import LOW_DETAIL_EDGE
from keenvl.processing.rows import ProcessedMedia
from keenvl.processing.stills import StillsProcessor


class LightOnOCRProcessor(StillsProcessor):
    """Rounds a picture's sides up to whole tokens, and writes them as one run, without Pixtral's row breaks."""

    image_token = "<|image_pad|>"
    _markers: ClassVar[dict[str, Kind]] = {"<|image_pad|>": "image", "<|video_pad|>": "video"}
    _video_options = PIXEL_OPTIONS | FRAME_OPTIONS
    _tokenizer_type = Qwen2Tokenizer
    _default_tensor_type = "pt"
    _saved_class = "LightOnOcrProcessor"  # transformers' spelling, for one that was not read under a name it knows

    def __init__(
        self,
        image_processor: PixtralImageProcessor,
        tokenizer: TokenizersBackend,
        patch_size: int = 14,
        spatial_merge_size: int = 2,
        chat_template: str | None = None,
        context_length: int | None = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template, context_length=context_length)
        self.patch_size = patch_size
        self.spatial_merge_size = spatial_merge_size

    @classmethod
    def _load_parts(cls, checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
        image_processor = build(PixtralImageProcessor, checkpoint.image_settings | take(options, cls._image_options))
        sizes = take(dict(checkpoint.processor_config), ("patch_size", "spatial_merge_size"))
        return {"image_processor": image_processor, **sizes}

    def to_dict(self) -> dict[str, Any]:
        # Where the saved files name PixtralProcessor, it would otherwise look for Mistral's tokens.
        tokens = {"image_break_token": "<|vision_pad|>", "image_end_token": "<|vision_end|>"}
        return super().to_dict() | tokens | {"image_token": self.image_token}

    def _low_detail(self) -> dict[str, Any]:
        return {"size": {"longest_edge": min(LOW_DETAIL_EDGE, self.image_processor.size["longest_edge"] // 2)}}

    def _picture_length(self, size: Size, options: Mapping[str, Any]) -> PictureLength:
        cell, (width, height) = self.patch_size * self.spatial_merge_size, self._input_size(size, options)
        if self._setting("do_resize", options):
            bounds = self._bounds(options)
            most = bounds.get("longest_edge") or (bounds["height"], bounds["width"])
            height, width = get_resize_output_image_size(torch.empty(0, height, width), most, cell, "channels_first")
        return PictureLength(height * width // cell**2)

    def _read_picture(self, image: Picture, options: Mapping[str, Any]) -> ProcessedMedia:
        cell = self.patch_size * self.spatial_merge_size
        output = self.image_processor(
            self._as_input(image, options), **self._stock_options(options), patch_size=cell, do_pad=False
        )
        pixels = output["pixel_values"][0]
        height, width = pixels.shape[-2:]
        if height % cell or width % cell:
            raise ValueError(f"With `do_resize=False`, sides must be multiples of {cell}, but got {size_of(image)}.")
        cells = height * width // cell**2
        return ProcessedMedia("image", self.image_token * cells, cells, pixels, (height, width))

    def _collate(self, rows: list[list[ProcessedMedia]]) -> dict[str, torch.Tensor]:
        """Pictures are padded with zeros, below and to the right, to the largest height and width."""
        media = [item for row in rows for item in row]
        sizes = torch.tensor([item.shape for item in media])
        pixel_values = media[0].pixels.new_zeros(len(media), 3, *sizes.amax(0).tolist())
        for slot, item in zip(pixel_values, media, strict=True):
            slot[:, : item.shape[0], : item.shape[1]] = item.pixels
        return {"pixel_values": pixel_values, "image_sizes": sizes}
