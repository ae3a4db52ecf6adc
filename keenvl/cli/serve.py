"""`keenvl serve`."""

import functools
import socket
from typing import Annotated

import typer

from keenvl.cli.options import GpuMemory, ModelOption, Quantize


def _check_address(host: str, port: int) -> None:
    """The server itself finds out only after it has loaded the model."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise OSError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None


def serve(
    model: ModelOption = None,
    host: Annotated[str, typer.Option(help="The server has no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    allow_files: Annotated[bool, typer.Option("--allow-files", help="Read local files that a request names.")] = False,
    allow_urls: Annotated[bool, typer.Option("--allow-urls", help="Fetch URLs that a request names.")] = False,
    quantize: Quantize = None,
    gpu_memory: GpuMemory = None,
) -> None:
    """Serve a model over the OpenAI API, with transformers' server."""
    from transformers.utils.import_utils import is_serve_available

    if not is_serve_available():
        raise ImportError('Serving needs `pip install "keenvl[serve]"`.')
    from keenvl.cli.loading import default_model, load_config, load_model
    from keenvl.integrations.auto_processor import AutoProcessor
    from keenvl.processing.media.limits import MediaLimits
    from keenvl.server.app import Loader, run_server

    _check_address(host, port)
    name = model or default_model()
    config = load_config(name)
    limits = MediaLimits(allow_files=allow_files, allow_urls=allow_urls)
    load = functools.partial(load_model, config=config, quantize=quantize, gpu_memory=gpu_memory)
    run_server(name, Loader(load, functools.partial(AutoProcessor.from_pretrained, limits=limits)), host, port)
