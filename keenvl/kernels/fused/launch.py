"""Launching kernels within a device's limits."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# The releases whose source shows that a compiled kernel is built and called as `_Compilers` and `launch` do it.
CHECKED_RELEASES = ("3.6.", "3.7.", "3.8.")
_uses_internals = triton.__version__.startswith(CHECKED_RELEASES)


class Limits(NamedTuple):
    processors: int
    shared_bytes: int
    overlaps: bool  # a kernel may start while the one before it ends (programmatic dependent launch)


@functools.cache
def limits(device: torch.device) -> Limits:
    if device.type != "cuda":  # Triton's interpreter, with the least shared memory of any supported card
        return Limits(processors=8, shared_bytes=99 * 1024, overlaps=False)
    properties: Any = torch.cuda.get_device_properties(device)
    return Limits(properties.multi_processor_count, properties.shared_memory_per_block_optin, properties.major >= 9)


def stages_that_fit(device: torch.device, stage_bytes: int, most: int, other_bytes: int = 0) -> int:
    """The deepest load pipeline that shared memory holds."""
    return max(1, min(most, (limits(device).shared_bytes - other_bytes) // stage_bytes))


def with_dense_rows(x: Tensor) -> Tensor:
    """`x`, copied unless its last axis is contiguous. A user's hook can hand a kernel any layout."""
    return x if x.stride(-1) == 1 else x.contiguous()


def with_dense_heads(x: Tensor) -> Tensor:
    """The same for the last two axes of [..., heads, D]."""
    return x if x.stride()[-2:] == (x.shape[-1], 1) else x.contiguous()


_warmed: ContextVar[list[Any] | None] = ContextVar("warmed", default=None)
# Triton 3.6 loads every launcher as a C module of one name, so two threads that load at once can get each other's.
_loading = threading.RLock()


def is_warming_up() -> bool:
    return _warmed.get() is not None


def start_compiler() -> None:
    """Triton first hashes itself and builds its driver. Each takes half a second, without Python's lock."""

    def load_driver() -> object:
        with _loading:
            return triton.runtime.driver.active

    if _uses_internals and torch.cuda.is_initialized():
        pool = ThreadPoolExecutor(2, "keenvl-compiler")  # which drops an error, for the first kernel to raise again
        with contextlib.suppress(RuntimeError):  # pools take no work once the main thread has ended
            pool.submit(triton.runtime.cache.triton_key)
            pool.submit(load_driver)
        pool.shutdown(wait=False)


class _Compilers(ThreadPoolExecutor):
    """Each also builds its kernel's launcher, which takes as long as compiling did, and needs no lock of Python's."""

    def submit(self, compile_kernel: Any, /) -> Any:  # type: ignore[override]
        def compile_and_build() -> Any:
            kernel = compile_kernel()
            # Only to fill Triton's cache on disk. The result may be another's.
            triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return super().submit(compile_and_build)


@contextlib.contextmanager
def warm_up(device: torch.device) -> Iterator[None]:
    """Within this, kernels are compiled on all cores and not run, so their outputs hold rubbish."""
    kernels: list[Any] = []
    token = _warmed.set(kernels)
    try:
        with _loading, torch.cuda.device(device):
            if _uses_internals:
                with _Compilers(2 * (os.cpu_count() or 1)) as pool, triton.AsyncCompileMode(pool):
                    yield
            else:  # one by one
                yield
            for kernel in {kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels}:
                kernel[1, 1, 1]  # indexing loads it
    finally:
        _warmed.reset(token)


# Triton takes as long to find a compiled kernel as to launch it, and prefill and training wait on the host.
_compiled: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}
_MOST_REMEMBERED = 4096
_PLAIN = int, float, str, tuple, type(None)  # asking whether these are tensors is slow


def launch(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument; Triton itself would use the current device."""
    index, warmed = arguments[0].get_device(), _warmed.get()  # -1 in Triton's interpreter
    if index >= 0 and index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            return launch(kernel, grid, *arguments, **options)

    # The key holds all that Triton could specialise on: each number, and each tensor's type and alignment.
    traits = [it if isinstance(it, _PLAIN) else (it.dtype, it.data_ptr() & 15) for it in arguments]
    key = id(kernel), index, *traits, *options.items()
    if warmed is None and (known := _compiled.get(key)):
        compiled, constants = known
        stream, no_hooks = torch._C._cuda_getCurrentRawStream(index), (None, None, None)
        handles = stream, compiled.function, compiled.packed_metadata
        return compiled.run(*(*grid, 1, 1)[:3], *handles, *no_hooks, *arguments, *constants)

    if "OVERLAP" in kernel.arg_names:
        options["OVERLAP"] = limits(arguments[0].device).overlaps
        if options["OVERLAP"]:
            options["launch_pdl"] = True
    with _loading:
        run = kernel[grid] if warmed is None else functools.partial(kernel.warmup, grid=grid)
        # Triton builds its checks of overflow even where it then drops them, which takes a fifth of its Python's time.
        compiled = run(*arguments, **options, sanitize_overflow=triton.knobs.runtime.debug)
    if warmed is not None:
        warmed.append(compiled)
    elif index >= 0 and _uses_internals:
        if len(_compiled) >= _MOST_REMEMBERED:
            _compiled.clear()
        _compiled[key] = compiled, [options[name] for name in kernel.arg_names[len(arguments) :]]


# Triton's own versions of these two are wrapped for use inside kernels, which makes them slow on the host.


def blocks_of(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The smallest that is at least `size`."""
    return 1 << (size - 1).bit_length()


def dot_width(width: int) -> int:
    """The tile size that covers `width` and that `tl.dot` accepts."""
    return max(16, power_of_two(width))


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


@triton.jit
def take_turn(OVERLAP: tl.constexpr):
    """For a kernel with nothing to fetch early. Only its launch overlaps with the kernel before."""
    await_previous(OVERLAP)
    release_next(OVERLAP)
