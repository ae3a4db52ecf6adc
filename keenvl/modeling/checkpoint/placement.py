"""Where a model's weights go, worked out from its shapes alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor

from keenvl.engine.budget import free_bytes
from keenvl.kernels.packing import stored
from keenvl.modeling.layers.experts import Experts
from keenvl.modeling.layers.offloading import ExpertCache, pin_in_place
from keenvl.modeling.layers.weights import PackedLinear, weight_of

GIB = 2**30
# For activations and the KV cache: enough for a few thousand tokens. For more, lower `max_memory`.
WORKING_BYTES = GIB


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def _text_and_vision_experts(model: Any) -> tuple[list[Experts], list[Experts]]:
    text: list[Experts] = []
    vision: list[Experts] = []
    for layer in model.model.decoder.layers:
        for found, group in zip((text, vision), layer.expert_groups, strict=False):
            if isinstance(group.experts, Experts):
                found.append(group.experts)
    return text, vision


def _bytes(experts: Experts) -> int:
    return sum(weight.nbytes for weight in experts.parameters())


@dataclass(frozen=True)
class Footprint:
    total: int
    experts: int
    expert_count: int  # in a group
    slot: int  # one text expert from every layer
    largest_group: int
    unpacking: int  # the largest matrix that is unpacked for a product

    @classmethod
    def of(cls, model: Any) -> "Footprint":
        text, vision = _text_and_vision_experts(model)
        count = len(text[0].down_proj) if text else 0
        packed = [weight_of(module, "weight") for module in model.modules() if isinstance(module, PackedLinear)]
        return cls(
            total=sum(weight.nbytes for weight in model.parameters()),
            experts=sum(map(_bytes, text + vision)),
            expert_count=count,
            slot=sum(map(_bytes, text)) // max(count, 1),
            largest_group=max(map(_bytes, text + vision), default=0),
            unpacking=max((weight.shape.numel() * weight.dtype.itemsize for weight in packed), default=0),
        )

    @property
    def dense(self) -> int:
        return self.total - self.experts

    @property
    def working(self) -> int:
        return WORKING_BYTES + self.unpacking


@dataclass(frozen=True)
class Placement:
    """`resident`: all on the GPUs. `experts`: dense parts on one GPU, experts on the host. `layers`: accelerate's."""

    kind: Literal["resident", "experts", "layers"]
    gpu: int = 0
    slots: int = 0  # text experts cached on the GPU, for each layer


def plan(footprint: Footprint, gpu_bytes: Sequence[int], host_bytes: float) -> Placement:
    if footprint.total <= sum(max(0, size - footprint.working) for size in gpu_bytes):
        return Placement("resident")
    # More GPUs would only make a larger cache, and one that is spread over them could not be captured.
    spare = max(gpu_bytes, default=0) - footprint.dense - footprint.working - footprint.largest_group
    if footprint.slot and spare >= 0 and footprint.experts <= host_bytes:
        slots = min(footprint.expert_count, spare // footprint.slot)
        return Placement("experts", gpu_bytes.index(max(gpu_bytes)), slots)
    return Placement("layers")


def check_fit(parameters: Mapping[str, Tensor], places: Mapping[str, Any]) -> None:
    """Say so, before any weight is read, if a device cannot hold what is meant for it."""
    needed: Counter[torch.device] = Counter()
    for name, place in places.items():
        if place != "disk":
            needed[torch.device(place)] += parameters[name].nbytes
    measurable = ("cpu", "cuda") if find_spec("psutil") else ("cuda",)  # a bundle may run without psutil
    for device, size in needed.items():
        if device.type in measurable and size > (free := free_bytes(device)):
            raise ValueError(
                f"The model needs {gib(size)} on {device}, which has {gib(free)} free. Quantise it, or pass "
                'device_map="auto" and, if need be, an offload_folder. `keenvl plan` shows what each precision needs.'
            )


def offloaded_names(model: Any) -> list[str]:
    experts = [name for name, module in model.named_modules() if isinstance(module, Experts)]
    return [f"{name}.{matrix}" for name in experts for matrix in ("gate_up_proj", "down_proj")]


def offload_experts(model: Any, slots: int, device: torch.device) -> None:
    """Set up a model whose experts are on the host. Decoding never needs the vision experts, so they get no slots."""
    for group, count in zip(_text_and_vision_experts(model), (slots, 0), strict=True):
        for experts in group:
            experts.requires_grad_(False)
            if device.type == "cuda":
                for weight in experts.operand.matrices:
                    pin_in_place(stored(weight))
            experts.cache = ExpertCache(experts.operand, count, device)
    model.model.backends.offloads_experts = True


def hit_rate(model: Any) -> float:
    """The share of decoding's picks that found their expert on the GPU, since this was last asked."""
    tallies = [experts.cache.tally for experts in _text_and_vision_experts(model)[0] if experts.cache is not None]
    picks, misses = torch.stack(tallies).sum(0).tolist()
    for tally in tallies:
        tally.zero_()
    return 1 - misses / max(picks, 1)
