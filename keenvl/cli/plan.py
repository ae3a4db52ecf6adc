"""`keenvl plan`."""

import math
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.table import Table

from keenvl.cli.loading import QUANTIZATIONS, GpuMemory, load_config
from keenvl.integrations.families import model_classes
from keenvl.modeling.checkpoint.placement import GIB, Footprint, Placement, free_bytes, gib
from keenvl.modeling.checkpoint.placement import plan as place
from keenvl.modeling.checkpoint.quantizer import PackingConfig, packing_config


def _describe(placement: Placement, footprint: Footprint, gpus: int) -> str:
    if placement.kind == "resident":
        return "all on the GPU" if gpus == 1 else f"all on the GPUs, {gib(footprint.total / gpus)} on each"
    if placement.kind == "layers":
        return "whole layers offloaded, which is very slow"
    cached = f"{placement.slots} of {footprint.expert_count} text experts a layer cached on the GPU"
    return f"{gib(footprint.experts)} of experts on the host; {cached}"


def plan(
    model: Annotated[str, typer.Argument(help="A checkpoint's folder, or its name on the Hub.")],
    gpu_memory: GpuMemory = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="How many GPUs of --gpu-memory each. By default 1.")] = None,
) -> None:
    """Show what each precision needs and what would be offloaded. Reads only the config."""
    if gpus is not None and gpu_memory is None:
        raise typer.BadParameter("it needs --gpu-memory, the size of each GPU.", param_hint="'--gpus'")
    config = load_config(model)
    if gpu_memory is None:
        budgets = [free_bytes(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    else:
        budgets = [int(gpu_memory * GIB)] * (gpus or 1)
    choices = {"bf16": None} | {name: packing_config(settings) for name, settings in QUANTIZATIONS.items()}
    if stored := getattr(config, "quantization_config", None):
        if stored.get("quant_method") != "keenvl":
            raise ValueError(f"{model} is quantised with {stored.get('quant_method')}, which keenvl does not load.")
        choices = {stored["weights"]: PackingConfig(**stored)}

    table = Table("precision", "weights", "of which experts", "to run", "placement", box=None, pad_edge=False)
    for name, settings in choices.items():
        footprint = model_classes()[type(config)].footprint(config, torch.bfloat16, settings)
        where = _describe(place(footprint, budgets, math.inf), footprint, len(budgets)) if budgets else "on the CPU"
        table.add_row(name, *map(gib, (footprint.total, footprint.experts, footprint.total + footprint.working)), where)
    Console(width=140).print(table)
