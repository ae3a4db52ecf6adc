"""The options that several commands share."""

import math
from typing import Annotated, Literal

import typer

SMALL_MODEL, LARGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct", "baidu/ERNIE-4.5-VL-28B-A3B-PT"
LARGE_MODEL_GIB = 64


def default_model() -> str:
    import torch

    roomy = torch.cuda.is_available() and torch.cuda.mem_get_info()[0] >= LARGE_MODEL_GIB * 2**30
    name = LARGE_MODEL if roomy else SMALL_MODEL
    typer.echo(f"Using {name}", err=True)
    return name


def _finite(gib: float | None) -> float | None:
    if gib is not None and not math.isfinite(gib * 2**30):
        raise typer.BadParameter(f"{gib} is not an amount of memory.")
    return gib


ModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="ID_OR_FOLDER",
        help=f"By default {SMALL_MODEL}, or {LARGE_MODEL} on a GPU with {LARGE_MODEL_GIB} GiB free.",
        show_default=False,
    ),
]
Adapter = Annotated[
    str | None,
    typer.Option(metavar="ID_OR_FOLDER", help="A PEFT adapter, run unmerged. --model then defaults to its base model."),
]
Quantize = Annotated[Literal["int8", "nf4", "fp4"] | None, typer.Option(help="Quantise the decoder while loading.")]
KvCacheDtype = Annotated[Literal["int8"] | None, typer.Option(help="Keep the KV cache in 8 bits, which halves it.")]
GpuMemory = Annotated[
    float | None, typer.Option(min=0, callback=_finite, metavar="GIB", help="The most memory to use on each GPU.")
]
