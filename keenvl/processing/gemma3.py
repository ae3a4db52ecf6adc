"""The processor of Gemma 3."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from transformers import Gemma3ImageProcessor, Gemma3TextConfig, GemmaTokenizer, TokenizersBackend

from keenvl.processing.answers import Span
from keenvl.processing.arrays import Picture
from keenvl.processing.chat import Kind
from keenvl.processing.checkpoint import Checkpoint
from keenvl.processing.length import PictureLength
from keenvl.processing.media.pixels import Size
from keenvl.processing.options import FRAME_OPTIONS, PIXEL_OPTIONS, Options, build, take
from keenvl.processing.rows import ProcessedMedia, Row
from keenvl.processing.stills import StillsProcessor

START, END = "<start_of_image>", "<end_of_image>"
CROPPING = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Gemma3Processor(StillsProcessor):
    """Stretches a picture to one square. With `do_pan_and_scan`, crops of a long picture follow it."""

    image_token = "<image_soft_token>"
    return_mm_token_type_ids = True
    _markers: ClassVar[dict[str, Kind]] = {START: "image", "<start_of_video>": "video"}
    _delimiters = (image_token, END)
    _image_options = PIXEL_OPTIONS | {"do_pan_and_scan", *CROPPING}
    _video_options = PIXEL_OPTIONS | FRAME_OPTIONS
    _frame_options: ClassVar[dict[str, Any]] = {"do_pan_and_scan": False}
    _tokenizer_type = GemmaTokenizer

    def __init__(
        self,
        image_processor: Gemma3ImageProcessor,
        tokenizer: TokenizersBackend,
        chat_template: str | None = None,
        image_seq_length: int = 256,
        context_length: int | None = None,
    ) -> None:
        super().__init__(image_processor, tokenizer, chat_template=chat_template, context_length=context_length)
        self.image_seq_length, self.boi_token = image_seq_length, START

    @classmethod
    def _load_parts(cls, checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
        image_processor = build(Gemma3ImageProcessor, checkpoint.image_settings | take(options, cls._image_options))
        length = checkpoint.processor_config.get("image_seq_length") or checkpoint.model_config.get(
            "mm_tokens_per_image"
        )
        # The stated context already counts RoPE's scaling, and the published configs leave it at its default.
        text = checkpoint.model_config.get("text_config")
        context = text and text.get("max_position_embeddings", Gemma3TextConfig.max_position_embeddings)
        context = checkpoint.processor_config.get("context_length", context) or None
        return {"image_processor": image_processor, "image_seq_length": length or 256, "context_length": context}

    @property
    def model_input_names(self) -> list[str]:
        return [*self.tokenizer.model_input_names, "pixel_values", "token_type_ids"]

    def _cropping(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._setting(name, options) or default for name, default in CROPPING.items()}

    def _text(self, crops: int, placeholders: int) -> str:
        square = f"\n\n{START}{self.image_token * placeholders}{END}\n\n"
        if not crops:
            return square
        return f"Here is the original image {square} and here are some crops to help you see better " + " ".join(
            [square] * crops
        )

    def _low_detail(self) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def _picture_length(self, size: Size, options: Mapping[str, Any]) -> PictureLength:
        crops = 0
        if self._setting("do_pan_and_scan", options):
            blank = torch.empty(0, *self._input_size(size, options)[::-1])
            crops = len(self.image_processor.pan_and_scan_batched(blank, **self._cropping(options)))
        # Its line breaks may join those of the text around it.
        layout = self._count_tokens(self._text(crops, 1).strip()) - 1 - crops
        return PictureLength((1 + crops) * self.image_seq_length, layout)

    def _read_picture(self, image: Picture, options: Mapping[str, Any]) -> ProcessedMedia:
        settings = self._stock_options(options) | self._cropping(options)
        squares = self.image_processor(self._as_input(image, options), **settings, return_tensors="pt").pixel_values
        text = self._text(len(squares) - 1, self.image_seq_length)
        return ProcessedMedia("image", text, len(squares) * self.image_seq_length, squares)

    def _collate(self, rows: list[list[ProcessedMedia]]) -> dict[str, torch.Tensor]:
        return {"pixel_values": torch.cat([item.pixels for row in rows for item in row])}

    def _text_inputs(self, rows: list[Row], options: Options, answers: list[list[Span]] | None) -> dict[str, Any]:
        inputs = super()._text_inputs(rows, options, answers)
        if "mm_token_type_ids" in inputs:
            inputs["token_type_ids"] = inputs.pop("mm_token_type_ids")
        return inputs
