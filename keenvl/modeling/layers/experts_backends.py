"""Where experts run: on keenvl's operations, or on a function that is registered with transformers.

The kernels hub is reached that second way, so transformers' checks of the GPU and of package versions apply.
"""

import warnings
from types import SimpleNamespace

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.integrations.sonicmoe import is_sonicmoe_loadable

from keenvl.engine.graphs import current_device
from keenvl.kernels.backends import Backends, triton_runs_on
from keenvl.kernels.operands import ExpertWeights, LowRank, Routing
from keenvl.kernels.packing import Weight, unpack
from keenvl.kernels.reference import ACTIVATIONS

HUB_KERNEL = "sonicmoe"
# It is built for large batches. Below this the experts' weights are the cost, and Triton streams them as fast.
MIN_HUB_TOKENS = 512
# Scripts name these for speed, and on a GPU would lose the CUDA graphs with them. The last needs FP8 weights.
TORCH_FUNCTIONS = ("grouped_mm", "batched_mm")
REPLACED_NAMES = (*TORCH_FUNCTIONS, "deepgemm_megamoe")
_OWN_NAMES = {"auto": "auto", "triton": "triton", "eager": "torch"} | dict.fromkeys(REPLACED_NAMES, "auto")


def backend_named(name: str | None) -> str:
    """What `Backends.experts` is for an `experts_implementation`."""
    if name is None or name in _OWN_NAMES:
        return _OWN_NAMES[name or "auto"]
    if name not in ALL_EXPERTS_FUNCTIONS:
        known = ", ".join(map(repr, dict.fromkeys([*_OWN_NAMES, *ALL_EXPERTS_FUNCTIONS])))
        raise ValueError(f"experts_implementation must be one of {known}, not {name!r}.")
    return name


def _give_up_on_hub(cause: Exception) -> None:
    warnings.warn(f"use_kernels=True, but the experts stay on keenvl's own kernels: {cause}", stacklevel=2)


def hub_may_load() -> bool:
    """With a notice if not. The hub itself is not asked until its kernel is needed."""
    try:
        return is_sonicmoe_loadable(raise_error=True)
    except ImportError as error:
        _give_up_on_hub(error)
        return False


def _is_plain(weights: ExpertWeights) -> bool:
    is_packed = not (isinstance(weights.gate_up, Tensor) and isinstance(weights.down, Tensor))
    return not (is_packed or weights.gate_up_lora or weights.down_lora)


def _suits_hub(x: Tensor, weights: ExpertWeights) -> bool:
    if not _is_plain(weights) or weights.activation != "silu":
        return False
    aligned = all(width % 64 == 0 for width in weights.down.shape[1:])
    return len(x) >= MIN_HUB_TOKENS and x.dtype == weights.down.dtype == torch.bfloat16 and aligned


def takes_hub(backends: Backends, x: Tensor, weights: ExpertWeights) -> bool:
    return backends.may_take_hub(x.device) and _suits_hub(x, weights)


def _whole(weight: Weight, lora: LowRank | None) -> Tensor:
    matrices = unpack(weight)
    return matrices if lora is None else matrices + (lora.scale * lora.up @ lora.down).to(matrices.dtype)


class _ExpertsModule:
    """What transformers' functions read from the module that they are given."""

    has_gate = is_concatenated = True
    has_bias = has_post_expert_norm = is_transposed = _is_expert_parallel = False

    def __init__(self, weights: ExpertWeights) -> None:
        self.config, self.act_fn = SimpleNamespace(hidden_act=weights.activation), ACTIVATIONS[weights.activation]
        self.gate_up_proj = _whole(weights.gate_up, weights.gate_up_lora)
        self.down_proj = _whole(weights.down, weights.down_lora)
        self.num_experts, self.hidden_dim, self.intermediate_dim = self.down_proj.shape

    def _apply_gate(self, projected: Tensor) -> Tensor:
        gate, up = projected.chunk(2, dim=-1)
        return self.act_fn(gate) * up


def _run_registered(backends: Backends, name: str, x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
    module = _ExpertsModule(weights)
    # The hub's kernel skips another group's tokens. Any other function gets them with a real id, and their weight of 0.
    ids = routing.ids if name == HUB_KERNEL else routing.ids.clamp(max=module.num_experts - 1)
    # A kernel is launched on the current GPU, which in a model of several need not be this layer's.
    with current_device(x.device):
        out = ALL_EXPERTS_FUNCTIONS[name](module, x, ids.long(), routing.weights.to(x.dtype))
    backends.record("experts", "hub" if name == HUB_KERNEL else name)
    return out


def run_experts(backends: Backends, x: Tensor, routing: Routing, weights: ExpertWeights, gradients: bool) -> Tensor:
    if backends.experts not in _OWN_NAMES.values():
        return _run_registered(backends, backends.experts, x, routing, weights)
    if backends.experts_without_triton and not triton_runs_on(x.device) and _is_plain(weights):
        return _run_registered(backends, backends.experts_without_triton, x, routing, weights)
    if takes_hub(backends, x, weights):
        try:
            return _run_registered(backends, HUB_KERNEL, x, routing, weights)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # It is downloaded and compiled in this call, and either can fail in any way.
            backends.use_hub = False
            _give_up_on_hub(error)
    return backends.ops_for_experts(x, gradients).experts(x, routing, weights)
