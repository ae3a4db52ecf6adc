"""Experts that NVIDIA's Model Optimizer quantised to NVFP4, repacked for llama.cpp with no value changed."""

from typing import Any

import torch

from .checkpoint import Checkpoint
from .declaration import Entry, Precision
from .lazy import LazyTensor, concatenate, stack

_VALUES_PER_SCALE = 16
_VALUES_PER_BLOCK = 64
_BYTES_PER_BLOCK = 36
_PROJECTIONS = ("gate", "up", "down")


def is_nvfp4(quantization: dict[str, Any]) -> bool:
    return quantization.get("quant_method") == "modelopt" and quantization.get("quant_algo") == "NVFP4"


def expect_packed_experts(checkpoint: Checkpoint) -> None:
    """Wherever a layer's experts are quantised, expect each one's codes and scales in place of the fused stacks."""
    weights, expected = checkpoint.weights, checkpoint.expected
    scaled = {name.rpartition(".")[0] for name in weights if name.endswith((".weight_scale", ".weight_scale_2"))}
    if others := sorted(name for name in scaled if ".experts." not in name):
        raise ValueError(f"{others[0]} is quantised. Only experts can be exported from NVFP4.")
    for prefix in sorted({name.partition(".experts.")[0] + ".experts." for name in scaled}):
        if f"{prefix}down_proj" not in expected:
            continue
        count, hidden, width = expected.pop(f"{prefix}down_proj")
        del expected[f"{prefix}gate_up_proj"]
        if hidden % _VALUES_PER_BLOCK or width % _VALUES_PER_BLOCK:
            raise ValueError(f"llama.cpp's NVFP4 needs widths divisible by 64, and {prefix}* are {hidden} x {width}.")
        has_input_scales = any(name.startswith(prefix) and name.endswith(".input_scale") for name in weights)
        for expert in range(count):
            for projection in _PROJECTIONS:
                rows, columns = (hidden, width) if projection == "down" else (width, hidden)
                parts = {
                    "weight": ("U8", (rows, columns // 2)),
                    "weight_scale": ("F8_E4M3", (rows, columns // _VALUES_PER_SCALE)),
                    "weight_scale_2": ("F32", (1,)),
                    **({"input_scale": ("F32", (1,))} if has_input_scales else {}),
                }
                for part, (dtype, shape) in parts.items():
                    name = f"{prefix}{expert}.{projection}_proj.{part}"
                    if name not in weights or weights[name].dtype != dtype:
                        found = f"is {weights[name].dtype}, not {dtype}" if name in weights else "is missing"
                        raise ValueError(f"{prefix.rstrip('.')} is partly quantised: {name} {found}.")
                    expected[name] = shape


def take_packed_experts(checkpoint: Checkpoint, layer: int, count: int) -> dict[str, Entry]:
    """One layer's stacks of NVFP4 blocks and their scales, or nothing if that layer is not quantised."""
    weights, prefix = checkpoint.weights, f"{checkpoint.decoder}layers.{layer}."
    if f"{prefix}experts.0.down_proj.weight_scale" not in weights:
        return {}

    def take_all(projection: str, part: str) -> list[LazyTensor]:
        return [weights.pop(f"{prefix}experts.{expert}.{projection}_proj.{part}") for expert in range(count)]

    entries = {}
    for projection in _PROJECTIONS:
        name = f"blk.{layer}.ffn_{projection}_exps"
        packed = map(_blocks, take_all(projection, "weight"), take_all(projection, "weight_scale"))
        entries[f"{name}.weight"] = Entry(stack(list(packed)), Precision.NVFP4)
        scales = concatenate(take_all(projection, "weight_scale_2")).whole()
        if projection == "down":
            # llama.cpp has one vector for this scale and the router's.
            scales = scales * weights.pop(f"{prefix}router.per_expert_scale").whole()
        entries[f"{name}.scale"] = Entry(LazyTensor.of(scales))
        if f"{prefix}experts.0.{projection}_proj.input_scale" in weights:
            entries[f"{name}.input_scale"] = Entry(concatenate(take_all(projection, "input_scale")))
    return entries


def _blocks(codes: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """A block is four FP8 scales, then 64 codes. A stored byte pairs neighbours; llama.cpp's pairs i with i + 8."""

    def read(start: int, stop: int) -> torch.Tensor:
        pairs = codes.read(start, stop)
        groups = torch.stack([pairs & 0xF, pairs >> 4], dim=-1).reshape(len(pairs), -1, 4, 2, 8)
        repacked = groups[..., 0, :] | groups[..., 1, :] << 4
        scale_bytes = scales.read(start, stop).unflatten(1, (-1, 4))
        return torch.cat([scale_bytes, repacked.flatten(2)], dim=-1).flatten(1)

    return LazyTensor((len(codes), codes.shape[1] * 2 // _VALUES_PER_BLOCK * _BYTES_PER_BLOCK), read, "U8")
