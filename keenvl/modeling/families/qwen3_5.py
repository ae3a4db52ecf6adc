"""Qwen3.5 and Qwen3.6, dense and mixture-of-experts: Qwen3-VL's tower and positions over a hybrid decoder."""

from torch import Tensor
from transformers import PreTrainedConfig

from keenvl.configuration.qwen3_5 import Qwen3_5Config, Qwen3_5MoeConfig
from keenvl.modeling.base_model import BaseModel
from keenvl.modeling.checkpoint.layout import Stored, store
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

    def layout_by_expert(self, name: str, tensor: Tensor) -> list[Stored]:
        """What transformers saves."""
        stack, is_expert, matrices = name.partition(".experts.")
        if not is_expert:
            return store(name, tensor)
        each = f"{stack}.experts.%d.{matrices.replace('gate_up', '{gate,up}')}.weight"
        return [view for index, expert in enumerate(tensor) for view in store(each % index, expert)]


class Qwen3_5Model(BaseModel, Qwen3_5Backbone):
    with_head = Qwen3_5ForConditionalGeneration


class Qwen3_5MoeModel(BaseModel, Qwen3_5Backbone):
    with_head = Qwen3_5MoeForConditionalGeneration
