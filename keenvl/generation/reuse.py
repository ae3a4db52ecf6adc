"""Carrying a cache over to a conversation's next turn."""

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from keenvl.generation.cache import CONTENT, PADDING, UNKNOWN


def _padding(content: Tensor) -> list[int]:
    return (content == PADDING).cumprod(dim=1).sum(dim=1).tolist()


def _common_length(cached: Tensor, wanted: Tensor) -> int:
    length = min(len(cached), len(wanted))
    same = (cached[:length] == wanted[:length]) & (wanted[:length] != UNKNOWN)
    return int(same.cumprod(dim=0).sum())


def keep_common_prefix(cache: Cache, content: Tensor) -> int:
    """Cut `cache` down to the columns that a prompt with this `content` [B, L] begins with, and return their count.

    The prompt is the authority. A chat template may rewrite an earlier answer, a picture may have been swapped, and a
    batch is padded anew each turn; whatever differs is computed again. Rows resume at one column, the earliest that any
    of them needs. A cache of one row serves every row.
    """
    if not cache.get_seq_length():
        return 0
    cached = cache.layers[0].ledger[..., CONTENT]
    if len(cached) not in (1, len(content)):
        cache.reset()
        return 0

    sources = [row % len(cached) for row in range(len(content))]
    old_starts, new_starts = _padding(cached[sources]), _padding(content)
    moves = list(zip(sources, old_starts, new_starts, strict=True))
    ends = [new + _common_length(cached[src, old:], content[row, new:]) for row, (src, old, new) in enumerate(moves)]
    kept = min(*ends, content.shape[1] - 1)  # the last token always runs, for its logits

    def realign(rows: Tensor, padding: int) -> Tensor:
        moved = torch.full((len(moves), kept, *rows.shape[2:]), padding, dtype=rows.dtype, device=rows.device)
        for row, (source, old, new) in enumerate(moves):
            moved[row, new:] = rows[source, old : old + max(0, kept - new)]
        return moved

    if not kept:
        cache.reset()
    elif len(cached) == len(content) and old_starts == new_starts:
        cache.crop(kept - cache.get_seq_length())
    else:
        for layer in cache.layers:
            layer.rearrange(realign)
            layer.length = kept
    return kept
