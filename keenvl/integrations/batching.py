"""Joining several processor outputs into one batch."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from keenvl.modeling.runnable import PER_TOKEN


def _concatenate(tensors: list[Tensor], filler: int) -> Tensor:
    """Along axis 0, with `filler` at the end of each other axis to make them agree."""
    shape = torch.tensor([tensor.shape[1:] for tensor in tensors]).amax(0).tolist()

    def padded(tensor: Tensor) -> Tensor:
        gaps = [size - own for size, own in zip(shape, tensor.shape[1:], strict=True)]
        return (
            F.pad(tensor, [amount for gap in reversed(gaps) for amount in (0, gap)], value=filler)
            if any(gaps)
            else tensor
        )

    return torch.cat([padded(tensor) for tensor in tensors])


def merge_inputs(items: Sequence[Mapping[str, Tensor]], pad_token_id: int) -> dict[str, Tensor]:
    """Rows are padded on the left. Pictures and videos stay in reading order, which is all that ties them to a row."""
    width = max(item["input_ids"].shape[1] for item in items)
    merged = {}
    for name in dict.fromkeys(name for item in items for name in item):
        if name in PER_TOKEN:
            filler = pad_token_id if name == "input_ids" else 0
            rows = [F.pad(item[name], (width - item[name].shape[1], 0), value=filler) for item in items]
            merged[name] = torch.cat(rows)
        else:
            filler = -1 if name.endswith("_position_ids") else 0  # which marks a patch as padding
            merged[name] = _concatenate([item[name] for item in items if name in item], filler)
    return merged
