"""NVIDIA's Model Optimizer: NVFP4, FP8, or some layers in each."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from keenvl.quantization.floats import NVFP4, open_bytes, open_nvfp4
from keenvl.quantization.format import Fields, Opened, UnreadFormat, WeightFormat, type_of

# The others rescale a layer's inputs, or have codes or scales of other kinds.
_ALGORITHMS = {"NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"}


class ModelOpt(WeightFormat):
    method = "modelopt"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        settings = {**settings, **settings.get("quantization", {})}  # as hf_quant_config.json nests them
        layers = (settings.get("quantized_layers") or {}).values()
        algorithms = {str(it.get("quant_algo")).upper() for it in (settings, *layers)} - {"MIXED_PRECISION"}
        if others := algorithms - _ALGORITHMS:
            raise UnreadFormat(f"keenvl does not read ModelOpt's {' or '.join(sorted(others))}.")
        self.usual = NVFP4 if any("NVFP4" in name for name in algorithms) else {"kind": "e4m3", "group": None}
        ignored = settings.get("ignore") or settings.get("exclude_modules") or ()
        self.skipped = [f"^{fnmatch.translate(pattern)}" for pattern in ignored]

    def open(self, name: str, tensors: Mapping[str, Any]) -> Opened | None:
        fields, kind = Fields(tensors, name), type_of(tensors[name])
        if kind == "uint8":
            return name, fields, open_nvfp4(fields, "", "_scale_2", divides=False)
        if kind == "e4m3" and not name.endswith("_scale"):
            return name, fields, open_bytes(fields, "_scale", [(None, None), (1, None)])
        return None
