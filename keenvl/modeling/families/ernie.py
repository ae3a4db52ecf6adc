"""ERNIE-4.5-VL."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from keenvl.configuration.description import require
from keenvl.configuration.ernie import GROUP_NAMES, Ernie4_5_VLMoeConfig
from keenvl.kernels.ops import Ops
from keenvl.modeling.base_model import BaseModel
from keenvl.modeling.checkpoint.layout import Stored, rename, store
from keenvl.modeling.families.ernie_compat import BaiduScripts
from keenvl.modeling.families.grids import GridBackbone, GridModel
from keenvl.modeling.inputs.prompt import IMAGE, TEXT, VIDEO, Visual, pixels_of
from keenvl.modeling.vision.ernie import ErnieTower, Resampler
from keenvl.modeling.vision.tower import Grid, TowerOutput

_TO_PUBLISHED = {
    r"^model\.language_model\.": "model.",
    r"^model\.vision_tower\.": "vision_model.",
    r"_linear\.fc1\.": "_linear.0.",
    r"_linear\.fc2\.": "_linear.2.",
    r"_linear\.ln\.": "_linear.3.",
}
_FORMER_NAMES = {"patch_embed.weight": "patch_embed.proj.weight"}
_IN_EXPERT_GROUP = re.compile(rf"(.*\.mlp)\.({'|'.join(GROUP_NAMES)})\.(.*)")


class ErnieBackbone(GridBackbone):
    former_names = _FORMER_NAMES
    frames_per_token = 2

    def build_towers(self, config: PreTrainedConfig) -> None:
        require(config.vision_config, temporal_merge_size=self.frames_per_token)
        self.vision_tower = ErnieTower(config.vision_config)
        self.resampler_model = Resampler(config.vision_config, config.text_config)

    def blocks_of(self, frames: int, rows: int, columns: int) -> tuple[Grid, ...]:
        if frames > 1 and frames % 2:
            raise ValueError(f"Frames are merged in pairs, and video_grid_thw has a video of {frames}.")
        return ((max(1, frames // 2), rows, columns),)

    def blank_visual(self) -> Visual:
        vision, merge = self.config.vision_config, self.config.vision_config.spatial_merge_size
        return Visual.blank(merge, merge**2, vision.in_channels * vision.patch_size**2)

    def encode(self, visuals: list[Visual], ops: Ops, **outputs: Any) -> TowerOutput:
        grids = [visual.grid for visual in visuals]
        out = self.vision_tower(torch.cat(pixels_of(visuals)), grids, ops=ops, **outputs)
        out.pooler_output = self.resampler_model(out.last_hidden_state, grids, ops)
        return out

    def token_kinds(self, ids: np.ndarray) -> np.ndarray:
        # Baidu fills videos with the image placeholder, and transformers with one of its own.
        config = self.config
        is_placeholder = (ids == config.image_token_id) | (ids == config.video_token_id)
        before_run = np.maximum.accumulate(np.where(is_placeholder, 0, np.arange(ids.shape[1])), axis=1)
        in_video = np.take_along_axis(ids, before_run, axis=1) == config.video_start_token_id
        return np.where(is_placeholder, np.where(in_video, VIDEO, IMAGE), TEXT)

    def takes_vision_experts(self, ids: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        names = "image_start_token_id", "image_end_token_id", "video_start_token_id", "video_end_token_id"
        return (kinds != TEXT) | np.isin(ids, [getattr(self.config, name) for name in names])


class Ernie4_5_VLMoeForConditionalGeneration(BaiduScripts, GridModel):
    config_class = Ernie4_5_VLMoeConfig
    backbone_class = ErnieBackbone
    _keep_in_fp32_modules_strict = ("gate.weight", "e_score_correction_bias")
    layout_names = ("published_layout", "resaved_layout", "transformers_layout")

    def published_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        """One list of experts a layer, text first; routers transposed; both groups' biases in one tensor."""
        name = rename(name, _TO_PUBLISHED)
        match = _IN_EXPERT_GROUP.fullmatch(name)
        if match is None:
            return store(name, tensor)
        mlp, group, part = match[1], GROUP_NAMES.index(match[2]), match[3]
        if part == "gate.weight":
            return store(f"{mlp}.gate.{('weight', 'weight_1')[group]}", tensor.T)
        if part == "gate.moe_statics.e_score_correction_bias":
            return [Stored(f"{mlp}.moe_statics.e_score_correction_bias", tensor, group, len(GROUP_NAMES))]
        matrices = part.removeprefix("experts.").replace("gate_up", "{gate,up}")
        experts = enumerate(tensor, start=group * len(tensor))
        return [view for index, expert in experts for view in store(f"{mlp}.experts.{index}.{matrices}.weight", expert)]

    def resaved_layout(self, name: str, tensor: Tensor) -> list[Stored]:
        """What transformers' `save_pretrained` writes: the published layout, with the tower under `model`."""
        prefix = "model." if name.startswith("model.vision_tower.") else ""
        return [stored._replace(name=prefix + stored.name) for stored in self.published_layout(name, tensor)]


class Ernie4_5_VLMoeModel(BaseModel, ErnieBackbone):
    with_head = Ernie4_5_VLMoeForConditionalGeneration
