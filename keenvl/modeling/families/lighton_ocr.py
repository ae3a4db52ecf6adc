"""LightOnOCR."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from keenvl.configuration.lighton_ocr import LightOnOcrConfig
from keenvl.kernels.ops import Ops
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.checkpoint.layout import Stored, rename, store
from keenvl.modeling.inputs.prompt import IMAGE, Visual, pixels_of
from keenvl.modeling.model import VisionLanguageModel
from keenvl.modeling.vision.pixtral import PixtralTower, Projector

_TO_PUBLISHED = {
    r"\.patch_embed\.": ".patch_conv.",
    r"\.vision_projection\.merger\.": ".vision_projection.patch_merger.merging_layer.",
    r"\.vision_projection\.mlp\.fc": ".vision_projection.linear_",
    r"\.blocks\.": ".transformer.layers.",
    r"\.norm1\.": ".attention_norm.",
    r"\.norm2\.": ".ffn_norm.",
    r"\.attn\.qkv\.": ".attention.{q,k,v}_proj.",
    r"\.attn\.proj\.": ".attention.o_proj.",
    r"\.mlp\.fc1\.": ".feed_forward.{gate,up}_proj.",
    r"\.mlp\.fc2\.": ".feed_forward.down_proj.",
}
# `<|vision_end|>` in the published vocabulary. The config does not name it, since the model never saw it.
_PIXTRAL_END_TOKEN_ID = 151653


class LightOnOcrBackbone(Backbone):
    pixel_arguments = ("pixel_values", "image_sizes")
    placeholder_advice = (
        "Load the processor with keenvl.AutoProcessor: PixtralProcessor, which the checkpoint names, "
        "adds row-break and end tokens that LightOnOCR does not use."
    )

    def build_towers(self, config: PreTrainedConfig) -> None:
        self.vision_encoder = PixtralTower(config.vision_config)
        self.vision_projection = Projector(config)

    def find_visuals(self, **given: Any) -> list[Visual]:
        pixels, sizes = given.get("pixel_values"), given.get("image_sizes")
        if pixels is None or sizes is None or len(pixels) != len(sizes):
            raise ValueError("pixel_values and image_sizes must come together, with one entry for each picture.")
        patch, merge, visuals = self.vision_encoder.patch, self.vision_projection.merge, []
        for picture, (height, width) in zip(pixels, torch.as_tensor(sizes).tolist(), strict=True):
            rows, columns = height // patch, width // patch
            if min(rows, columns) < merge or height > picture.shape[1] or width > picture.shape[2]:
                raise ValueError(f"image_sizes has {height}x{width}, for pixel values of {list(picture.shape)}.")
            blocks = ((1, rows // merge, columns // merge),)
            visuals.append(Visual(IMAGE, picture[:, :height, :width], (1, rows, columns), blocks))
        return visuals

    def blank_visual(self) -> Visual:
        vision, merge = self.config.vision_config, self.config.spatial_merge_size
        return Visual.blank(merge, vision.num_channels, merge * vision.patch_size, merge * vision.patch_size)

    def encode(self, visuals: list[Visual], ops: Ops) -> Tensor:
        grids = [visual.grid for visual in visuals]
        return self.vision_projection(self.vision_encoder(pixels_of(visuals), grids, ops), grids, ops)[None]

    def token_kinds(self, ids: np.ndarray) -> np.ndarray:
        # A picture one token high has no row break to give PixtralProcessor away.
        if ((ids[:, :-1] == self.config.image_token_id) & (ids[:, 1:] == _PIXTRAL_END_TOKEN_ID)).any():
            raise ValueError(f"A picture is followed by <|vision_end|>. {self.placeholder_advice}")
        return super().token_kinds(ids)


class LightOnOcrForConditionalGeneration(VisionLanguageModel):
    config_class = LightOnOcrConfig
    backbone_class = LightOnOcrBackbone

    def published_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        if name.endswith(".patch_embed.weight"):
            patch = self.config.vision_config.patch_size
            tensor = tensor.unflatten(1, (-1, patch, patch))
        return store(rename(name, _TO_PUBLISHED), tensor)
