"""SmolVLM and SmolVLM2, and Idefics3, whose architecture they have."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import PreTrainedConfig

from keenvl.configuration.smolvlm import Idefics3Config, SmolVLMConfig
from keenvl.kernels.ops import Ops
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.base_model import BaseModel
from keenvl.modeling.inputs.prompt import IMAGE, Visual, pixels_of
from keenvl.modeling.model import VisionLanguageModel
from keenvl.modeling.vision.siglip import PixelShuffle, SiglipTower
from keenvl.modeling.vision.tower import TowerOutput, cut_patches

_FORMER_NAMES = {
    "patch_embed": "embeddings.patch_embedding",
    "pos_embed": "embeddings.position_embedding",
    "blocks": "encoder.layers",
    "norm1": "layer_norm1",
    "norm2": "layer_norm2",
    "attn.qkv": "self_attn.{q,k,v}_proj",
    "attn.proj": "self_attn.out_proj",
    "ln": "post_layernorm",
    "connector.proj": "connector.modality_projection.proj",
}


class SmolVLMBackbone(Backbone):
    decoder_name = "text_model"
    arguments_by_kind: ClassVar = {IMAGE: ("pixel_values", "pixel_attention_mask")}
    former_names = _FORMER_NAMES

    def build_towers(self, config: PreTrainedConfig) -> None:
        self.vision_model = SiglipTower(config.vision_config)
        self.connector = PixelShuffle(
            config.vision_config.hidden_size, config.scale_factor, config.text_config.hidden_size
        )

    def find_visuals(self, **given: Any) -> list[Visual]:
        pixels, mask = given.get("pixel_values"), given.get("pixel_attention_mask")
        if pixels is None or pixels.ndim != 5:
            raise ValueError("pixel_values must be [rows, tiles, channels, height, width], as the processor gives it.")
        tiles, patch, merge = pixels.flatten(0, 1), self.config.vision_config.patch_size, self.config.scale_factor
        rows, columns = (side // patch for side in tiles.shape[-2:])
        filled = [(rows, columns)] * len(tiles)
        if mask is not None:
            real = cut_patches(mask.flatten(0, 1)[:, None].bool(), patch).flatten(-3).any(-1)
            filled = torch.stack([real[:, :, 0].sum(1), real[:, 0].sum(1)], dim=1).tolist()
        blocks = ((1, rows // merge, columns // merge),)
        # Rows with fewer tiles than others are padded with tiles of zeros.
        return [
            Visual(IMAGE, tiles[index], (1, *filled[index]), blocks, row=index // pixels.shape[1])
            for index, is_real in enumerate(tiles.flatten(1).any(1).tolist())
            if is_real
        ]

    def feature_counts(self, visuals: Sequence[Visual]) -> list[int]:
        """By row."""
        return np.bincount([it.row for it in visuals], [it.tokens for it in visuals]).astype(int).tolist()

    def blank_visual(self) -> Visual:
        vision, merge = self.config.vision_config, self.config.scale_factor
        return Visual.blank(merge, vision.num_channels, merge * vision.patch_size, merge * vision.patch_size)

    def encode(self, visuals: list[Visual], ops: Ops, **outputs: Any) -> TowerOutput:
        tiles, patch = torch.stack(pixels_of(visuals)), self.config.vision_config.patch_size
        real = torch.zeros(len(tiles), *(side // patch for side in tiles.shape[2:]), dtype=torch.bool, device="cpu")
        for tile, visual in zip(real, visuals, strict=True):
            tile[: visual.grid[1], : visual.grid[2]] = True
        out = self.vision_model(tiles, real, ops=ops, **outputs)
        out.pooler_output = self.connector(out.last_hidden_state, real.shape[2]).flatten(0, 1)
        return out


class Idefics3ForConditionalGeneration(VisionLanguageModel):
    config_class = Idefics3Config
    backbone_class = SmolVLMBackbone


class SmolVLMForConditionalGeneration(VisionLanguageModel):
    config_class = SmolVLMConfig
    backbone_class = SmolVLMBackbone


class Idefics3Model(BaseModel, SmolVLMBackbone):
    with_head = Idefics3ForConditionalGeneration


class SmolVLMModel(BaseModel, SmolVLMBackbone):
    with_head = SmolVLMForConditionalGeneration
