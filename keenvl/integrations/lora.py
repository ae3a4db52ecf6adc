"""LoRA with PEFT: the default targets, and a config that reaches the experts."""

import re
from typing import Any, Literal

from keenvl.integrations.ours import is_our_model
from keenvl.integrations.quantised_adapters import refusal
from keenvl.modeling.layers.experts import Experts
from keenvl.modeling.vision.tower import TowerLinear

# The decoder's linear layers and no tower's, under our classes and transformers' alike.
DECODER_LINEARS = (
    r"(.*\.)?(language|text)_model\.layers\.\d+\.(self_attn\.[qkvo]_proj|linear_attn\.(in_proj_(qkv|z|b|a)|out_proj)"
    r"|mlp\.(shared_experts?\.)?(gate|up|down)_proj)"
)
_GROUPS = {True: "", "text": "text_moe.", "vision": "vision_moe."}


def default_targets() -> dict[str, Any]:
    """PEFT's process-wide table of the modules that `LoraConfig()` adapts, by model type."""
    try:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    except ImportError:  # a bundle runs without PEFT
        return {}
    return TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING


def _expert_targets(model: Any, experts: bool | str) -> list[str]:
    if experts is False:
        return []
    if experts not in _GROUPS:
        raise ValueError(f"experts must be True, False, 'text' or 'vision', not {experts!r}.")
    has_modalities = model.model.decoder.spec.has_vision_experts
    if experts == "vision" and not has_modalities:
        raise ValueError("This model has no separate vision experts.")
    if not any(isinstance(module, Experts) for module in model.modules()):
        return []
    return [f"{_GROUPS[experts] if has_modalities else ''}experts.{matrix}" for matrix in ("gate_up_proj", "down_proj")]


def lora_config(
    model: Any,
    r: int = 16,
    *,
    experts: bool | Literal["text", "vision"] = True,
    vision: bool = False,
    projector: bool = False,
    **options: Any,
) -> Any:
    """A plain `LoraConfig` for the decoder's attention and MLPs. Routers are never adapted.

    Args:
        model: A keenvl model.
        r: The rank. `lora_alpha` defaults to the same, which is a scale of 1.
        experts: Also adapt the routed experts, if the model has any: all, or one of ERNIE's two groups.
        vision: Also adapt the tower's blocks.
        projector: Also adapt the layers between the tower and the decoder.
        **options: Other arguments of `LoraConfig`. `target_modules` replaces the choice of linear layers.
    """
    from peft import LoraConfig

    if not is_our_model(model):
        raise TypeError(f"lora_config takes a keenvl model, not {type(model).__module__}.{type(model).__name__}.")
    parameters = _expert_targets(model, experts)
    # By parameter, which leaves `target_modules` to the caller.
    for name, module in model.named_modules():
        is_block = re.search(r"\.(blocks|layers)\.\d+\.", name)
        if isinstance(module, TowerLinear) and (vision if is_block else projector and "patch_embed" not in name):
            parameters.append(f"{name}.weight")
    if parameters and (options.get("lora_dropout") or options.get("use_dora")):
        raise ValueError(
            "PEFT has neither dropout nor DoRA for experts, the tower or the projector. "
            "Leave them out, or pass experts=False."
        )
    defaults = {"lora_alpha": r, "target_modules": DECODER_LINEARS, "target_parameters": parameters or None}
    config = LoraConfig(r=r, **defaults | options)
    if config.use_dora and getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(refusal(config))
    return config
