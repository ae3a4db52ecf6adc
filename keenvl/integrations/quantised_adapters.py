"""Which of PEFT's methods work over quantised weights.

A packed layer's `weight` holds bytes. A method that takes its values, shape or dtype from there fails obscurely or,
where it only casts to that dtype, gives wrong numbers.
"""

from typing import Any

from keenvl.modeling.checkpoint.quantizer import packings_of

# These only call the layer that they wrap. A method that is not listed is refused, so that a new one cannot be wrong.
METHODS = frozenset(
    {"ADALORA", "BEFT", "BOFT", "C3A", "FOURIERFT", "GRALORA", "IA3", "LILY", "LORA", "MISS", "OFT", "POLY", "PVERA"}
    | {"RANDLORA", "ROAD", "VBLORA", "VERA", "WAVEFT"}
)
_LORA_INITS = (True, False, "gaussian", "eva", "nora")
_LORA_VARIANTS = {"use_dora": "DoRA", "use_bdlora": "BD-LoRA", "velora_config": "VeLoRA", "kasa_config": "KaSA"}


def refusal(config: Any, feedforward: bool = False) -> str | None:
    """Why an adapter cannot go on a packed layer, if it cannot. `feedforward` is IA3's word for a layer."""
    method, init = config.peft_type.value, getattr(config, "init_lora_weights", True)
    variant = next((option for option in _LORA_VARIANTS if getattr(config, option, None)), None)
    if method not in METHODS:
        what, remedy = method, "Use LoRA"
    elif variant is not None:
        what, remedy = _LORA_VARIANTS[variant], f"Leave out {variant}"
    elif method == "LORA" and (init.lower() if isinstance(init, str) else init) not in _LORA_INITS:
        what, remedy = f"init_lora_weights={init!r}", "Leave it out"
    elif method == "MISS" and config.init_weights == "bat":
        what, remedy = "init_weights='bat'", "Leave it out"
    elif feedforward:
        what, remedy = "IA3 on feedforward_modules", "Leave them out"
    else:
        return None
    return f"{what} does not work over quantised weights. {remedy}, or do not quantise."


def check_packed_targets(tuner: Any, model: Any, config: Any) -> None:
    """Raise if `config` puts an adapter that needs float weights on a packed layer."""
    is_ia3 = config.peft_type == "IA3"
    if refusal(config, feedforward=is_ia3) is None:
        return
    parameters = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    for path in packings_of(model):
        if model.get_parameter(path).is_floating_point():
            continue
        parameter = path.replace(".base_layer", "")  # an earlier adapter may wrap it
        layer = parameter.rpartition(".")[0]
        is_target = f".{parameter}".endswith(parameters) or tuner._check_target_module_exists(config, layer)
        if is_target and (reason := refusal(config, is_ia3 and tuner._check_target_module_feedforward(config, layer))):
            raise ValueError(reason)
