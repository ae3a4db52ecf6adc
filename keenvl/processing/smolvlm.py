"""The processor of SmolVLM, whose model type is `idefics3`."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AddedToken, Idefics3ImageProcessor, TokenizersBackend
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

from keenvl.processing.arrays import Picture
from keenvl.processing.chat import Kind
from keenvl.processing.checkpoint import Checkpoint
from keenvl.processing.length import PictureLength
from keenvl.processing.media.pixels import Size
from keenvl.processing.options import FRAME_OPTIONS, PIXEL_OPTIONS, build, take
from keenvl.processing.rows import ProcessedMedia
from keenvl.processing.stills import StillsProcessor

EDGE, OVERVIEW = "<fake_token_around_image>", "<global-img>"
END_OF_TURN = "<end_of_utterance>"


class TilesProcessor(StillsProcessor):
    """Cuts a picture into square tiles and adds a small copy of the whole."""

    image_token = "<image>"
    _markers: ClassVar[dict[str, Kind]] = {"<image>": "image", "<video>": "video"}
    _delimiters = (EDGE, OVERVIEW, END_OF_TURN)
    _image_processor_type: ClassVar[Any] = Idefics3ImageProcessor
    _image_options = PIXEL_OPTIONS | {"do_image_splitting", "max_image_size"}
    _video_options = _image_options | FRAME_OPTIONS
    image_seq_len: int

    @classmethod
    def _load_parts(cls, checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, Any]:
        settings = checkpoint.image_settings | take(options, cls._image_options)
        return {
            "image_processor": build(cls._image_processor_type, settings),
            "image_seq_len": checkpoint.processor_config.get("image_seq_len") or _tokens_per_tile(checkpoint),
        }

    def _low_detail(self) -> dict[str, Any]:
        return {"do_image_splitting": False}

    def _picture_length(self, size: Size, options: Mapping[str, Any]) -> PictureLength:
        rows, columns = self._tile_grid(size, options)
        tiles = rows * columns + 1
        return PictureLength(
            tiles * self.image_seq_len, self._count_tokens(tiled_text(rows, columns, self.image_token)) - tiles
        )

    def _tile_grid(self, size: Size, options: Mapping[str, Any]) -> tuple[int, int]:
        """Rows and columns, or none for one tile. transformers' own count is not always what its processor cuts."""
        if not self._setting("do_image_splitting", options):
            return 0, 0
        (width, height), bounds = self._input_size(size, options), self._bounds(options)
        if self._setting("do_resize", options):
            if "longest_edge" in bounds:
                height, width = get_resize_output_image_size(torch.empty(0, height, width), bounds["longest_edge"])
            else:
                height, width = bounds["height"], bounds["width"]
        # The long side is stretched to whole tiles, and the short one follows before it is too.
        tile, aspect = self._setting("max_image_size", options)["longest_edge"], width / height
        along = math.ceil(max(width, height) / tile)
        across = math.ceil(int(along * tile / aspect if width >= height else along * tile * aspect) / tile)
        if along == 1:
            return 0, 0
        return (across, along) if width >= height else (along, across)

    def _read_picture(self, image: Picture, options: Mapping[str, Any]) -> ProcessedMedia:
        output = self.image_processor(
            [[self._as_input(image, options)]], **self._stock_options(options), do_pad=False, return_row_col_info=True
        )
        tiles = torch.stack(output["pixel_values"][0])
        text = tiled_text(output["rows"][0][0], output["cols"][0][0], self.image_token * self.image_seq_len)
        return ProcessedMedia("image", text, len(tiles) * self.image_seq_len, tiles)

    def _collate(self, rows: list[list[ProcessedMedia]]) -> dict[str, torch.Tensor]:
        """Rows are filled up with tiles of zeros, which the model drops."""
        no_tiles = next(item.pixels for row in rows for item in row)[:0]
        tiles = [torch.cat([no_tiles, *(item.pixels for item in row)]) for row in rows]
        masks = [torch.ones((), dtype=torch.int64).expand(len(row), *row.shape[-2:]) for row in tiles]
        return {
            "pixel_values": pad_sequence(tiles, batch_first=True),
            "pixel_attention_mask": pad_sequence(masks, batch_first=True),
        }


class Idefics3Processor(TilesProcessor):
    """A video's frames are pictures without tiles."""

    _frame_options: ClassVar[dict[str, Any]] = {"do_image_splitting": False}

    def __init__(
        self,
        image_processor: Idefics3ImageProcessor,
        tokenizer: TokenizersBackend,
        image_seq_len: int = 169,
        chat_template: str | None = None,
        context_length: int | None = None,
    ) -> None:
        # As transformers' processor does. granite-docling's tokenizer lacks the last.
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder().values()
        special = {token.content for token in added if token.special}
        missing = [token for token in (EDGE, self.image_token, END_OF_TURN) if token not in special]
        tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in missing])
        super().__init__(image_processor, tokenizer, chat_template=chat_template, context_length=context_length)
        self.image_seq_len = image_seq_len


def tiled_text(rows: int, columns: int, tile: str) -> str:
    lines = [
        "".join(f"{EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) for row in range(rows)
    ]
    overview = f"{EDGE}{OVERVIEW}{tile}{EDGE}"
    return "\n".join([*lines, "", overview]) if lines else overview


def _tokens_per_tile(checkpoint: Checkpoint) -> int:
    vision = checkpoint.model_config.get("vision_config", {})
    if not {"image_size", "patch_size"} <= vision.keys():
        raise OSError(f"{checkpoint.name} lacks `image_seq_len` in processor_config.json.")
    return (vision["image_size"] // vision["patch_size"] // checkpoint.model_config.get("scale_factor", 2)) ** 2
