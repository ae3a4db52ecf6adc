"""The table that `keenvl plan` shows."""

import math
from typing import Any

import torch
from rich.table import Table

from keenvl.integrations.families import model_classes
from keenvl.loading import QUANTIZATIONS, load_config
from keenvl.modeling.checkpoint.placement import GIB, Footprint, free_bytes, gib, plan
from keenvl.modeling.checkpoint.prequantised import (
    estimate,
    foreign_format,
    safetensors_files,
    survey,
    with_quantisation,
)
from keenvl.modeling.checkpoint.quantizer import PackingConfig, packing_config
from keenvl.modeling.checkpoint.reading import open_tensors
from keenvl.quantization.format import WeightFormat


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


def _as_held(name: str, model: Any, format: WeightFormat) -> dict[str, PackingConfig | None]:
    """From the tensors' shapes if they are at hand, and else from the config."""
    try:
        tensors = open_tensors(safetensors_files(name, local_files_only=True), weights_only=True)
    except OSError:  # some are not downloaded yet
        tensors = {}
    if tensors:
        return {format.method: survey(model, format, tensors, name, {})[0]}
    return {f"{format.method} (estimated)": estimate(model, format)}


def plan_table(model: str, gpu_memory: float | None, gpus: int) -> Table:
    """For `gpus` GPUs of `gpu_memory` GiB each, or without a size, for those at hand."""
    config = load_config(model)
    if gpu_memory is None:
        budgets = [free_bytes(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    else:
        budgets = [int(gpu_memory * GIB)] * gpus
    choices = {"bf16": None} | {name: packing_config(settings) for name, settings in QUANTIZATIONS.items()}
    model_class = model_classes()[type(config)]
    if (format := foreign_format(config, model)) is not None:
        config = with_quantisation(config, None)
        choices = _as_held(model, model_class.without_weights(config, torch.bfloat16), format)
    elif stored := getattr(config, "quantization_config", None):
        choices = {stored["weights"]: PackingConfig(**stored)}

    table = Table("precision", "weights", "of which experts", "to run", "placement", box=None, pad_edge=False)
    for name, settings in choices.items():
        footprint = model_class.footprint(config, torch.bfloat16, settings)
        sizes = footprint.total, footprint.experts, footprint.total + footprint.working
        table.add_row(name, *map(gib, sizes), _describe(footprint, budgets))
    return table
