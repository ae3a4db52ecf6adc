"""Choosing and loading the model that a command runs."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import typer
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig

from keenvl.integrations.families import family_names, model_classes

SMALL_MODEL, LARGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct", "baidu/ERNIE-4.5-VL-28B-A3B-PT"
LARGE_MODEL_BYTES = 64 * 2**30


def _finite(gib: float | None) -> float | None:
    if gib is not None and not math.isfinite(gib * 2**30):
        raise typer.BadParameter(f"{gib} is not an amount of memory.")
    return gib


ModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="ID_OR_FOLDER",
        help=f"By default {SMALL_MODEL}, or {LARGE_MODEL} on a GPU with 64 GiB free.",
        show_default=False,
    ),
]
Quantize = Annotated[Literal["int8", "nf4", "fp4"] | None, typer.Option(help="Quantise the decoder while loading.")]
GpuMemory = Annotated[
    float | None, typer.Option(min=0, callback=_finite, metavar="GIB", help="The most memory to use on each GPU.")
]
QUANTIZATIONS = {
    "int8": BitsAndBytesConfig(load_in_8bit=True),
    **{
        kind: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=True)
        for kind in ("nf4", "fp4")
    },
}


def default_model() -> str:
    roomy = torch.cuda.is_available() and torch.cuda.mem_get_info()[0] >= LARGE_MODEL_BYTES
    name = LARGE_MODEL if roomy else SMALL_MODEL
    typer.echo(f"Using {name}", err=True)
    return name


def load_config(name: str) -> Any:
    path = Path(name)
    is_local = path.is_absolute() or name.startswith(".") or path.exists()
    if is_local and not (path / "config.json").is_file():
        if (path / "adapter_config.json").is_file():
            raise ValueError(f"{name} is an adapter. Merge it into its model first, with PEFT's merge_and_unload().")
        raise FileNotFoundError(f"{name} is not a folder with a config.json.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (StrictDataclassError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"The config.json of {name} has a wrong or missing value: {error}") from error
    except OSError as error:
        if is_local:
            raise
        raise OSError(f"There is no folder {name}, and loading it from the Hub failed: {error}") from error
    if type(config) not in model_classes():
        raise ValueError(f"{name} is a {config.model_type} model. keenvl has {family_names()}.")
    return config


def load_model(name: str, config: Any, quantize: str | None = None, gpu_memory: float | None = None) -> Any:
    options: dict[str, Any] = {}
    if quantize is not None:
        options["quantization_config"] = QUANTIZATIONS[quantize]
    if torch.cuda.is_available():
        options["device_map"] = "auto"
        if gpu_memory is not None:
            options["max_memory"] = dict.fromkeys(range(torch.cuda.device_count()), int(gpu_memory * 2**30))
        if torch.distributed.is_torchelastic_launched():  # each rank has a whole model on a GPU of its own
            torch.cuda.set_device(gpu := int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            options["max_memory"] = {gpu: options.get("max_memory", {}).get(gpu, torch.cuda.mem_get_info(gpu)[0])}
    elif gpu_memory is not None:
        raise ValueError("--gpu-memory was given, and there is no GPU.")
    return AutoModelForImageTextToText.from_pretrained(name, config=config, **options)
