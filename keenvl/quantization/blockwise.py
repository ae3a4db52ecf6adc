"""Quantising to NF4, FP4 or int8. `keenvl.kernels.packing` describes the bytes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from keenvl.kernels.packing import BLOCK, CHUNK, Packing


def _pack_rows(rows: Tensor, packing: Packing) -> Tensor:
    rows = F.pad(rows.float(), (0, packing.blocks * BLOCK - packing.width)).contiguous()
    if packing.kind == "int8":
        scales = rows.abs().amax(1, keepdim=True) * (1 / 127)  # as a GPU divides, so a CPU gives the same bytes
        parts = [(rows / scales).nan_to_num().round().to(torch.int8), scales]
    else:
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(rows, blocksize=BLOCK, quant_type=packing.kind)
        scales = state.absmax.view(len(rows), -1)
        parts = [codes.view(len(rows), -1), scales]
        if packing.double:
            largest = scales.amax(1, keepdim=True)
            parts[1:] = largest, ((scales / largest).nan_to_num().sqrt() * 255).round().to(torch.uint8)
    packed = torch.cat([part.contiguous().view(torch.uint8) for part in parts], dim=1)
    return F.pad(packed, (0, packing.row_bytes - packed.shape[1]))


def pack(weight: Tensor, packing: Packing) -> Tensor:
    out = weight.new_empty((*weight.shape[:-1], packing.row_bytes), dtype=torch.uint8)
    step = max(1, CHUNK // packing.width)
    for source, target in zip(weight.flatten(0, -2).split(step), out.flatten(0, -2).split(step), strict=True):
        target.copy_(_pack_rows(source, packing))
    return out
