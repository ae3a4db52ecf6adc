"""AWQ, in AutoAWQ's `gemm` layout. Every tensor has the inputs' axis first."""

import re
from collections.abc import Mapping
from typing import Any

from keenvl.quantization.format import (
    FLOATS,
    Device,
    Fields,
    Index,
    Opened,
    QuantisedWeight,
    UnreadFormat,
    WeightFormat,
    read,
    shape_of,
    type_of,
)
from keenvl.quantization.rows import Parts, integer_parts, nibbles

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of each of a word's eight outputs


class Awq(WeightFormat):
    method = "awq"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        version, bits = str(settings.get("version") or settings.get("format") or "gemm"), settings.get("bits", 4)
        if version.lower() != "gemm" or bits != 4 or settings.get("backend") == "llm-awq":
            raise UnreadFormat(f"keenvl reads AWQ with 4 bits in AutoAWQ's gemm layout, and not {bits} in {version}.")
        self.group = size if (size := settings.get("group_size", 128)) > 0 else None
        self.usual = {"kind": "int4", "group": self.group, "scales": "float16", "zeros": True}
        self.skipped = list(map(re.escape, settings.get("modules_to_not_convert") or ()))

    def open(self, name: str, tensors: Mapping[str, Any]) -> Opened | None:
        if not name.endswith(".qweight"):
            return None
        fields = Fields(tensors, name.removesuffix("qweight"))
        codes = fields.take_matrices("qweight", "int32", stacked=False)
        width, words = shape_of(codes)
        scales, (group, _) = fields.take_scales("scales", FLOATS, (width, 8 * words), [(self.group, 1)])
        zeros = fields.take("qzeros", ["int32"], [(-(-width // group), words)])

        def parts(index: Index, device: Device) -> Parts:
            levels, points = (nibbles(read(tensor, (), device), _PLACES).T for tensor in (codes, zeros))
            return integer_parts(levels, read(scales, (), device).T, points, 4)

        weight = QuantisedWeight((8 * words, width), "int4", (1, group), type_of(scales), parts, zeros=True)
        return f"{fields.prefix}weight", fields, weight
