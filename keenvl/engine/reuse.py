"""Carrying a cache over to a conversation's next turn."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache

from keenvl.engine.cache import adopt, ledger_of
from keenvl.engine.tokens import PADDING, UNKNOWN

# A template may leave a prompt's last tokens out of the next turn's, as it does those that open a thought.
REWRITTEN_TOKENS = 8


@contextlib.contextmanager
def undoing_a_failed_turn(cache: Cache | None) -> Iterator[None]:
    """Put `cache` back to where the turn began, so that the same call can be made again, even with only new tokens."""
    try:
        yield
    except BaseException:
        if cache is not None and (turn := _end_turn(cache)):
            (start, rows), first = turn, adopt(cache, len(cache.layers))[0]
            cache.crop(min(0, start - first.length))
            if first.length and (beams := len(first.buffer) // rows) > 1:  # a row's beams share its past
                cache.batch_select_indices(torch.arange(rows) * beams)
        raise
    if cache is not None:
        _end_turn(cache)


def _end_turn(cache: Cache) -> tuple[int, int] | None:
    if (ledger := getattr(next(iter(getattr(cache, "layers", ())), None), "ledger", None)) is None:
        return None
    turn, ledger.turn = ledger.turn, None
    return turn


def holds_pictures_of(cache: Cache, ids: np.ndarray, real: np.ndarray, is_placeholder: np.ndarray) -> bool:
    """Whether `ids` [B, L] go on from the cache's tokens, with a picture in the cache for each placeholder."""
    past = cache.get_seq_length()
    if not 0 < past < ids.shape[1] or len(held := ledger_of(cache).tokens) != len(ids):
        return False
    is_picture = held["picture"] != 0
    same = (is_picture == is_placeholder[:, :past]) & (held["id"] == ids[:, :past])
    return bool((is_picture & real[:, :past]).any() and np.where(real[:, :past], same, held["id"] == PADDING).all())


def where_turns_part(tokens: np.ndarray) -> tuple[int, ...]:
    """The lengths at which a recurrent state is worth keeping, in a prompt of `tokens` [B, L].

    Another question parts from it after its last picture, and the next turn a little before its end.
    """
    length = tokens.shape[1]
    after_pictures = int(np.flatnonzero((tokens["picture"] != 0).any(axis=0)).max(initial=-1)) + 1
    stops = {after_pictures, max(after_pictures, length - REWRITTEN_TOKENS)}
    return tuple(sorted(stop for stop in stops if 0 < stop < length))


def _padding(tokens: np.ndarray) -> list[int]:
    return (tokens["id"] == PADDING).cumprod(axis=1).sum(axis=1).tolist()


def _common_length(cached: np.ndarray, wanted: np.ndarray) -> int:
    length = min(len(cached), len(wanted))
    same = (cached[:length] == wanted[:length]) & (wanted["id"][:length] != UNKNOWN)
    return int(same.cumprod().sum())


def keep_common_prefix(cache: Cache, tokens: np.ndarray) -> int:
    """Cut `cache` down to the columns that a prompt of these `tokens` [B, L] begins with, and return their count.

    The prompt is the authority. A chat template may rewrite an earlier answer, a picture may have been swapped, and a
    batch is padded anew each turn; whatever differs is computed again. Rows resume at one column, the earliest that any
    of them needs. A cache of one row serves every row.
    """
    if not cache.get_seq_length():
        return 0
    cached = ledger_of(cache).tokens
    if len(cached) not in (1, len(tokens)):
        cache.reset()
        return 0

    sources = [row % len(cached) for row in range(len(tokens))]
    old_starts, new_starts = _padding(cached[sources]), _padding(tokens)
    moves = list(zip(sources, old_starts, new_starts, strict=True))
    ends = [new + _common_length(cached[src, old:], tokens[row, new:]) for row, (src, old, new) in enumerate(moves)]
    kept = min(*ends, tokens.shape[1] - 1)  # the last token always runs, for its logits
    stays_in_place = len(cached) == len(tokens) and old_starts == new_starts
    if (ledger := ledger_of(cache)).slots is not None:  # a recurrent state stands at one column for all rows
        kept = ledger.resumable(kept) if stays_in_place else 0

    def realign(rows: Tensor, padding: int) -> Tensor:
        moved = torch.full((len(moves), kept, *rows.shape[2:]), padding, dtype=rows.dtype, device=rows.device)
        for row, (source, old, new) in enumerate(moves):
            moved[row, new:] = rows[source, old : old + max(0, kept - new)]
        return moved

    if not kept:
        cache.reset()
    elif stays_in_place:
        cache.crop(kept - cache.get_seq_length())
    else:
        for layer in cache.layers:
            layer.rearrange(realign, kept)
    return kept
