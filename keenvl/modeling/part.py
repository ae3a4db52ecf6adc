"""What scripts expect of a model's backbone, decoder or tower, each of which is a model in transformers."""

import copy
import functools
import os
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModel, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ModuleUtilsMixin

from keenvl.configuration.as_read import as_stock_config
from keenvl.saving import replacing


class Part(nn.Module, ModuleUtilsMixin):
    config: PreTrainedConfig

    @property
    def _blocks(self) -> list[GradientCheckpointingLayer]:
        return [module for module in self.modules() if isinstance(module, GradientCheckpointingLayer)]

    @property
    def is_activation_checkpointing(self) -> bool:
        return any(block.gradient_checkpointing for block in self._blocks)

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: dict[str, Any] | None = None, every_n_layers: int = 1
    ) -> None:
        options = activation_checkpointing_kwargs or {"use_reentrant": False}
        for index, block in enumerate(self._blocks):
            block.gradient_checkpointing = index % every_n_layers == 0
            block._gradient_checkpointing_func = functools.partial(checkpoint, **options)
        self.enable_input_require_grads()

    def activation_checkpointing_disable(self) -> None:
        for block in self._blocks:
            block.gradient_checkpointing = False

    def enable_input_require_grads(self) -> None:
        """For the token embeddings, if this part has them. A tower's blocks see to their own input."""

        def make_inputs_require_grads(module: nn.Module, inputs: object, output: torch.Tensor) -> None:
            output.requires_grad_()

        for name, module in self.named_modules():
            if name.endswith("embed_tokens"):
                module.register_forward_hook(make_inputs_require_grads)

    # transformers' older names.

    is_gradient_checkpointing = is_activation_checkpointing
    gradient_checkpointing_disable = activation_checkpointing_disable

    def gradient_checkpointing_enable(
        self, gradient_checkpointing_kwargs: dict[str, Any] | None = None, every_n_layers: int = 1
    ) -> None:
        self.activation_checkpointing_enable(gradient_checkpointing_kwargs, every_n_layers)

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
