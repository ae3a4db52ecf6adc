"""Qwen3-VL, dense and mixture-of-experts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from keenvl.configuration.qwen3_vl import Qwen3VLConfig, Qwen3VLMoeConfig
from keenvl.kernels.ops import Ops
from keenvl.modeling.base_model import BaseModel
from keenvl.modeling.checkpoint.layout import Stored, store
from keenvl.modeling.families.grids import GridBackbone, GridModel
from keenvl.modeling.inputs.prompt import VIDEO, Visual, pixels_of
from keenvl.modeling.vision.qwen3_vl import QwenTower
from keenvl.modeling.vision.tower import Grid, TowerOutput

_FORMER_NAMES = {
    "patch_embed.weight": "patch_embed.proj.weight",
    "patch_embed.bias": "patch_embed.proj.bias",
    "fc1": "linear_fc1",
    "fc2": "linear_fc2",
}


class QwenBackbone(GridBackbone):
    former_names = _FORMER_NAMES

    def build_towers(self, config: PreTrainedConfig) -> None:
        self.visual = QwenTower(config.vision_config)

    @property
    def feature_levels(self) -> int:
        return 1 + len(self.visual.blocks.within_depth(self.visual.taps))

    def blocks_of(self, frames: int, rows: int, columns: int) -> tuple[Grid, ...]:
        """Each of a video's frames is a block of its own, with a timestamp in text before it."""
        return ((1, rows, columns),) * frames

    def blank_visual(self) -> Visual:
        vision, merge = self.config.vision_config, self.config.vision_config.spatial_merge_size
        return Visual.blank(merge, merge**2, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)

    def encode(self, visuals: list[Visual], ops: Ops, **outputs: Any) -> TowerOutput:
        return self.visual(torch.cat(pixels_of(visuals)), [visual.grid for visual in visuals], ops=ops, **outputs)

    def token_kinds(self, ids: np.ndarray) -> np.ndarray:
        return np.where(ids == self.config.video_token_id, VIDEO, super().token_kinds(ids))


class Qwen3VLForConditionalGeneration(GridModel):
    config_class: type[PreTrainedConfig] = Qwen3VLConfig
    backbone_class = QwenBackbone


class Qwen3VLMoeForConditionalGeneration(Qwen3VLForConditionalGeneration):
    config_class = Qwen3VLMoeConfig
    # One of an expert's two matrices may be square, but never both, so their shapes tell the layouts apart.
    layout_names = ("published_layout", "transformers_layout")

    def published_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        """Experts are stored with the input axis first."""
        return store(name, tensor.mT if ".experts." in name else tensor)


class Qwen3VLModel(BaseModel, QwenBackbone):
    with_head = Qwen3VLForConditionalGeneration


class Qwen3VLMoeModel(BaseModel, QwenBackbone):
    with_head = Qwen3VLMoeForConditionalGeneration
