"""Qwen3-VL, dense and mixture-of-experts."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from keenvl.configuration.qwen3_vl import Qwen3VLConfig, Qwen3VLMoeConfig
from keenvl.kernels.ops import Ops
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.checkpoint.layout import Stored, rename, store
from keenvl.modeling.families.grids import GRID_ARGUMENTS, split_by_grid
from keenvl.modeling.inputs.prompt import IMAGE, VIDEO, Visual, pixels_of
from keenvl.modeling.model import VisionLanguageModel
from keenvl.modeling.vision.qwen3_vl import QwenTower

_TO_PUBLISHED = {r"\.patch_embed\.": ".patch_embed.proj.", r"\.fc([12])\.": r".linear_fc\1."}


class QwenBackbone(Backbone):
    pixel_arguments = GRID_ARGUMENTS

    def build_towers(self, config: PreTrainedConfig) -> None:
        self.visual = QwenTower(config.vision_config)

    def find_visuals(self, **given: Any) -> list[Visual]:
        # Each of a video's frames is a block of its own, with a timestamp in text before it.
        merge = self.visual.merge
        return [
            Visual(kind, pixels, grid, ((1, grid[1] // merge, grid[2] // merge),) * grid[0])
            for kind, (pixels_name, grid_name) in ((IMAGE, GRID_ARGUMENTS[:2]), (VIDEO, GRID_ARGUMENTS[2:]))
            for pixels, grid in split_by_grid(given.get(pixels_name), given.get(grid_name), grid_name, merge)
        ]

    def blank_visual(self) -> Visual:
        vision, merge = self.config.vision_config, self.visual.merge
        return Visual.blank(merge, merge**2, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2)

    def encode(self, visuals: list[Visual], ops: Ops) -> Tensor:
        return self.visual(torch.cat(pixels_of(visuals)), [visual.grid for visual in visuals], ops)

    def token_kinds(self, ids: np.ndarray) -> np.ndarray:
        return np.where(ids == self.config.video_token_id, VIDEO, super().token_kinds(ids))


class Qwen3VLForConditionalGeneration(VisionLanguageModel):
    config_class: type[PreTrainedConfig] = Qwen3VLConfig
    backbone_class = QwenBackbone
    input_modalities = ("image", "video", "text")
    layout_names: ClassVar[tuple[str, ...]] = ("transformers_layout",)

    def transformers_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        if name.endswith(".patch_embed.weight"):
            vision = self.config.vision_config
            tensor = tensor.unflatten(1, (vision.in_channels, -1, vision.patch_size, vision.patch_size))
        return store(rename(name, _TO_PUBLISHED), tensor)


class Qwen3VLMoeForConditionalGeneration(Qwen3VLForConditionalGeneration):
    config_class = Qwen3VLMoeConfig
    # One of an expert's two matrices may be square, but never both, so their shapes tell the layouts apart.
    layout_names = ("published_layout", "transformers_layout")

    def published_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        """Experts are stored with the input axis first."""
        return self.transformers_layout(name, tensor.mT if ".experts." in name else tensor)
