"""Holding the decoder's matrices packed, experts included, and telling transformers so."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from keenvl.configuration.description import Unsupported
from keenvl.kernels.packing import BYTE_KINDS, LEVELS, RUN, SCALES, Packing
from keenvl.modeling.layers.experts import Experts
from keenvl.modeling.layers.weights import PackedLinear, hold_packed, unpack_in_place
from keenvl.quantization.blockwise import KINDS, packing_for

METHOD = "keenvl"
_STORED_FIELDS = ("kind", "group", "scales", "zeros", "ordered")


class PackingConfig(QuantizationConfigMixin):
    """The `quantization_config` of a model whose weights are in our rows.

    In version 1, we quantised them all alike, to `weights`. In version 2, they came in the format `weights`, and
    `packings` lists the parameters that have each packing.
    """

    newest_version = 2

    def __init__(
        self,
        weights: str,
        double_quant: bool = False,
        skip_modules: Sequence[str] = (),
        format_version: int = 1,
        quant_method: str = METHOD,
        packings: Sequence[Mapping[str, Any]] = (),
        **unknown: Any,
    ) -> None:
        is_known = all(
            it["kind"] in LEVELS | BYTE_KINDS and it["scales"] in SCALES and not (it["group"] or 0) % RUN
            for it in packings
        )
        if unknown or not {1: weights in KINDS, 2: is_known}.get(format_version):
            raise ValueError(f"This checkpoint is {weights} in format {format_version}, and needs a newer keenvl.")
        self.quant_method, self.format_version, self.weights = quant_method, format_version, weights
        if format_version == 1:
            self.double_quant, self.skip_modules = double_quant, list(skip_modules)
        else:
            self.packings = list(packings)

    @classmethod
    def of(cls, source: str, packings: Mapping[str, Packing]) -> "PackingConfig":
        groups: dict[tuple[Any, ...], list[str]] = {}
        for name, packing in packings.items():
            groups.setdefault(attrgetter(*_STORED_FIELDS)(packing), []).append(name)
        listed = [dict(zip(_STORED_FIELDS, key, strict=True), parameters=names) for key, names in groups.items()]
        return cls(source, format_version=2, packings=listed)

    def packing(self, name: str, width: int, dtype: torch.dtype) -> Packing | None:
        """Of the parameter `name`, one of the decoder's matrices."""
        if self.format_version == 1:
            converts = should_convert_module(name.rpartition(".")[0], self.skip_modules)
            return packing_for(self.weights, self.double_quant, width, dtype) if converts else None
        entry = next((it for it in self.packings if name in it["parameters"]), None)
        return (
            None if entry is None else Packing(width=width, dtype=dtype, **{key: entry[key] for key in _STORED_FIELDS})
        )

    def get(self, name: str, default: Any = None) -> Any:
        """transformers takes it for a dict when a loaded model's config is passed to `from_pretrained`."""
        return getattr(self, name, default)


def packing_config(given: Any) -> PackingConfig:
    if isinstance(given, dict) and given.get("quant_method", "bitsandbytes") == "bitsandbytes":
        given = BitsAndBytesConfig.from_dict(given)
    if not isinstance(given, BitsAndBytesConfig) or not (given.load_in_4bit or given.load_in_8bit):
        raise Unsupported("keenvl quantises only with a BitsAndBytesConfig that sets load_in_4bit or load_in_8bit.")
    if given.llm_int8_has_fp16_weight:
        raise Unsupported("keenvl has no llm_int8_has_fp16_weight.")
    skipped = given.llm_int8_skip_modules or ()
    if given.load_in_8bit:
        return PackingConfig("int8", skip_modules=skipped)
    return PackingConfig(given.bnb_4bit_quant_type, given.bnb_4bit_use_double_quant, skipped)


def packable(model: Any) -> list[str]:
    """The names of the parameters that may be held packed: the matrices in the decoder's layers."""
    modules = model.model.decoder.layers.named_modules(prefix=f"model.{model.model.decoder_name}.layers")
    return [
        f"{prefix}.{name}"
        for prefix, module in modules
        if type(module) is nn.Linear or isinstance(module, Experts)
        for name, weight in module.named_parameters()
        if weight.ndim > 1
    ]


def make_room_for_packed(model: Any, settings: PackingConfig, dtype: torch.dtype) -> None:
    """Give a model whose weights are not loaded yet its quantised shapes."""
    for name in packable(model):
        if (packing := settings.packing(name, model.get_parameter(name).shape[-1], dtype)) is not None:
            prefix, _, matrix = name.rpartition(".")
            if isinstance(module := model.get_submodule(prefix), Experts):
                hold_packed(module, matrix, packing)
            else:
                model.set_submodule(prefix, PackedLinear(module, packing, model.model.backends))


def packings_of(model: nn.Module) -> dict[str, Packing]:
    """By parameter name. A parameter that an adapter was merged into is listed, but holds floats again."""
    return {
        f"{prefix}.{name}": packing
        for prefix, module in model.named_modules()
        for name, packing in vars(module).get("packings", {}).items()
    }


class PackingQuantizer(HfQuantizer):
    """Tells transformers what the model is. The weights are packed as they are assembled."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def get_new_dtype(self, converter: object, param: object, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def update_device_map(self, device_map: Any) -> Any:
        if device_map is None and torch.cuda.is_available():  # as with bitsandbytes
            return {"": torch.cuda.current_device()}
        return device_map

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        model.make_room_for_packed(self.quantization_config)  # the model's own copy of keenvl may not be this one

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        has_4_bits = any(packing.kind in LEVELS for packing in packings_of(model).values())
        setattr(model, "is_loaded_in_4bit" if has_4_bits else "is_loaded_in_8bit", True)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for module in model.modules():
            unpack_in_place(module)
        model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
        return model.to(dtype)


if METHOD not in AUTO_QUANTIZER_MAPPING:  # an installed keenvl and a bundled one may share a process
    register_quantization_config(METHOD)(PackingConfig)
    register_quantizer(METHOD)(PackingQuantizer)
elif getattr(AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD], "newest_version", 1) < PackingConfig.newest_version:
    AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = PackingConfig
