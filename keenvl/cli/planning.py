"""The table that `keenvl plan` shows."""

import math

import torch
from rich.table import Table

from keenvl.integrations.families import model_classes
from keenvl.loading import QUANTIZATIONS, load_config
from keenvl.modeling.checkpoint.placement import GIB, Footprint, free_bytes, gib, plan
from keenvl.modeling.checkpoint.quantizer import PackingConfig, packing_config


def _describe(footprint: Footprint, budgets: list[int]) -> str:
    if not budgets:
        return "in the memory that MPS shares with the CPU" if torch.backends.mps.is_available() else "on the CPU"
    placement, gpus = plan(footprint, budgets, math.inf), len(budgets)
    if placement.kind == "resident":
        return "all on the GPU" if gpus == 1 else f"all on the GPUs, {gib(footprint.total / gpus)} on each"
    if placement.kind == "layers":
        return "whole layers offloaded, which is very slow"
    cached = f"{placement.slots} of {footprint.expert_count} text experts a layer cached on the GPU"
    return f"{gib(footprint.experts)} of experts on the host; {cached}"


def plan_table(model: str, gpu_memory: float | None, gpus: int) -> Table:
    """For `gpus` GPUs of `gpu_memory` GiB each, or without a size, for those at hand."""
    config = load_config(model)
    if gpu_memory is None:
        budgets = [free_bytes(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    else:
        budgets = [int(gpu_memory * GIB)] * gpus
    choices = {"bf16": None} | {name: packing_config(settings) for name, settings in QUANTIZATIONS.items()}
    if stored := getattr(config, "quantization_config", None):
        if stored.get("quant_method") != "keenvl":
            raise ValueError(f"{model} is quantised with {stored.get('quant_method')}, which keenvl does not load.")
        choices = {stored["weights"]: PackingConfig(**stored)}

    table = Table("precision", "weights", "of which experts", "to run", "placement", box=None, pad_edge=False)
    for name, settings in choices.items():
        footprint = model_classes()[type(config)].footprint(config, torch.bfloat16, settings)
        sizes = footprint.total, footprint.experts, footprint.total + footprint.working
        table.add_row(name, *map(gib, sizes), _describe(footprint, budgets))
    return table
