"""Quantising the decoder, experts included, as a plain `BitsAndBytesConfig` asks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from keenvl.configuration.description import Unsupported
from keenvl.kernels.packing import KINDS, Packing
from keenvl.modeling.layers.experts import Experts
from keenvl.modeling.layers.weights import PackedLinear, hold_packed, unpack_in_place

METHOD, FORMAT_VERSION = "keenvl", 1


class PackingConfig(QuantizationConfigMixin):
    """The `quantization_config` of a checkpoint that we quantised."""

    def __init__(
        self,
        weights: str,
        double_quant: bool = False,
        skip_modules: Sequence[str] = (),
        format_version: int = FORMAT_VERSION,
        quant_method: str = METHOD,
    ) -> None:
        if format_version != FORMAT_VERSION or weights not in KINDS:
            raise ValueError(f"This checkpoint is {weights} in format {format_version}, and needs a newer keenvl.")
        self.quant_method, self.format_version = quant_method, format_version
        self.weights, self.double_quant, self.skip_modules = weights, double_quant, list(skip_modules)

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


def make_room_for_packed(model: Any, settings: PackingConfig, dtype: torch.dtype) -> None:
    """Give a model whose weights are not loaded yet its quantised shapes. Only the decoder's layers change."""

    def packing(width: int) -> Packing:
        return Packing(settings.weights, settings.double_quant, width, dtype)

    prefix = f"model.{model.model.decoder_name}.layers"
    for name, module in list(model.model.decoder.layers.named_modules(prefix=prefix)):
        if not should_convert_module(name, settings.skip_modules):
            continue
        if type(module) is nn.Linear:
            model.set_submodule(name, PackedLinear(module, packing(module.in_features), model.model.backends))
        elif isinstance(module, Experts):
            for matrix, weight in list(module.named_parameters()):
                hold_packed(module, matrix, packing(weight.shape[-1]))


def packings_of(model: nn.Module) -> dict[str, Packing]:
    """By parameter name. A parameter that an adapter was merged into is listed, but holds floats again."""
    return {
        f"{prefix}.{name}": packing
        for prefix, module in model.named_modules()
        for name, packing in vars(module).get("packings", {}).items()
    }


class PackingQuantizer(HfQuantizer):
    """Tells transformers what the model is. The weights are quantised as `LazyParameter` assembles them."""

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
        setattr(model, "is_loaded_in_8bit" if self.quantization_config.weights == "int8" else "is_loaded_in_4bit", True)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for module in model.modules():
            unpack_in_place(module)
        model.is_loaded_in_4bit = model.is_loaded_in_8bit = False
        return model.to(dtype)


if METHOD not in AUTO_QUANTIZER_MAPPING:  # an installed keenvl and a bundled one may share a process
    register_quantization_config(METHOD)(PackingConfig)
    register_quantizer(METHOD)(PackingQuantizer)
