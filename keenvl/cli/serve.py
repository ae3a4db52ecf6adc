"""`keenvl serve`."""

import os
import socket
from contextlib import closing
from importlib.util import find_spec
from typing import Annotated, Literal

import typer

from keenvl.cli.options import GpuMemory, KvCacheDtype, ModelOption, Quantize, default_model

_NEEDED = "fastapi", "llguidance", "prometheus_client", "uvicorn"
_KEY_VARIABLE = "KEENVL_API_KEY"


def _check_address(host: str, port: int) -> None:
    """The server itself finds out only after it has loaded the model."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise OSError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None


def _named_adapters(given: list[str], model: str) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for name, _, source in (pair.partition("=") for pair in given):
        if not (name and source):
            raise ValueError("--adapter takes NAME=DIR, where NAME is what a request gives as its model.")
        if name in (model, *adapters):
            raise ValueError(f"--adapter {name}={source}: another model has that name.")
        adapters[name] = source
    return adapters


def _count_ranks(expert_parallel: bool, adapters: list[str] | None, gpu_memory: float | None) -> int:
    ranks = int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if expert_parallel and ranks == 1:
        raise ValueError("--expert-parallel needs several ranks: torchrun --nproc-per-node N -m keenvl.cli serve ...")
    if ranks > 1 and (adapters or gpu_memory is not None):
        raise ValueError("Under torchrun the model is split, and then it takes neither --adapter nor --gpu-memory.")
    return ranks


def serve(
    model: ModelOption = None,
    host: Annotated[str, typer.Option(help="Set --api-key before you change this.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar=_KEY_VARIABLE, help="Clients must send it.")] = None,
    served_model_name: Annotated[str | None, typer.Option(help="What requests call the model.")] = None,
    adapter: Annotated[
        list[str] | None, typer.Option(metavar="NAME=DIR", help="A PEFT adapter, served as model NAME. Repeatable.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help='A web origin that may call, or "*". Repeatable.')
    ] = None,
    allow_files: Annotated[bool, typer.Option("--allow-files", help="Read local files that a request names.")] = False,
    allow_urls: Annotated[bool, typer.Option("--allow-urls", help="Fetch URLs that a request names.")] = False,
    max_requests: Annotated[int, typer.Option(min=1, help="Waiting and running; more get status 429.")] = 512,
    max_body_mib: Annotated[int, typer.Option(min=1, help="The largest request. The queue holds 8 times this.")] = 128,
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"] | None, typer.Option(help='"auto" is the checkpoint\'s.')
    ] = None,
    quantize: Quantize = None,
    kv_cache_dtype: KvCacheDtype = None,
    gpu_memory: GpuMemory = None,
    expert_parallel: Annotated[
        bool, typer.Option("--expert-parallel", help="Under torchrun, each rank holds whole experts.")
    ] = False,
) -> None:
    """Serve a model over the OpenAI API, to many clients at once. Under torchrun, it is split among the ranks."""
    if not all(map(find_spec, _NEEDED)):
        raise ImportError('Serving needs `pip install "keenvl[serve]"`.')
    api_key = os.environ.get(_KEY_VARIABLE) if api_key is None else api_key  # typer takes an empty one for unset
    if api_key is not None and not api_key.strip():
        raise ValueError("The API key is empty.")
    ranks = _count_ranks(expert_parallel, adapter, gpu_memory)
    if leads := ranks == 1 or os.environ["RANK"] == "0":
        _check_address(host, port)

    from transformers import DistributedConfig

    from keenvl.integrations.auto_processor import AutoProcessor
    from keenvl.loading import load_config, load_model, stopping_with_its_turn, with_named_adapters
    from keenvl.processing.media.limits import MediaLimits
    from keenvl.server import process
    from keenvl.server.app import create_app
    from keenvl.server.limits import Queue
    from keenvl.server.service import Service

    source = model or default_model()
    name = served_model_name or source
    adapters, config = _named_adapters(adapter or [], name), load_config(source)
    limits = MediaLimits(allow_files=allow_files, allow_urls=allow_urls)
    processor = AutoProcessor.from_pretrained(source, limits=limits)
    split = DistributedConfig(tp_size=ranks, ep_size=ranks if expert_parallel else 1) if ranks > 1 else None
    loaded = load_model(source, config, quantize, gpu_memory, dtype=dtype, kv_cache_dtype=kv_cache_dtype, split=split)
    if not leads:
        return process.follow(loaded)
    loaded = stopping_with_its_turn(loaded, processor)
    with closing(Service(loaded, processor, name, with_named_adapters(loaded, source, adapters))) as service:
        app = create_app(service, Queue(max_requests, max_body_mib * 2**20), api_key, cors_origin or ())
        process.prepare(loaded.device)
        server = process.http_server(app, host, port)
        if split is not None:
            process.stop_with(server, service.engine)
        process.run_until_signal(server)
        if split is not None and (failure := loaded.model.peers.failure):
            raise ConnectionError(failure)
