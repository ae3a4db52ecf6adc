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


def document_starts(position_ids: Tensor | None) -> list[list[int]] | None:
    """Where each row's packed documents begin, which is where its text positions start again."""
    if position_ids is None or (position_ids.ndim == 3 and len(position_ids) != 4):
        return None
    positions = (position_ids[0] if position_ids.ndim == 3 else position_ids).cpu().numpy()
    return [[0, *(np.flatnonzero(np.diff(row) != 1) + 1).tolist()] for row in positions]


def plan_attention(
    attention_mask: Tensor | None, position_ids: Tensor | None, rows: int, past: int, new: int
) -> AttentionPlan:
    length = past + new
    if attention_mask is None:
        starts = (None if past else document_starts(position_ids)) or [[0]]
        edges = [pairwise([*starts[row % len(starts)], length]) for row in range(rows)]
        return AttentionPlan([Span(row, *edge) for row in range(rows) for edge in edges[row]], causal=True)
    if attention_mask.ndim == 4:
        return AttentionPlan([], causal=True, mask=attention_mask)

    real = real_columns(attention_mask, rows, length)
    firsts, counts = real.argmax(axis=1).tolist(), real.sum(axis=1).tolist()
    spans = [Span(row, first, first + count) for row, (first, count) in enumerate(zip(firsts, counts, strict=True))]
    if all(real[row, start:stop].all() for row, start, stop in spans):
        return AttentionPlan(spans, causal=True)

    # Padding inside a row. A padded query attends to itself, since attending to nothing gives NaN.
    keys = torch.arange(length, device=attention_mask.device)
    queries = keys[past:, None]
    mask = (attention_mask.bool()[:, None, None] & (keys <= queries)) | (keys == queries)
    return AttentionPlan([], causal=True, mask=mask)
