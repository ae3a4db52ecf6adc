"""Experts on SonicMoE, a kernel from the Hugging Face kernels hub."""

import functools
import importlib.util
import os
import threading
from concurrent.futures import Future
from types import ModuleType

import torch
from torch import Tensor

from keenvl.kernels.operands import ExpertWeights, Routing
from keenvl.kernels.packing import stored

REPOSITORY, VERSION = "kernels-community/sonic-moe", 4
# It is built for large batches. Below this the experts' weights are the cost, and Triton streams them as fast.
MIN_TOKENS = 512
WAIT_SECONDS = 5.0


@functools.cache
def _download() -> Future[ModuleType]:
    """Fetch the kernel in a thread, so that an unreachable hub cannot hold up the caller or the interpreter's exit."""
    result: Future[ModuleType] = Future()

    def fetch() -> None:
        try:
            import kernels

            result.set_result(kernels.get_kernel(REPOSITORY, version=VERSION))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=fetch, daemon=True).start()
    return result


def load() -> ModuleType:
    """The kernel, however long it takes."""
    try:
        return _download().result()
    except Exception as error:
        raise RuntimeError(f"experts_implementation='sonicmoe' could not load {REPOSITORY}: {error}") from error


@functools.cache
def is_available(device: torch.device) -> bool:
    """Whether the kernel runs on `device` and loads promptly. A machine that could not run it never asks the hub."""
    if f"{REPOSITORY}=" not in os.environ.get("LOCAL_KERNELS", ""):
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (9, 0):
            return False
        if not all(importlib.util.find_spec(module) for module in ("cutlass", "tvm_ffi")):
            return False
    try:
        return _download().exception(timeout=WAIT_SECONDS) is None
    except TimeoutError:
        return False


def _is_plain(weights: ExpertWeights) -> bool:
    return isinstance(weights.down, Tensor) and isinstance(weights.gate_up, Tensor) and not any(weights[2:])


def suits(x: Tensor, weights: ExpertWeights) -> bool:
    aligned = all(width % 64 == 0 for width in weights.down.shape[1:])
    return len(x) >= MIN_TOKENS and x.dtype == weights.down.dtype == torch.bfloat16 and aligned and _is_plain(weights)


def experts(x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
    if not _is_plain(weights):
        raise ValueError(
            "experts_implementation='sonicmoe' takes neither quantised experts nor LoRA on them: use 'auto'."
        )
    kernel, gate_up, down = load(), stored(weights.gate_up), stored(weights.down)
    tokens = torch.arange(len(x), dtype=torch.int32, device=x.device).repeat_interleave(routing.ids.shape[1])
    # It takes flat (token, expert, weight) triples, drops ids of E and above, and wants the expert axis last.
    out, _ = kernel.moe_general_routing_inputs(
        x,
        routing.weights.flatten().to(x.dtype),
        tokens,
        routing.ids.flatten().int(),
        gate_up.permute(1, 2, 0),
        None,
        down.permute(1, 2, 0),
        None,
        E=len(down),
        activation_type=kernel.enums.ActivationType.SWIGLU,
        is_inference_mode_enabled=not torch.is_grad_enabled(),
        concat_layout=True,
        stream_id=None,
    )
    return out
