"""GPTQ, as AutoGPTQ, GPTQModel and auto-round write it. Every tensor has the inputs' axis first."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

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
from keenvl.quantization.rows import Parts, integer_parts, unsigned


def column_order(fields: Fields, suffix: str, width: int, group: int, required: bool) -> Tensor | None:
    """From each column's group, if that is stored: the columns sorted by group. None if they are so already."""
    if not (required or fields.has(suffix)):
        return None
    groups, plain = fields.take(suffix, ["int32", "int64"], [(width,)])[...], torch.arange(width, device="cpu") // group
    if torch.equal(groups, plain):
        return None
    in_order, order = groups.sort(stable=True)
    if not torch.equal(in_order, plain):
        raise ValueError(f"{fields.prefix}{suffix} does not put {group} columns in each group.")
    return order


class Gptq(WeightFormat):
    method = "gptq"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if version not in ("gptq", "gptq_v2") or settings.get("is_marlin_format"):
            raise UnreadFormat(f"keenvl reads GPTQ in the formats gptq and gptq_v2, and not in {version}'s own.")
        self.zeros_are_one_less, self.is_ordered = version == "gptq", bool(settings.get("desc_act"))
        # `dynamic` gives some modules other settings, or with "-:" none.
        rules = settings.get("dynamic") or {}
        variants = settings, *({**settings, **rule} for rule in rules.values())
        self.schemes: list[tuple[int, int]] = [(it["bits"], it.get("group_size", -1)) for it in variants]
        self.may_be_symmetric = any(it.get("sym", True) for it in variants)
        if any(bits not in (4, 8) for bits, _ in self.schemes) or settings.get("pack_dtype", "int32") != "int32":
            raise UnreadFormat("keenvl reads GPTQ with 4 or 8 bits, packed in int32.")
        bits, group = self.schemes[0]
        self.usual = {"kind": f"int{bits}", "group": group if group > 0 else None, "scales": "float16"}
        self.usual |= {"zeros": not settings.get("sym", True)}
        self.skipped = [f"^{pattern[2:]}" for pattern in rules if pattern.startswith("-:")]

    def open(self, name: str, tensors: Mapping[str, Any]) -> Opened | None:
        if not name.endswith(".qweight"):
            return None
        fields = Fields(tensors, name.removesuffix("qweight"))
        codes = fields.take_matrices("qweight", "int32", stacked=False)
        words, height = shape_of(codes)
        # Only the zero points' width tells the number of bits.
        zeros = fields.take_matrices("qzeros", "int32", stacked=False)
        sizes = [bits for bits, _ in self.schemes]
        bits = next((bits for bits in sizes if shape_of(zeros)[1] * 32 == height * bits), sizes[0])
        width = words * 32 // bits
        blocks = [(group if group > 0 else None, 1) for other, group in self.schemes if other == bits]
        scales, (group, _) = fields.take_scales("scales", FLOATS, (width, height), blocks)
        fields.take("qzeros", ["int32"], [(-(-width // group), height * bits // 32)])
        order = column_order(fields, "g_idx", width, group, required=self.is_ordered)

        def points(device: Device) -> Tensor:
            # The first format took 1 from each in one subtraction a word, so a zero point of 0 borrowed from the next.
            ones = (0x11111111 if bits == 4 else 0x01010101) * self.zeros_are_one_less
            return unsigned(read(zeros, (), device) + ones, bits).T

        # A symmetric grid's zero point is its middle. Some checkpoints store it in the other version than they name.
        found, middle = points("cpu"), 1 << bits - 1
        is_misnamed = self.may_be_symmetric and abs(int(found[0, 0]) - middle) == 1
        has_zeros = bool((found != (found[0, 0] if is_misnamed else middle)).any())

        def parts(index: Index, device: Device) -> Parts:
            levels = unsigned(read(codes, (), device).T, bits)
            levels = levels if order is None else levels[:, order.to(device)]
            return integer_parts(levels, read(scales, (), device).T, points(device) if has_zeros else None, bits)

        weight = QuantisedWeight((height, width), f"int{bits}", (1, group), type_of(scales), parts, has_zeros, order)
        return f"{fields.prefix}weight", fields, weight
