"""Keys and values in 8 bits. A token's are one run of bytes:

    int8 codes [2, G, D] | float32 scales [G, 2] | zeros, to a multiple of 16 bytes

A head's scale is its largest magnitude over 127, so nothing is calibrated and nothing overflows. Its key's lies beside
its value's, since memory is read 64 bytes at a time.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def means_bytes(kv_cache_dtype: object) -> bool:
    if kv_cache_dtype not in (None, "auto", "int8", torch.int8):
        raise ValueError(f'kv_cache_dtype is "int8", or "auto" for the model\'s own dtype, and not {kv_cache_dtype!r}.')
    return kv_cache_dtype in ("int8", torch.int8)


def slot_shape(heads: int, width: int) -> tuple[int, int, int]:
    """In place of [2, G, D], with as many axes."""
    if width < 16 or width % 4:
        raise ValueError(f"An 8-bit KV cache needs heads of 16, 20, 24, ... channels, and this model's have {width}.")
    return 1, 1, -(-2 * heads * (width + 4) // 16) * 16


def heads_in(store: Tensor, width: int) -> int:
    """G, for a store of either kind."""
    return store.shape[-1] // (2 * (width + 4)) if store.dtype == torch.int8 else store.shape[-2]


def to_bytes(heads: Tensor) -> Tensor:
    """[..., 2, G, D] to int8 [..., 1, 1, bytes]."""
    wide = heads.detach().float()
    scales = wide.abs().amax(-1) * (1 / 127)
    codes = (wide / scales[..., None]).nan_to_num(0).round().to(torch.int8)
    run = torch.cat([codes.flatten(-3), scales.mT.flatten(-2).contiguous().view(torch.int8)], dim=-1)
    return F.pad(run, (0, slot_shape(*heads.shape[-2:])[2] - run.shape[-1]))[..., None, None, :]


def from_bytes(slots: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    heads = heads_in(slots, width)
    codes, scales = slots[..., 0, 0, : 2 * heads * (width + 4)].split([2 * heads * width, 8 * heads], dim=-1)
    factors = scales.view(torch.float32).unflatten(-1, (heads, 2)).mT
    return (codes.unflatten(-1, (2, heads, width)) * factors[..., None]).to(dtype)
