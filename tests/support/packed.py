"""Random quantised matrices, in each kind of packing that some format is read into."""

import torch

from keenvl.kernels.packing import Packed, Packing
from keenvl.quantization.rows import Parts, rows_of

PACKINGS = {
    "nf4": {"kind": "nf4", "scales": "root"},
    "fp4": {"kind": "fp4"},
    "int8": {"kind": "int8", "group": None},
    "int4": {"kind": "int4", "group": 128, "scales": "bfloat16"},
    "int4-zeros": {"kind": "int4", "group": 24, "scales": "float16", "zeros": True},
    "int8-ordered": {"kind": "int8", "group": 32, "scales": "bfloat16", "zeros": True, "ordered": True},
    "nvfp4": {"kind": "e2m1", "group": 16, "scales": "e4m3"},
    "fp8": {"kind": "e4m3", "group": 128},
}
_TYPICAL_LEVELS = {"nf4": 0.5, "fp4": 0.5, "int4": 5, "e2m1": 3, "int8": 70, "e4m3": 100}


def random_packed(name, *shape, dtype=torch.float32, device="cpu"):
    """Every code occurs, and the weights are about 1 / sqrt(width)."""
    packing, (height, width) = Packing(width=shape[-1], dtype=dtype, **PACKINGS[name]), shape[-2:]
    count, size = torch.Size(shape[:-1]).numel(), width**-0.5 / _TYPICAL_LEVELS[packing.kind]
    with torch.device(device):
        codes = torch.randint(2**packing.bits, (count, width), dtype=torch.uint8)
        if packing.kind == "e4m3":
            codes -= (codes & 127 == 127).byte()  # which is NaN
        scales, factor = 0.5 + torch.rand(count, packing.groups), None
        if packing.scale_size == 1:
            scales, factor = (
                scales * (170 if packing.scales == "root" else 0.5),
                2 * size * (0.5 + torch.rand(count, 1)),
            )
        zeros = torch.randint(-4, 4, scales.shape) if packing.zeros else None
        rows = rows_of(Parts(codes, scales * size if factor is None else scales, zeros, factor), packing)
        weight = Packed(rows.new_zeros(packing.stored_shape(shape)), packing)
        weight.data[..., :height, :] = rows.view(*shape[:-1], -1)
        if packing.ordered:
            weight.order.copy_(torch.rand(*shape[:-2], width).argsort())
    return weight
