"""The server as a process: its settings, its signals and uvicorn."""

import contextlib
import gc
import signal
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI

from keenvl.engine.api import Engine
from keenvl.engine.host import take_over_process

_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's usual 60, or it may reuse a connection as that closes


def prepare(device: torch.device) -> None:
    gc.collect()  # or what loading left would be kept for good
    take_over_process(device)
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
