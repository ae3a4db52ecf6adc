"""Working out, before the model is built, how a checkpoint that another library quantised will be held."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from keenvl.configuration.description import Unsupported
from keenvl.kernels.packing import Packing
from keenvl.modeling.checkpoint.layout import Layout, rename, store_by_expert
from keenvl.modeling.checkpoint.quantizer import METHOD, PackingConfig, packable
from keenvl.modeling.checkpoint.reading import best_fit
from keenvl.modeling.checkpoint.repacking import shared_packing, with_experts_as_stored
from keenvl.quantization.format import QuantisedWeight, UnreadFormat, WeightFormat
from keenvl.quantization.formats import format_for, open_weights


def _settings_in(config: PreTrainedConfig) -> dict[str, Any] | None:
    stored = getattr(config, "quantization_config", None) or getattr(config.text_config, "quantization_config", None)
    return stored if stored is None or isinstance(stored, dict) else stored.to_dict()


def _find(source: Any, name: str, hub: Mapping[str, Any]) -> str | None:
    return cached_file(
        source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False, **hub
    )


def foreign_format(config: PreTrainedConfig, source: Any, **hub: Any) -> WeightFormat | None:
    """That of the files in `source`. None for floats, and for what we quantised."""
    settings = _settings_in(config)
    if source is not None and not settings and (path := _find(source, "hf_quant_config.json", hub)):  # older ModelOpt
        try:
            return format_for(json.loads(Path(path).read_bytes()))
        except (UnreadFormat, json.JSONDecodeError) as reason:  # transformers' class would take the codes for weights
            raise ValueError(f"{path}: {reason}") from None
    if source is not None and settings and "packings" in settings and _find(source, CONFIG_NAME, hub):
        # A loaded model's config says how it holds the weights, and may be given with the files that they came from.
        stored = type(config).from_pretrained(source, **hub)
        if "packings" not in (_settings_in(stored) or {}):
            return foreign_format(stored, source, **hub)
    try:
        return format_for(settings) if settings and settings.get("quant_method") != METHOD else None
    except UnreadFormat as reason:
        raise Unsupported(str(reason)) from None


def with_quantisation(config: PreTrainedConfig, settings: PackingConfig | None) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for part in (config, config.text_config):
        vars(part).pop("quantization_config", None)
    if settings is not None:
        config.quantization_config = settings.to_dict()
    return config


def safetensors_files(source: Any, variant: str | None = None, **hub: Any) -> list[str]:
    """As `from_pretrained` will find them. Those of a name on the Hub are downloaded."""

    def find(name: str) -> str | None:
        stem, _, extension = name.rpartition(".")
        return _find(source, f"{stem}.{variant}.{extension}" if variant else name, hub)

    if (whole := find(SAFE_WEIGHTS_NAME)) is not None:
        return [whole]
    index = find(SAFE_WEIGHTS_INDEX_NAME)
    return [] if index is None else get_checkpoint_shard_files(str(source), index, **hub)[0]


@contextmanager
def _naming_faults(source: object) -> Iterator[None]:
    try:
        yield
    except UnreadFormat as reason:
        raise Unsupported(str(reason)) from None
    except ValueError as fault:
        raise ValueError(f"The tensors in {source} do not fit its quantization_config. {fault}") from None


def _check_weights(weights: Mapping[str, Any], parameters: Mapping[str, Tensor], layout: Layout) -> None:
    """A config names modules as the quantiser held them: under the model's names, with a linear layer an expert."""
    checks = {name: it.check for name, it in weights.items() if isinstance(it, QuantisedWeight) and it.check}
    if not checks:
        return
    modules = defaultdict(list)
    for name, parameter in parameters.items():
        for stored, held in zip(layout(name, parameter), cycle(store_by_expert(name, parameter))):
            modules[stored.name].append(held.name.removesuffix(".weight"))
    for name, check in checks.items():
        check(modules[name])


def survey(
    model: Any, format: WeightFormat, tensors: Mapping[str, Any], source: object, key_mapping: Mapping[str, str]
) -> tuple[PackingConfig, dict[str, Any]]:
    """For a float `model` without weights: how to pack it, and the tensors as a 16-bit checkpoint would have them."""
    with _naming_faults(source):
        weights = open_weights(format, tensors, model.dtype)

    renamed, parameters = {rename(name, key_mapping): weight for name, weight in weights.items()}, model.state_dict()
    layouts = [with_experts_as_stored(layout, renamed) for layout in model._layouts_to_read(is_packed=False)]
    fit = best_fit(layouts, parameters, model.all_tied_weights_keys, renamed)
    with _naming_faults(source):
        _check_weights(renamed, parameters, fit.layout)
    for name in fit.surplus:  # AutoGPTQ gave every layer a bias, of zeros if it had none
        is_idle = name.endswith(".bias") and isinstance(weights.get(f"{name[:-4]}weight"), QuantisedWeight)
        if is_idle and not weights[name][...].any():
            del weights[name]
    names = [name for name in packable(model) if name in fit.readable]
    packings = {name: shared_packing(name, parameters[name].shape, fit.layout, renamed) for name in names}
    return PackingConfig.of(format.method, {name: it for name, it in packings.items() if it is not None}), weights


def estimate(model: Any, format: WeightFormat) -> PackingConfig:
    """What `survey` would find, as far as the config tells."""
    parameters, packings = model.state_dict(), {}
    for name in packable(model):
        # A stack's matrices must agree. Its first and its last expert stand for all.
        layouts = [layout(name, parameters[name]) for layout in (*model.layouts, store_by_expert)]
        names = [[name, *(stored[at % len(stored)].name for stored in layouts)] for at in (0, 1, -2, -1)]
        fields, *others = (format.packing_of([it.removesuffix(".weight") for it in own]) for own in names)
        if fields is not None and all(other == fields for other in others):
            packings[name] = Packing(width=parameters[name].shape[-1], dtype=torch.bfloat16, **fields)
    return PackingConfig.of(format.method, packings)
