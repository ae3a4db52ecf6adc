"""Which of PEFT's methods work over quantised weights.

A packed layer's `weight` holds bytes. A method that takes its values, shape or dtype from there fails obscurely or,
where it only casts to that dtype, gives wrong numbers.
"""

from collections.abc import Iterable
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


def _named(names: Iterable[str], endings: Iterable[str] | None) -> list[str]:
    suffixes = tuple(f".{ending}" for ending in endings or ())
    return [name for name in names if f".{name}".endswith(suffixes)]


def check_packed_targets(tuner: Any, model: Any, config: Any, stored: Iterable[str] | None) -> None:
    """Raise if `config` needs the floats of a packed layer. The names of `stored` weights replace its own targets."""
    paths = [path for path in packings_of(model) if not model.get_parameter(path).is_floating_point()]
    packed = [path.replace(".base_layer", "") for path in paths]  # an earlier adapter may wrap them
    # Some methods, and `modules_to_save`, take a block whole.
    modules = dict.fromkeys(name[:at] for name in packed for at, letter in enumerate(name) if letter == ".")

    if copied := _named(modules, getattr(config, "modules_to_save", None)):
        raise ValueError(
            f"modules_to_save cannot train {copied[0]}, whose weights are quantised. "
            "Put an adapter on it, or name it in llm_int8_skip_modules."
        )

    for name in _named(packed, getattr(config, "target_parameters", None)):
        if name.endswith(".weight"):  # only experts are computed without PEFT's sum of weight and update
            raise ValueError(f"target_parameters cannot adapt the quantised {name}. Name its layer in target_modules.")
        if reason := refusal(config):
            raise ValueError(reason)

    is_ia3 = config.peft_type == "IA3"
    if not packed or refusal(config, feedforward=is_ia3) is None:
        return
    adapted = {name.rsplit(f".{tuner.prefix}", 1)[0].removeprefix("_orig_mod.") for name in stored or ()}
    for name in modules:
        is_target = tuner._check_target_module_exists(config, name) if stored is None else name in adapted
        if is_target and (reason := refusal(config, is_ia3 and tuner._check_target_module_feedforward(config, name))):
            raise ValueError(reason)
