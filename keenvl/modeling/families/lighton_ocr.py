"""LightOnOCR."""

from typing import Any, ClassVar

import numpy as np
import torch
from transformers import PreTrainedConfig

from keenvl.configuration.lighton_ocr import LightOnOcrConfig
from keenvl.kernels.ops import Ops
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.base_model import BaseModel
from keenvl.modeling.inputs.prompt import IMAGE, Visual, pixels_of
from keenvl.modeling.model import VisionLanguageModel
from keenvl.modeling.vision.pixtral import PixtralTower, Projector
from keenvl.modeling.vision.tower import TowerOutput

_FORMER_NAMES = {
    "patch_embed": "patch_conv",
    "merger": "patch_merger.merging_layer",
    "vision_projection.mlp.fc1": "vision_projection.linear_1",
    "vision_projection.mlp.fc2": "vision_projection.linear_2",
    "blocks": "transformer.layers",
    "norm1": "attention_norm",
    "norm2": "ffn_norm",
    "attn.qkv": "attention.{q,k,v}_proj",
    "attn.proj": "attention.o_proj",
    "mlp.fc1": "feed_forward.{gate,up}_proj",
    "mlp.fc2": "feed_forward.down_proj",
}
# `<|vision_end|>` in the published vocabulary. The config does not name it, since the model never saw it.
_PIXTRAL_END_TOKEN_ID = 151653


class LightOnOcrBackbone(Backbone):
    arguments_by_kind: ClassVar = {IMAGE: ("pixel_values", "image_sizes")}
    former_names = _FORMER_NAMES
    patch_axis = 1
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
        patch, merge, visuals = self.config.vision_config.patch_size, self.config.spatial_merge_size, []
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

    def encode(self, visuals: list[Visual], ops: Ops, **outputs: Any) -> TowerOutput:
        pictures = pixels_of(visuals)
        out = self.vision_encoder(pictures, ops=ops, **outputs)
        out.pooler_output = self.vision_projection(out.last_hidden_state[0], [it.shape[1:] for it in pictures], ops)
        return out

    def token_kinds(self, ids: np.ndarray) -> np.ndarray:
        # A picture one token high has no row break to give PixtralProcessor away.
        if ((ids[:, :-1] == self.config.image_token_id) & (ids[:, 1:] == _PIXTRAL_END_TOKEN_ID)).any():
            raise ValueError(f"A picture is followed by <|vision_end|>. {self.placeholder_advice}")
        return super().token_kinds(ids)


class LightOnOcrForConditionalGeneration(VisionLanguageModel):
    config_class = LightOnOcrConfig
    backbone_class = LightOnOcrBackbone


class LightOnOcrModel(BaseModel, LightOnOcrBackbone):
    with_head = LightOnOcrForConditionalGeneration
