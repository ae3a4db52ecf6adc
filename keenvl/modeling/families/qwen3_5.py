"""Qwen3.5 and Qwen3.6, dense and mixture-of-experts: Qwen3-VL's tower and positions over a hybrid decoder."""

from transformers import PreTrainedConfig

from keenvl.configuration.qwen3_5 import Qwen3_5Config, Qwen3_5MoeConfig
from keenvl.modeling.base_model import BaseModel
from keenvl.modeling.checkpoint.layout import store_by_expert
from keenvl.modeling.families.grids import GridModel
from keenvl.modeling.families.qwen3_vl import QwenBackbone
from keenvl.modeling.vision.qwen3_vl import QwenTower


class Qwen3_5Backbone(QwenBackbone):
    def build_towers(self, config: PreTrainedConfig) -> None:
        self.visual = QwenTower(config.vision_config, has_deepstack=False)


class Qwen3_5ForConditionalGeneration(GridModel):
    config_class: type[PreTrainedConfig] = Qwen3_5Config
    backbone_class = Qwen3_5Backbone

    def is_carried(self, name: str) -> bool:
        """The head that other runtimes draft tokens with."""
        return name.startswith("mtp.")


class Qwen3_5MoeForConditionalGeneration(Qwen3_5ForConditionalGeneration):
    config_class = Qwen3_5MoeConfig
    layout_names = ("transformers_layout", "layout_by_expert", "transformers_layout")
    layout_by_expert = staticmethod(store_by_expert)  # what transformers saves


class Qwen3_5Model(BaseModel, Qwen3_5Backbone):
    with_head = Qwen3_5ForConditionalGeneration


class Qwen3_5MoeModel(BaseModel, Qwen3_5Backbone):
    with_head = Qwen3_5MoeForConditionalGeneration
