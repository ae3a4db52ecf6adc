"""Launching kernels within a device's limits."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class Limits(NamedTuple):
    processors: int
    shared_bytes: int
    overlaps: bool  # a kernel may start while the one before it ends (programmatic dependent launch)


@functools.cache
def limits(device: torch.device) -> Limits:
    if device.type != "cuda":  # Triton's interpreter
        return Limits(processors=8, shared_bytes=100 * 1024, overlaps=False)
    properties = torch.cuda.get_device_properties(device)
    return Limits(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major >= 9)


def stages_that_fit(device: torch.device, stage_bytes: int, most: int, other_bytes: int = 0) -> int:
    """The deepest load pipeline that shared memory holds."""
    return max(1, min(most, (limits(device).shared_bytes - other_bytes) // stage_bytes))


def launch(kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *arguments: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument; Triton itself would use the current device."""
    if "OVERLAP" in kernel.arg_names:
        options["OVERLAP"] = limits(first.device).overlaps
        if options["OVERLAP"]:
            options["launch_pdl"] = True
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        kernel[grid](first, *arguments, **options)


def dot_width(width: int) -> int:
    """The tile size that covers `width` and that `tl.dot` accepts."""
    return max(16, triton.next_power_of_2(width))


@triton.jit
def release_next(OVERLAP: tl.constexpr):
    """Let the next kernel start and fetch its weights, which do not depend on this one."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_previous(OVERLAP: tl.constexpr):
    """A kernel that takes OVERLAP must pass this before it reads an activation or writes anything."""
    if OVERLAP:
        gdc_wait()
