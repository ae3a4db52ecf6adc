"""Finding a layer's weights for a kernel, whether they are plain, quantised, or wrapped by PEFT's LoRA.

PEFT's layers are recognised by their attributes, so that none of this needs PEFT to be imported.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keenvl.engine.peers import Peers
from keenvl.kernels.backends import Backends
from keenvl.kernels.operands import LowRank
from keenvl.kernels.ops import Ops
from keenvl.kernels.packing import Packed, Packing, Weight, stored, unpack
from keenvl.modeling.layers.context import is_bare, is_observed

if TYPE_CHECKING:
    from keenvl.kernels.fused.ops import TritonOps


def weight_of(module: Any, name: str) -> Weight:
    tensor = getattr(module, name)
    return Packed(tensor, module.packings[name]) if tensor.dtype == torch.uint8 else tensor


def hold_packed(module: Any, name: str, packing: Packing) -> None:
    """Replace a parameter that is not loaded yet with room for its quantised form."""
    rows = getattr(module, name)
    data = rows.new_empty(packing.stored_shape(rows.shape), dtype=torch.uint8)
    module.packings = getattr(module, "packings", {}) | {name: packing}
    setattr(module, name, nn.Parameter(data, requires_grad=False))


def unpack_in_place(module: Any) -> None:
    for name in getattr(module, "packings", ()):
        if isinstance(weight := weight_of(module, name), Packed):
            setattr(module, name, nn.Parameter(unpack(weight), requires_grad=False))


class PackedLinear(nn.Linear):
    """Still an `nn.Linear`, so that PEFT adapts it like any other."""

    def __init__(self, plain: nn.Linear, packing: Packing, backends: Backends) -> None:
        super().__init__(plain.in_features, plain.out_features, bias=False, device=plain.weight.device)
        self.bias, self.backends = plain.bias, backends
        hold_packed(self, "weight", packing)

    def forward(self, x: Tensor) -> Tensor:
        weight = weight_of(self, "weight")
        if isinstance(weight, Tensor):
            return F.linear(x.to(weight.dtype), weight, self.bias).to(x.dtype)
        out = self.backends.ops_for(x, torch.is_grad_enabled()).linear(x, weight)
        return out if self.bias is None else out + self.bias.to(out.dtype)


def is_plain_lora(module: Any) -> bool:
    """Whether `module` is one of PEFT's LoRA layers, with no variant such as DoRA."""
    return type(module).__module__ == "peft.tuners.lora.layer" and not getattr(module, "lora_variant", True)


def _active_adapters(wrapper: Any) -> list[str]:
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()  # as PEFT's own forward does
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


class Projection(NamedTuple):
    weight: Weight
    lora: LowRank | None


def projection_of(module: Any) -> Projection | None:
    """What a kernel needs to do a linear layer's work; None if the layer has to be called."""
    lora = None
    if is_plain_lora(module) and hasattr(module, "get_delta_weight") and not hasattr(module, "parameter_name"):
        names = _active_adapters(module)
        if is_observed(module) or len(names) > 1:
            return None
        for name in names:
            down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
            if not (is_bare(down, nn.Linear) and is_bare(up, nn.Linear)) or (
                dropout.training and hasattr(dropout, "p")
            ):
                return None
            lora = LowRank(down.weight, up.weight, module.scaling[name])
        module = module.base_layer
    if is_bare(module, nn.Linear) or is_bare(module, PackedLinear):
        return Projection(weight_of(module, "weight"), lora)
    return None


def run_projections(x: Tensor, modules: Sequence[nn.Module], ops: Ops) -> list[Tensor]:
    """Each module's output. Where all are plain, all quantised, or all frozen with LoRA, one operation may do."""
    if ops.fuses and all(is_bare(module, PackedLinear) and module.weight.dtype == torch.uint8 for module in modules):
        return cast("TritonOps", ops).linears(
            x, [Packed(it.weight, it.packings["weight"]) for it in cast(Any, modules)]
        )
    are_plain = ops.fuses and len(modules) > 1 and all(is_bare(module, nn.Linear) for module in modules)
    if are_plain and (outputs := cast("TritonOps", ops).joint_linears(x, [it.weight for it in cast(Any, modules)])):
        return outputs
    if all(map(is_plain_lora, modules)):
        found = [projection for projection in map(projection_of, modules) if projection is not None]
        loras = [lora for weight, lora in found if lora is not None and not stored(weight).requires_grad]
        if len(loras) == len(modules):
            return ops.project_with_lora(x, [projection.weight for projection in found], loras)
    return [module(x) for module in modules]


def unwrap_experts(module: Any) -> tuple[Any, dict[str, LowRank]]:
    """The experts inside PEFT's `target_parameters` wrappers, and each wrapped parameter's LoRA.

    PEFT's own forward would add the product of the factors to every expert's weights in each call.
    """
    loras = {}
    while hasattr(module, "parameter_name") and is_plain_lora(module) and not module._forward_pre_hooks:
        if names := _active_adapters(module):
            count = module.num_experts
            downs = [module.lora_A[name].weight.unflatten(0, (count, -1)) for name in names]
            ups = [module.lora_B[name].weight.unflatten(1, (-1, count)).permute(2, 0, 1) for name in names]
            lora = LowRank(downs[0], ups[0], module.scaling[names[0]])
            if len(names) > 1:  # several adapters add up to one of their total rank
                scaled = [up * module.scaling[name] for up, name in zip(ups, names, strict=True)]
                lora = LowRank(torch.cat(downs, dim=1), torch.cat(scaled, dim=2), 1.0)
            loras[module.parameter_name] = lora
        module = module.base_layer
    return module, loras


@dataclass
class _UnpackThenMerge:
    wrapper: Any

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        unpack_in_place(self.wrapper.get_base_layer())
        type(self.wrapper).merge(self.wrapper, *args, **kwargs)


class Adaptable(nn.Module):
    """A parent of layers that may be quantised. PEFT tells a model nothing, but it has to put its wrappers here."""

    adapter_refusal: str | None = None
    peers: Peers | None = None  # if each rank holds a part of this block

    def summed(self, part: Tensor) -> Tensor:
        return part if self.peers is None else self.peers.add_up(part)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(value, "get_base_layer") and isinstance(value, nn.Module):
            if self.adapter_refusal is not None:
                raise ValueError(self.adapter_refusal)
            wrapper: Any = value
            base = wrapper.get_base_layer()
            if getattr(base, "cache", None) is not None:
                raise ValueError("Offloaded experts cannot take an adapter. Quantise them, or adapt attention alone.")
            if hasattr(base, "_hf_hook") and any(weight.is_meta for weight in base.parameters()):
                raise ValueError(
                    "A layer that device_map offloads cannot take an adapter. Quantise the model so that it fits, "
                    'or merge the adapter with device_map="cpu" and offload the result.'
                )
            if hasattr(base, "packings"):
                wrapper.merge = _UnpackThenMerge(wrapper)
        super().__setattr__(name, value)
