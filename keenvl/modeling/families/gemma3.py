"""Gemma 3."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers import initialization as init

from keenvl.configuration.gemma import Gemma3Config
from keenvl.kernels.ops import Ops
from keenvl.modeling.backbone import MEDIA_ARGUMENTS, Backbone
from keenvl.modeling.base_model import BaseModel
from keenvl.modeling.checkpoint.layout import Stored, rename, store
from keenvl.modeling.inputs.prompt import IMAGE, Visual, pixels_of
from keenvl.modeling.model import VisionLanguageModel, forward_taking
from keenvl.modeling.vision.siglip import PoolingProjector, SiglipTower
from keenvl.modeling.vision.tower import TowerOutput

_PARTS_ON_TOP = {r"^model\.": "", r"^language_model\.": "language_model.model.", "^lm_head": "language_model.lm_head"}
_NESTED_TOWER = {r"vision_tower\.": "vision_tower.vision_model."}


class Gemma3Backbone(Backbone):
    arguments_by_kind: ClassVar = {IMAGE: ("pixel_values",)}
    types_argument = "token_type_ids"
    media_arguments = (*MEDIA_ARGUMENTS, types_argument)

    def build_towers(self, config: PreTrainedConfig) -> None:
        self.vision_tower = SiglipTower(config.vision_config, stretches=False)
        self.multi_modal_projector = PoolingProjector(
            config.vision_config, self._pooled_side, config.text_config.hidden_size
        )

    @property
    def _patches_across(self) -> int:
        return self.config.vision_config.image_size // self.config.vision_config.patch_size

    @property
    def _pooled_side(self) -> int:
        return self._patches_across // math.isqrt(self.config.mm_tokens_per_image)

    def find_visuals(self, **given: Any) -> list[Visual]:
        pixels, vision, patches = given["pixel_values"], self.config.vision_config, self._patches_across
        if pixels is None or pixels.shape[1:] != (vision.num_channels, vision.image_size, vision.image_size):
            raise ValueError(f"pixel_values must be pictures of {vision.image_size} by {vision.image_size} pixels.")
        tokens = patches // self._pooled_side
        return [Visual(IMAGE, picture, (1, patches, patches), ((1, tokens, tokens),)) for picture in pixels]

    def blank_visual(self) -> Visual:
        vision, side = self.config.vision_config, self._pooled_side
        return Visual.blank(side, vision.num_channels, side * vision.patch_size, side * vision.patch_size)

    def encode(self, visuals: list[Visual], ops: Ops, **outputs: Any) -> TowerOutput:
        out = self.vision_tower(torch.stack(pixels_of(visuals)), ops=ops, **outputs)
        out.pooler_output = self.multi_modal_projector(out.last_hidden_state, ops).flatten(0, 1)
        return out

    def _divided(self, out: TowerOutput, levels: Tensor, visuals: Sequence[Visual]) -> TowerOutput:
        """One tensor [pictures, tokens, H], as from transformers' class."""
        out.pooler_output = levels[0].unflatten(0, (-1, self.config.mm_tokens_per_image))
        return out


class Gemma3ForConditionalGeneration(VisionLanguageModel):
    config_class = Gemma3Config
    backbone_class = Gemma3Backbone
    layout_names = ("published_layout", "resaved_layout", "nested_tower_layout", "transformers_layout")
    forward = forward_taking("token_type_ids")

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, PoolingProjector):
            init.zeros_(module.mm_input_projection_weight)
        super()._init_weights(module)

    def published_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        """A whole language model beside a whole SigLIP."""
        return store(rename(name, _PARTS_ON_TOP | _NESTED_TOWER), tensor)

    def resaved_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        """What transformers saves of a model that it did not read from the published layout."""
        return store(rename(name, _PARTS_ON_TOP), tensor)

    def nested_tower_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        """How transformers 4 held the parameters."""
        return store(rename(name, _NESTED_TOWER), tensor)


class Gemma3Model(BaseModel, Gemma3Backbone):
    with_head = Gemma3ForConditionalGeneration
