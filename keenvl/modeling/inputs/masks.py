"""From transformers' `attention_mask` to the spans that the attention kernels take."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from keenvl.kernels.operands import AttentionPlan, Span


def real_columns(attention_mask: Tensor | None, rows: int, length: int) -> np.ndarray:
    """[B, L], on the host: which columns are not padding."""
    if attention_mask is None or attention_mask.ndim == 4:
        return np.ones((rows, length), dtype=bool)
    if attention_mask.shape != (rows, length):
        raise ValueError(
            f"attention_mask must cover the cached and the new tokens, [{rows}, {length}], "
            f"and it is {list(attention_mask.shape)}."
        )
    return attention_mask.bool().cpu().numpy()


def document_spans(real: np.ndarray, position_ids: Tensor | None, at_gaps: bool = False) -> list[Span]:
    """Each row without the padding at its ends, cut into packed documents where its text positions start again.

    With `at_gaps`, also where they skip ahead, which is transformers' rule for a call with no mask.
    """
    rows, length = real.shape
    begins = np.zeros_like(real)
    if position_ids is not None and (position_ids.ndim == 2 or len(position_ids) == 4):
        positions = (position_ids[0] if position_ids.ndim == 3 else position_ids).cpu().numpy()
        if positions.shape in ((1, length), (rows, length)):
            # Padding may have any positions, so next to it only a 0 tells that a document begins.
            jumps = np.diff(positions) != 1 if at_gaps else np.diff(positions) < 1
            begins[:, 1:] = real[:, 1:] & np.where(real[:, :-1], jumps, positions[:, 1:] == 0)
    spans = []
    for row in range(rows):
        first = int(real[row].argmax())
        stop = length - int(real[row, ::-1].argmax()) if real[row].any() else first
        starts = sorted({first, *np.flatnonzero(begins[row]).tolist()})
        spans += [Span(row, *edges) for edges in pairwise([*starts, stop])]
    return spans


def plan_attention(
    attention_mask: Tensor | None, position_ids: Tensor | None, rows: int, past: int, new: int
) -> AttentionPlan:
    if attention_mask is not None and attention_mask.ndim == 4:
        return AttentionPlan([], causal=True, mask=attention_mask, is_callers=True)
    real = real_columns(attention_mask, rows, past + new)
    spans = document_spans(real, None if past else position_ids, at_gaps=attention_mask is None)
    if attention_mask is None or all(real[row, start:stop].all() for row, start, stop in spans):
        return AttentionPlan(spans, causal=True)

    # Padding inside a row. A padded query attends to itself, since attending to nothing gives NaN.
    firsts = torch.zeros(rows, 1, past + new, 1, dtype=torch.int64, device="cpu")
    for row, start, stop in spans:
        firsts[row, :, start:stop] = start
    keys = torch.arange(past + new, device=attention_mask.device)
    queries = keys[past:, None]
    in_reach = (keys <= queries) & (keys >= firsts[:, :, past:].to(keys.device))
    return AttentionPlan([], causal=True, mask=(attention_mask.bool()[:, None, None] & in_reach) | (keys == queries))
