"""Carrying a cache over to a conversation's next turn."""

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from keenvl.engine.cache import CONTENT, FIRST_FINGERPRINT, PADDING, UNKNOWN

_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def weights_stamp(model: nn.Module) -> int:
    """Differs for another model, and after a change of adapter or weights. A write through `.data` goes unseen."""
    state: list[object] = [id(model)]
    for module in model.modules():
        if type(module).__module__.startswith("peft."):  # its hooks choose an adapter for each row
            state += repr([getattr(module, name, None) for name in _ADAPTER_STATE]), *module._forward_pre_hooks
        for weight in module._parameters.values():
            if type(weight) is nn.Parameter:
                state += weight.data_ptr(), None if weight.is_inference() else weight._version
    return hash(tuple(state))


def holds_pictures_of(cache: Cache, ids: Tensor, real: Tensor, is_placeholder: Tensor) -> bool:
    """Whether `ids` [B, L] go on from the cache's tokens, with a picture in the cache for each placeholder."""
    past = cache.get_seq_length()
    if not 0 < past < ids.shape[1] or len(held := cache.layers[0].ledger[..., CONTENT]) != len(ids):
        return False
    is_picture = held >= FIRST_FINGERPRINT
    same = torch.where(is_placeholder[:, :past], is_picture, ~is_picture & (held % 2**32 == ids[:, :past]))
    return bool(is_picture.any() and torch.where(real[:, :past], same, held == PADDING).all())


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
