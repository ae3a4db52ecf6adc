"""A model's decode step on the Triton kernels, and what decides whether a CUDA graph of it is valid."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from keenvl.engine.graphs import GraphPool
from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import CacheTable
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.inputs.prompt import Prompt
from keenvl.modeling.layers.context import FEW_TOKENS, is_bare, is_observed
from keenvl.modeling.layers.weights import is_plain_lora

_CAPTURABLE = {nn.Linear, nn.Embedding, nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.Identity}
_OWN_PACKAGE = __name__.rpartition(".")[0]


@dataclass(frozen=True)
class DecodeStep:
    backbone: Backbone
    head: Any

    def __call__(self, tokens: Tensor, positions: Tensor, table: CacheTable) -> Tensor:
        hidden = self.backbone.step(tokens, positions, table)
        if len(tokens) == 1 and is_bare(self.head, nn.Linear) and hidden.device == self.head.weight.device:
            return triton_ops().project(hidden[0], [self.head.weight])[None]
        return self.head(hidden)

    def prepare(self, pool: GraphPool, prompt: Prompt) -> bool:
        """Whether this step can run, which takes Triton and all layers on one device. If so, compile its kernels."""
        probe = self.backbone.probe()
        devices = {next(layer.parameters()).device for layer in self.backbone.decoder.layers}
        if not self.backbone.backends.ops_for(probe, False).fuses or devices != {probe.device}:
            return False
        if (kind := (probe.device, probe.dtype, bool(prompt.placed))) not in pool.rehearsed:
            self._rehearse(prompt, probe.device)
            pool.rehearsed.add(kind)
        return True

    def _rehearse(self, prompt: Prompt, device: torch.device) -> None:
        """Compile, side by side, the kernels of every prompt length and batch size. One by one they take 20 s."""
        if self.signature() is None or any(map(is_observed, self.backbone.modules())):
            return  # something other than a kernel would see the rubbish

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int64, device=device)

        with triton_ops().warm_up(device):
            if prompt.placed:
                self.backbone.encode_in_chunks([prompt.placed[0].visual])
            for length, is_visual in ((1, 0), (FEW_TOKENS + 1, 0), (FEW_TOKENS + 1, 1)):
                self.backbone(zeros(1, length), use_cache=True, moe_mm_token_type_ids=zeros(1, length) + is_visual)
            self(zeros(1, 1), zeros(1), CacheTable(zeros(1, 1), zeros(1), zeros(1)))

    def signature(self) -> Hashable:
        """Every module and weight address that a graph bakes in; None if replaying would skip or break something."""
        backends, decoder = self.backbone.backends, self.backbone.decoder
        if not (decoder.norm.weight.is_cuda and backends.allows_triton_experts) or torch.is_autocast_enabled("cuda"):
            return None
        modules: list[Any] = [decoder, self.head]
        for module in modules:  # every request pays for this walk, and `modules()` spends as long again on names
            if module._modules:
                modules += [child for child in module._modules.values() if child is not None]
        states = list(map(_state_of, modules))
        if None in states or any(map(is_observed, modules)):
            return None
        weights = [weight for module in modules for weight in module._parameters.values() if weight is not None]
        return *states, *[(weight.data_ptr(), weight.dtype, weight.shape) for weight in weights]


def _state_of(module: Any) -> object:
    """What, besides its weights, decides the kernels that `module` launches. None for a module that we do not know."""
    if type(module) in _CAPTURABLE or type(module).__module__.startswith(_OWN_PACKAGE):
        return type(module)
    if type(module) is nn.Dropout:
        return None if module.training else nn.Dropout
    if is_plain_lora(module):
        return module.disable_adapters, module.merged, tuple(module.active_adapters), tuple(module.scaling.items())
    return None
