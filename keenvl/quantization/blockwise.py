"""Quantising to NF4, FP4 or int8, as a `BitsAndBytesConfig` asks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from keenvl.kernels.packing import BLOCK, CHUNK, Packing
from keenvl.quantization.rows import Parts, nibbles, rows_of

KINDS = ("nf4", "fp4", "int8")


def packing_for(kind: str, double: bool, width: int, dtype: torch.dtype) -> Packing:
    """`double` quantises the scales of 4-bit blocks too."""
    if kind == "int8":
        return Packing(kind, width, dtype, group=None)
    return Packing(kind, width, dtype, scales="root" if double else "float32")


def _quantise(rows: Tensor, packing: Packing) -> Parts:
    rows = F.pad(rows.float(), (0, packing.padded_width - packing.width)).contiguous()
    if packing.kind == "int8":
        scales = rows.abs().amax(1, keepdim=True) * (1 / 127)  # as a GPU divides, so a CPU gives the same bytes
        return Parts((rows / scales).nan_to_num().round().to(torch.int8), scales)

    from bitsandbytes.functional import quantize_4bit

    pairs, state = quantize_4bit(rows, blocksize=BLOCK, quant_type=packing.kind)
    codes, scales = nibbles(pairs.view(len(rows), -1), (1, 0)), state.absmax.view(len(rows), -1)
    if packing.scales != "root":
        return Parts(codes, scales)
    largest = scales.amax(1, keepdim=True)
    return Parts(codes, ((scales / largest).nan_to_num().sqrt() * 255).round(), factor=largest)


def pack(weight: Tensor, packing: Packing) -> Tensor:
    out = weight.new_empty(packing.stored_shape(weight.shape), dtype=torch.uint8)
    step = max(1, CHUNK // packing.width)
    for source, target in zip(weight.flatten(0, -2).split(step), out.flatten(0, -2).split(step), strict=True):
        target.copy_(rows_of(_quantise(source, packing), packing))
    return out
