"""SmolVLM, and Idefics3, whose architecture it is."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from keenvl.configuration.smolvlm import Idefics3Config
from keenvl.kernels.ops import Ops
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.checkpoint.layout import Stored, rename, store
from keenvl.modeling.inputs.prompt import IMAGE, Visual, pixels_of
from keenvl.modeling.model import VisionLanguageModel
from keenvl.modeling.vision.blocks import cut_patches
from keenvl.modeling.vision.siglip import PixelShuffle, SiglipTower

_TO_PUBLISHED = {
    r"\.patch_embed\.": ".embeddings.patch_embedding.",
    r"\.pos_embed\.": ".embeddings.position_embedding.",
    r"\.blocks\.": ".encoder.layers.",
    r"\.norm([12])\.": r".layer_norm\1.",
    r"\.attn\.qkv\.": ".self_attn.{q,k,v}_proj.",
    r"\.attn\.proj\.": ".self_attn.out_proj.",
    r"\.ln\.": ".post_layernorm.",
    r"\.connector\.": ".connector.modality_projection.",
}


class SmolVLMBackbone(Backbone):
    decoder_name = "text_model"
    pixel_arguments = ("pixel_values", "pixel_attention_mask")

    def build_towers(self, config: PreTrainedConfig) -> None:
        self.vision_model = SiglipTower(config.vision_config)
        self.connector = PixelShuffle(
            config.vision_config.hidden_size, config.scale_factor, config.text_config.hidden_size
        )

    def find_visuals(self, **given: Any) -> list[Visual]:
        pixels, mask = given.get("pixel_values"), given.get("pixel_attention_mask")
        if pixels is None or pixels.ndim != 5:
            raise ValueError("pixel_values must be [rows, tiles, channels, height, width], as the processor gives it.")
        tiles, patch, merge = pixels.flatten(0, 1), self.vision_model.patch, self.connector.merge
        rows, columns = (side // patch for side in tiles.shape[-2:])
        filled = [(rows, columns)] * len(tiles)
        if mask is not None:
            real = cut_patches(mask.flatten(0, 1)[:, None].bool(), patch).any(-1)
            filled = torch.stack([real[:, :, 0].sum(1), real[:, 0].sum(1)], dim=1).tolist()
        blocks = ((1, rows // merge, columns // merge),)
        # Rows with fewer tiles than others are padded with tiles of zeros.
        described = zip(tiles, filled, tiles.flatten(1).any(1).tolist(), strict=True)
        return [Visual(IMAGE, tile, (1, *sides), blocks) for tile, sides, is_real in described if is_real]

    def blank_visual(self) -> Visual:
        vision, merge = self.config.vision_config, self.config.scale_factor
        return Visual.blank(merge, vision.num_channels, merge * vision.patch_size, merge * vision.patch_size)

    def encode(self, visuals: list[Visual], ops: Ops) -> Tensor:
        tiles = self.vision_model(torch.stack(pixels_of(visuals)), [visual.grid for visual in visuals], ops)
        return self.connector(tiles)[None]


class Idefics3ForConditionalGeneration(VisionLanguageModel):
    config_class = Idefics3Config
    backbone_class = SmolVLMBackbone

    def published_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        if name.endswith(".patch_embed.weight"):
            patch = self.config.vision_config.patch_size
            tensor = tensor.unflatten(1, (-1, patch, patch))
        return store(rename(name, _TO_PUBLISHED), tensor)
