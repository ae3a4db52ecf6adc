"""`quant_method: fp8`, as Qwen publishes it: FP8 codes, times a scale for each block of 128 x 128."""

import re
from collections.abc import Mapping
from typing import Any

from keenvl.quantization.floats import open_bytes
from keenvl.quantization.format import Fields, Opened, UnreadFormat, WeightFormat, type_of


class BlockFp8(WeightFormat):
    method = "fp8"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if settings.get("fmt", "e4m3") != "e4m3" or settings.get("scale_fmt") not in (None, "float"):
            raise UnreadFormat("keenvl reads FP8 checkpoints only as e4m3, with float scales.")
        rows, columns = settings.get("weight_block_size") or (None, None)
        self.block, self.usual = (rows, columns), {"kind": "e4m3", "group": columns}
        lists = settings.get("ignored_layers"), settings.get("modules_to_not_convert")
        self.skipped = [rf"{re.escape(name)}(\.|$)" for names in lists for name in names or ()]

    def open(self, name: str, tensors: Mapping[str, Any]) -> Opened | None:
        if type_of(tensors[name]) != "e4m3":
            return None
        fields = Fields(tensors, name)
        # It multiplies, whatever its name says. Checkpoints with one scale a matrix give it the plain name.
        return name, fields, open_bytes(fields, "_scale" if fields.has("_scale") else "_scale_inv", [self.block])
