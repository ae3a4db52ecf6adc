"""The choice between back ends: Triton where it can run, and else PyTorch."""

import functools
import importlib.util
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from keenvl.kernels.operands import product_dtype
from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import REFERENCE

if TYPE_CHECKING:
    from keenvl.kernels.fused.ops import TritonOps

# The names that transformers' `attn_implementation` takes, and the back end each means.
ATTENTION_NAMES = {"auto": "auto", "triton": "triton", "sdpa": "torch", "eager": "torch"}


@functools.cache
def triton_ops() -> "TritonOps":
    from keenvl.kernels.fused.launch import start_compiler

    start_compiler()  # while the kernels' source is parsed, and the first input is read
    from keenvl.kernels.fused.ops import TritonOps

    return TritonOps()


@functools.cache
def _differentiable_ops() -> Ops:
    from keenvl.kernels.fused.training import DifferentiableOps

    return DifferentiableOps()


@functools.cache
def triton_runs_on(device: torch.device) -> bool:
    if importlib.util.find_spec("triton") is None or device.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _triton_obstacle(x: Tensor, named: bool) -> str | None:
    """Why Triton cannot take `x`, if it cannot."""
    interpreted = named and os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or triton_runs_on(x.device)):
        return f"it needs the triton package and an NVIDIA GPU from Ampere on, and the model is on {x.device}"
    if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"its kernels do not take {x.dtype}"
    return None


def _choose(backend: str, x: Tensor, gradients: bool) -> Ops:
    if backend == "torch":
        return REFERENCE
    obstacle = _triton_obstacle(x, named=backend == "triton")
    if obstacle and backend == "triton":
        raise RuntimeError(f"The Triton back end was asked for, but {obstacle}.")
    if obstacle:
        return REFERENCE
    return _differentiable_ops() if gradients or product_dtype(x.device, x.dtype) != x.dtype else triton_ops()


@dataclass
class Backends:
    """A model's choice of back ends, and a record of those that have run."""

    attention: str = "auto"  # also covers norms, RoPE, routing and dense layers
    experts: str = "auto"  # or "triton", "torch", or the name of a function that is registered with transformers
    experts_without_triton: str | None = None  # the function of transformers' that "auto" stands in for on a GPU
    use_hub: bool = False  # lets "auto" take the hub's kernel where that suits
    offloads_experts: bool = False
    caches_bytes: bool = False  # keys and values are kept in 8 bits
    used: dict[str, set[str]] = field(default_factory=dict)

    def record(self, operation: str, backend: str) -> None:
        self.used.setdefault(operation, set()).add(backend)

    def ops_for(self, x: Tensor, gradients: bool) -> Ops:
        ops = _choose(self.attention, x, gradients)
        self.record("attention", ops.name)
        return ops

    @property
    def allows_triton_experts(self) -> bool:
        return self.experts in ("auto", "triton")

    def may_take_hub(self, device: torch.device) -> bool:
        return self.experts == "auto" and self.use_hub and device.type == "cuda"

    def ops_for_experts(self, x: Tensor, gradients: bool) -> Ops:
        ops = _choose(self.experts, x, gradients)
        self.record("experts", ops.name)
        return ops
