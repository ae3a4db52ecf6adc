"""compressed-tensors, which llm-compressor writes: int4, int8, FP8 and NVFP4, in any mix."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from keenvl.quantization.floats import NVFP4, open_bytes, open_nvfp4
from keenvl.quantization.format import (
    FLOATS,
    Block,
    Device,
    Fields,
    Index,
    Opened,
    QuantisedWeight,
    UnreadFormat,
    WeightFormat,
    block_within,
    read,
    shape_of,
    type_of,
)
from keenvl.quantization.gptq import column_order
from keenvl.quantization.rows import Parts, integer_parts, unsigned

_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized")
_KINDS = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "e4m3", ("float", 4): "e2m1"}


def _block(weights: Mapping[str, Any]) -> Block:
    strategy = weights.get("strategy")
    if strategy == "block":
        rows, columns = weights["block_structure"]
        return rows, columns
    if strategy not in ("tensor", "channel", "group", "tensor_group"):
        raise UnreadFormat(f"keenvl does not read compressed-tensors' strategy {strategy!r}.")
    return None if strategy == "tensor" else 1, weights["group_size"] if "group" in strategy else None


def _pattern(target: str) -> re.Pattern[str]:
    return re.compile(target[3:] if target.startswith("re:") else f"{re.escape(target)}$")


def _is_class(target: str) -> bool:
    return target.isidentifier() and target[0].isupper()


def _is_linear(target: str) -> bool:
    """Quantisers have classes of their own for experts and such."""
    return _is_class(target) and "Embedding" not in target


class _Scheme(NamedTuple):
    kind: str  # of code
    block: Block
    symmetric: bool
    ordered: bool  # whether each column's group is stored

    @property
    def packing(self) -> dict[str, Any]:
        fields = {"kind": self.kind, "group": self.block[1], "scales": "bfloat16", "zeros": not self.symmetric}
        return NVFP4 if self.kind == "e2m1" else fields


class CompressedTensors(WeightFormat):
    method = "compressed-tensors"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        if (
            settings.get("transform_config")
            or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
        ):
            raise UnreadFormat("keenvl does not read compressed-tensors' transforms or sparse formats.")
        groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
        # Older releases wrote "frozen" whether or not they had compressed the weights.
        self.status = settings.get("quantization_status", "compressed")
        if not groups or self.status not in ("compressed", "frozen"):
            raise UnreadFormat("This compressed-tensors checkpoint has no compressed weights.")
        self.schemes: list[_Scheme] = []
        targets: dict[str, _Scheme] = {}
        for group in groups:
            weights, name = group["weights"], group.get("format") or settings.get("format")
            kind, symmetric = _KINDS.get((weights.get("type"), weights.get("num_bits"))), weights.get("symmetric", True)
            is_packed = name in ("pack-quantized", "nvfp4-pack-quantized")
            if name not in _FORMATS or kind is None or not (is_packed or (weights["num_bits"] == 8 and symmetric)):
                raise UnreadFormat(f"keenvl does not read compressed-tensors' {name} with these settings: {weights}.")
            ordered = weights.get("actorder") in (True, "group", "dynamic")
            self.schemes.append(_Scheme(kind, _block(weights), symmetric, ordered))
            targets |= dict.fromkeys(group.get("targets") or ["Linear"], self.schemes[-1])
        # The library takes a module's own name first, then patterns in alphabetical order, then its class.
        in_order = sorted((it for it in targets if not _is_class(it)), key=lambda it: (it.startswith("re:"), it))
        self._targets = [(_pattern(it), targets[it]) for it in in_order]
        self._usual = next((targets[it] for it in ("Linear", *targets) if it in targets and _is_linear(it)), None)
        self._ignored = list(map(_pattern, settings.get("ignore") or ()))

    def _scheme_of(self, names: Sequence[str]) -> _Scheme | None:
        """The one that the config gives a module, which goes by any of these names."""
        return next((scheme for target, scheme in self._targets if any(map(target.match, names))), self._usual)

    def packing_of(self, names: Sequence[str]) -> dict[str, Any] | None:
        is_ignored = any(pattern.match(name) for pattern in self._ignored for name in names)
        return None if is_ignored or (scheme := self._scheme_of(names)) is None else scheme.packing

    def _blocks(self, fields: Fields, kind: str) -> list[Block]:
        if blocks := [it.block for it in self.schemes if it.kind == kind]:
            return blocks
        raise ValueError(f"{fields.prefix} is {kind}, and config.json has no such scheme.")

    def open(self, name: str, tensors: Mapping[str, Any]) -> Opened | None:
        fields, kind = Fields(tensors, name.removesuffix("_packed")), type_of(tensors[name])
        if name.endswith("_packed") and kind != "uint8":
            return fields.prefix, fields, self._open_integers(fields)
        if name.endswith("_packed"):
            weight = open_nvfp4(fields, "_packed", "_global_scale", divides=True)
        elif kind in ("e4m3", "int8") and not name.endswith(("_scale", "_zero_point")):
            weight = open_bytes(fields, "_scale", self._blocks(fields, kind))
        elif self.status == "frozen" and name.endswith(".weight") and fields.has("_scale"):
            raise UnreadFormat(f"This compressed-tensors checkpoint has not compressed {name}.")
        else:
            return None
        # Older releases stored the zero points of symmetric weights too.
        if fields.has("_zero_point") and fields.take("_zero_point", ["int8", "e4m3", *FLOATS])[...].float().any():
            raise ValueError(f"{fields.prefix}_zero_point is not zero, and its weights are symmetric.")
        return fields.prefix, fields, weight

    def _open_integers(self, fields: Fields) -> QuantisedWeight:
        """Codes are packed along a row and zero points down a column, both offset to be unsigned."""
        codes = fields.take_matrices("_packed", "int32")
        *stack, height, words = shape_of(codes)
        sizes = [bits for bits in (4, 8) if any(it.kind == f"int{bits}" for it in self.schemes)]
        if fields.has("_shape") or len(sizes) != 1:
            width = int(fields.take("_shape", ["int64", "int32"])[...].flatten()[-1])
        else:
            width = words * 32 // sizes[0]
        bits = 4 if words == -(-width // 8) else 8
        shape, kind = (*stack, height, width), f"int{bits}"
        fields.take("_packed", ["int32"], [(*stack, height, -(-width * bits // 32))])
        scales, block = fields.take_scales("_scale", FLOATS, shape, self._blocks(fields, kind))
        schemes = [it for it in self.schemes if it.kind == kind and block_within(it.block, shape) == block]
        zeros = None
        if fields.has("_zero_point"):
            # They are plain int8 where rows share them, and in older releases.
            zeros = fields.take("_zero_point", ["int32", "int8"])
            if is_plain := type_of(zeros) == "int8":
                fields.take_scales("_zero_point", ["int8"], shape, [schemes[0].block])
            else:
                fields.take("_zero_point", ["int32"], [(*stack, -(-height * bits // 32), -(-width // block[1]))])
        order = column_order(fields, "_g_idx", width, block[1], required=False)

        def check(modules: Sequence[str]) -> None:
            scheme = self._scheme_of([fields.prefix.removesuffix(".weight"), *modules])
            is_known = scheme in schemes  # if not, it may have any scheme that its shapes fit
            for it in [scheme] if scheme and is_known else schemes:
                for suffix, needed in (("_zero_point", not it.symmetric), ("_g_idx", it.ordered)):
                    if needed and not fields.has(suffix):
                        doubt = "" if is_known or len(set(schemes)) == 1 else ", or no group's targets name its module"
                        raise ValueError(f"{fields.prefix}{suffix} is missing{doubt}.")

        def points(index: Index, device: Device) -> Tensor:
            stored = read(zeros, index, device)
            return stored.short() + (1 << bits - 1) if is_plain else unsigned(stored.T, bits).T[:height]

        def parts(index: Index, device: Device) -> Parts:
            columns = slice(width) if order is None else order.to(device)
            levels = unsigned(read(codes, index, device), bits)[:, columns]
            return integer_parts(
                levels, read(scales, index, device), None if zeros is None else points(index, device), bits
            )

        return QuantisedWeight(shape, kind, block, type_of(scales), parts, zeros is not None, order, check=check)
