"""The server as a process: its settings, its signals and uvicorn."""

import contextlib
import ctypes
import gc
import platform
import signal
import sys
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI

from keenvl.engine.api import Engine

_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's usual 60, or it may reuse a connection as that closes
# The engine's thread gives up Python's lock with each kernel that it queues, and by default waits up to 5 ms to get it
# back from a thread that is busy with a request.
_SWITCH_SECONDS = 0.0005
_THREADS_A_PICTURE = 2
# glibc gives a picture's buffers back to the system, and faulting them in again takes a third of preprocessing. These
# are `mallopt`'s M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_MALLOC_BYTES = {-1: 2**28, -2: 2**26, -3: 2**25}


def tune(device: torch.device) -> None:
    """Settings of the whole process, which a library would leave alone."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    if device.type != "cpu":  # each worker would start a thread for every core, and these spin while they wait
        torch.set_num_threads(min(_THREADS_A_PICTURE, torch.get_num_threads()))
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC_BYTES.items():
            ctypes.CDLL(None).mallopt(option, size)
    gc.collect()
    gc.freeze()  # a full collection of PyTorch's and transformers' objects would pause every stream
    with contextlib.suppress(ImportError, ValueError, OSError):  # each connection is an open file
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def http_server(app: FastAPI, host: str, port: int, log_level: str = "info") -> uvicorn.Server:
    config = uvicorn.Config(app, host, port, ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS, log_level=log_level)
    return uvicorn.Server(config)


def follow(model: Any) -> None:
    """On a split model's other ranks. They outlast a signal, so that rank 0 can finish its answers."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    Engine(model).close()


def stop_with(server: uvicorn.Server, engine: Engine) -> None:
    """A server that has lost a rank ends, so that whatever started the ranks can start them again."""

    async def look() -> None:
        server.should_exit |= engine.has_stopped

    server.config.callback_notify, server.config.timeout_notify = look, 0


def run_until_signal(server: uvicorn.Server) -> None:
    """SIGTERM or Ctrl-C closes the port, and this returns when the requests that were in have their answers."""
    # uvicorn then raises the signal again, for the handler that it found.
    before = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        server.run()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
