"""bitsandbytes' saved NF4 and FP4. A matrix is flattened, so its blocks may run from one row into the next."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from keenvl.kernels.packing import levels_on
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
from keenvl.quantization.rows import Parts, nibbles

_STORAGE = {"uint8": 1, "int8": 1, "float16": 2, "bfloat16": 2, "float32": 4}  # FSDP has the bytes stored as floats


class BitsAndBytes(WeightFormat):
    method = "bitsandbytes"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if not settings.get("load_in_4bit"):
            raise UnreadFormat("keenvl reads checkpoints that bitsandbytes saved with 4 bits, and not with 8.")
        self.kind = settings.get("bnb_4bit_quant_type", "fp4")
        self.usual = {"kind": self.kind}
        self.skipped = [rf"(^|\.){re.escape(name)}(\.|$)" for name in settings.get("llm_int8_skip_modules") or ()]
        self.skipped.append(r"\.experts\.(gate_up|down)_proj$")  # it quantises linear layers, and no stacks

    def open(self, name: str, tensors: Mapping[str, Any]) -> Opened | None:
        fields, state_suffix = Fields(tensors, name), f".quant_state.bitsandbytes__{self.kind}"
        is_bytes = name.endswith(".weight") and type_of(tensors[name]) == "uint8"
        if not (is_bytes or fields.has(".absmax") or fields.has(state_suffix)):
            return None
        try:
            state = json.loads(bytes(fields.take(state_suffix, ["uint8"])[...].tolist()))
            (height, width), size = state["shape"], state["blocksize"]
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"{name}{state_suffix} is damaged: {error!r}.") from None
        blocks, group = -(-height * width // size), math.gcd(size, width)
        codes = fields.take("", list(_STORAGE))
        if math.prod(shape_of(codes)) * _STORAGE[type_of(codes)] != (count := -(-height * width // 2)):
            raise ValueError(f"{name} has the shape {list(shape_of(codes))}, and not the {count} bytes of its matrix.")
        table = fields.take(".quant_map", FLOATS, [(16,)])[...]
        if not torch.allclose(table, levels_on(self.kind, table.device).to(table.dtype), rtol=1e-5, atol=0):
            raise ValueError(f"{name}.quant_map does not hold the levels of {self.kind}.")
        nested = state.get("nested_blocksize")
        scales = fields.take(".absmax", ["uint8"] if nested else FLOATS, [(blocks,)])
        if nested:
            outer = fields.take(".nested_absmax", FLOATS, [(-(-blocks // nested),)])
            inner = fields.take(".nested_quant_map", FLOATS, [(256,)])

        def parts(index: Index, device: Device) -> Parts:
            sizes = read(scales, (), device)
            if nested:  # the scales are quantised in turn, and we hold them as floats
                factors = read(outer, (), device).float().repeat_interleave(nested)[:blocks]
                sizes = read(inner, (), device).float()[sizes.int()] * factors + state["nested_offset"]
            levels = nibbles(read(codes, (), device).flatten(), (1, 0))[: height * width]
            sizes = sizes.repeat_interleave(size // group)[: height * width // group]
            return Parts(levels.view(height, width), sizes)

        return name, fields, QuantisedWeight((height, width), self.kind, (1, group), "float32", parts)
