"""Weights of 8 bits and NVFP4, which several libraries store alike under different names."""

from collections.abc import Sequence

from torch import Tensor

from keenvl.quantization.format import FLOATS, Block, Device, Fields, Index, QuantisedWeight, read, shape_of, type_of
from keenvl.quantization.rows import Parts, nibbles

NVFP4 = {"kind": "e2m1", "group": 16, "scales": "e4m3"}


def open_bytes(fields: Fields, scales_suffix: str, blocks: Sequence[Block]) -> QuantisedWeight:
    """FP8 or int8 codes under the weight's own name, times a scale for each block."""
    codes = fields.take_matrices("", "e4m3", "int8")
    if fields.prefix.endswith("gate_up_proj.weight") and (None, None) in blocks:  # the two may keep a scale each
        blocks = [*blocks, (shape_of(codes)[-2] // 2, None)]
    scales, block = fields.take_scales(scales_suffix, FLOATS, shape_of(codes), blocks)

    def parts(index: Index, device: Device) -> Parts:
        return Parts(read(codes, index, device), read(scales, index, device))

    return QuantisedWeight(shape_of(codes), type_of(codes), block, type_of(scales), parts)


def open_nvfp4(fields: Fields, codes_suffix: str, factor_suffix: str, divides: bool) -> QuantisedWeight:
    """Two codes to a byte, the first in the low half; an FP8 scale for each 16; and one factor for the matrix."""
    codes = fields.take_matrices(codes_suffix, "uint8")
    *stack, height, half = shape_of(codes)
    shape = *stack, height, 2 * half
    scales, block = fields.take_scales("_scale", ["e4m3"], shape, [(1, 16)])
    # A gate and its partner that are stacked as one matrix keep a factor each.
    counts = ((), (1,), (2,)) if "gate_up_proj" in fields.prefix else ((), (1,))
    factors = fields.take(factor_suffix, FLOATS, [(*stack, *count) for count in counts])

    def parts(index: Index, device: Device) -> Parts:
        factor: Tensor = read(factors, index, device).float().reshape(-1, 1)
        factor = (1 / factor if divides else factor).repeat_interleave(height // len(factor), dim=0)
        return Parts(nibbles(read(codes, index, device)), read(scales, index, device), factor=factor)

    return QuantisedWeight(shape, "e2m1", block, "e4m3", parts)
