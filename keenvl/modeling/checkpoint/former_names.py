"""Reading the state dicts and adapters of the first release, whose towers had names of their own."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from keenvl.modeling.checkpoint.layout import alternatives


def current_names(backbone: Any, name: str) -> list[str]:
    """Of a module or a tensor, or of the end of such a name. A matrix that was fused has several."""
    for former, current in backbone.former_names.items():
        name = re.sub(rf"(?<![^.]){re.escape(former)}(?![^.])", current, name)
    return alternatives(name)


def with_current_names(backbone: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are renamed are read, with `[...]`. The others are left as they are."""
    result = {}
    for name, tensor in tensors.items():
        if (names := current_names(backbone, name)) == [name]:
            result[name] = tensor
            continue
        tensor = tensor[...]
        if name.endswith("patch_embed.weight"):  # it was a matrix, whatever it is now
            first = next(it for it in backbone.modules() if isinstance(it, nn.Conv2d | nn.Conv3d | nn.Linear))
            tensor = tensor.reshape(len(tensor), *first.weight.shape[1:])
        # The parts of a fused layer share its LoRA's first factor, and divide the second as they do the weight.
        parts = [tensor.clone() for _ in names] if ".lora_A." in name else tensor.chunk(len(names))
        result |= zip(names, parts, strict=True)
    return result


def current_adapter_settings(backbone: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a PEFT config that name a tower's layers as the first release did, with today's names."""
    changes: dict[str, Any] = {}
    for field in ("target_parameters", "modules_to_save"):
        former = list(settings.get(field) or ())
        if (current := [new for name in former for new in current_names(backbone, name)]) != former:
            changes[field] = current
    for field in ("rank_pattern", "alpha_pattern"):
        patterns = settings.get(field) or {}
        followed: dict[str, int] = {}
        for name in settings["target_parameters"] if "target_parameters" in changes else ():
            if matched := [pattern for pattern in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name)]:
                followed |= dict.fromkeys(current_names(backbone, name), patterns[matched[0]])
        if followed:
            changes[field] = followed | {key: value for key, value in patterns.items() if key not in followed}
    return changes
