"""What scripts expect of a model's backbone, decoder or tower, each of which is a model in transformers."""

import copy
import os
from typing import Any

import torch
from torch import nn
from transformers import AutoModel, PreTrainedConfig
from transformers.modeling_utils import ModuleUtilsMixin

from keenvl.configuration.as_read import as_stock_config
from keenvl.saving import replacing


class Part(nn.Module, ModuleUtilsMixin):
    config: PreTrainedConfig

    def save_pretrained(self, save_directory: str | os.PathLike, **kwargs: Any) -> None:
        """Write this part alone, as transformers' class for it does."""
        tensors = self.state_dict()
        if any(type(it) is not torch.Tensor or it.is_meta or not it.is_floating_point() for it in tensors.values()):
            raise ValueError("A part of a quantised, offloaded or split model cannot be saved alone. Load it whole.")
        with torch.device("meta"):
            stock = AutoModel.from_config(as_stock_config(copy.deepcopy(self.config)), attn_implementation="eager")
        stock.load_state_dict(tensors, assign=True)
        with replacing(save_directory) as change:
            stock.save_pretrained(change.staging, **kwargs)
            change.supersede(lambda name: name.startswith("model") and ".safetensors" in name)
