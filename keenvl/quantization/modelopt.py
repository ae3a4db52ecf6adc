"""NVIDIA's Model Optimizer: NVFP4, FP8, or some layers in each."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any

from keenvl.quantization.floats import NVFP4, open_bytes, open_nvfp4
from keenvl.quantization.format import Fields, Opened, UnreadFormat, WeightFormat, type_of

_FP8 = {"kind": "e4m3", "group": None}
# The others rescale a layer's inputs, or have codes or scales of other kinds.
_ALGORITHMS: dict[str, dict[str, Any]] = {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "FP8": _FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8,
}


class ModelOpt(WeightFormat):
    method = "modelopt"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        settings = {**settings, **settings.get("quantization", {})}  # as hf_quant_config.json nests them
        overall, layers = str(settings.get("quant_algo")).upper(), settings.get("quantized_layers") or {}
        algorithms = {name: str(it.get("quant_algo")).upper() for name, it in layers.items()}
        if others := {overall, *algorithms.values()} - {"MIXED_PRECISION", *_ALGORITHMS}:
            raise UnreadFormat(f"keenvl does not read ModelOpt's {' or '.join(sorted(others))}.")
        self.usual = _ALGORITHMS.get(overall)
        self.targeted = {rf"^{re.escape(name)}(\.|$)": _ALGORITHMS[it] for name, it in algorithms.items()}
        ignored = settings.get("ignore") or settings.get("exclude_modules") or ()
        self.skipped = [f"^{fnmatch.translate(pattern)}" for pattern in ignored]

    def open(self, name: str, tensors: Mapping[str, Any]) -> Opened | None:
        fields, kind = Fields(tensors, name), type_of(tensors[name])
        if kind == "uint8":
            return name, fields, open_nvfp4(fields, "", "_scale_2", divides=False)
        if kind == "e4m3" and not name.endswith("_scale"):
            return name, fields, open_bytes(fields, "_scale", [(None, None), (1, None)])
        return None
