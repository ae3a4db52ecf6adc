"""Which of the towers' layers a LoRA reaches.

Some towers name their layers as the decoder does. A new adapter on `q_proj` is meant for the decoder, so its config
gets an exclusion, which transformers' class follows too. A stored adapter that has weights there gets those layers.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from keenvl.modeling.watch import adapter_layers

_OURS = "|(?#the towers)"  # in `exclude_modules`, after the user's own part


def _ending(names: Iterable[str]) -> str:
    """Matches as a list of PEFT's targets does."""
    return rf"(.*\.)?({'|'.join(map(re.escape, sorted(names)))})"


def _linear_layers(model: nn.Module, part: nn.Module) -> list[str]:
    """Each by the name that it has without adapters."""
    inside = set(part.modules())
    names = [name for name, module in model.named_modules() if module in inside and isinstance(module, nn.Linear)]
    return [name.removesuffix(".base_layer") for name in names if ".lora_" not in name]


def keep_off_towers(model: Any, config: Any) -> None:
    """Narrow the `config` of a LoRA that PEFT is about to add."""
    backbone = model.model
    in_decoder = _linear_layers(model, backbone.decoder)
    if isinstance(config.target_modules, str) and config.target_modules.lower() == "all-linear":
        config.target_modules = {
            name.rpartition(".")[2] for name in in_decoder if not name.endswith((".router.proj", ".shared_expert_gate"))
        }
    if not config.target_modules or isinstance(config.target_modules, str):
        return
    shared = {it for it in config.target_modules if any(f".{name}".endswith(f".{it}") for name in in_decoder)}
    towers = [name for name, _ in backbone.named_children() if name != backbone.decoder_name]
    ours = rf"{_ending(towers)}\.{_ending(shared)}"
    if others := set(config.target_modules) - shared:
        ours = f"(?!{_ending(others)}$){ours}"
    own = config.exclude_modules or "$^"
    own = own.partition(_OURS)[0] if isinstance(own, str) else _ending(own)
    # A tower's matrix may lie inside the module that has the decoder's name for it.
    layers = [name.removesuffix(".linear") for tower in backbone.towers for name in _linear_layers(model, tower)]
    if shared and any(re.fullmatch(ours, name) and not re.fullmatch(own, name) for name in layers):
        config.exclude_modules = own + _OURS + ours


def adapt_towers_for(model: Any, adapter: str, weights: Iterable[str], config: Any = None) -> bool:
    """Add the layers that `keep_off_towers` left out and that a stored adapter has `weights` for. True if any."""
    config = config or model.peft_config[adapter]
    own, _, ours = str(getattr(config, "exclude_modules", None)).partition(_OURS)
    stored = {name.partition(".lora_")[0].removeprefix("base_model.model.") for name in weights if ".lora_" in name}
    if not (layers := {name for name in stored if ours and re.fullmatch(ours, name)}):
        return False
    from peft import inject_adapter_in_model

    config.exclude_modules = None if own == "$^" else own
    part = copy.copy(config)
    part.target_modules, part.exclude_modules, part.rank_pattern, part.alpha_pattern = layers, None, {}, {}
    part.target_parameters = part.modules_to_save = part.trainable_token_indices = None
    part.layers_to_transform = part.layers_pattern = part.layer_replication = None
    for field in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, field).items()
        wanted = {key: value for key, value in patterns if any(re.fullmatch(rf"(.*\.)?({key})", it) for it in layers)}
        setattr(part, field, wanted)

    # PEFT freezes and switches all that it is given, so it is given the towers alone, under their full names.
    backbone = model.model
    towers = nn.ModuleDict({name: it for name, it in backbone.named_children() if it is not backbone.decoder})
    trainable = {weight: weight.requires_grad for weight in towers.parameters()}
    like: Any = next(it for it in backbone.decoder.modules() if adapter in getattr(it, "lora_A", ()))
    choices = {layer: layer.active_adapters for layer in adapter_layers(towers)}
    inject_adapter_in_model(part, nn.ModuleDict({"model": towers}), adapter)
    for layer in adapter_layers(towers):
        layer.set_adapter(choices.get(layer, like.active_adapters))
    factor = like.lora_A[adapter].weight
    for weight in towers.parameters():
        weight.requires_grad = trainable.get(weight, factor.requires_grad)
        if weight not in trainable and not factor.is_meta:
            weight.data = weight.data.to(factor.dtype)
    return True
