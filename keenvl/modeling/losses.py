"""Losses on the routers."""

from collections.abc import Sequence

import torch
from torch import Tensor


def balance_loss(router_logits: Sequence[Tensor], top_k: int, attention_mask: Tensor | None) -> Tensor:
    """The Switch Transformer's load-balancing loss, pooled over all layers as transformers pools it."""
    probabilities = torch.stack([logits.to(router_logits[0].device) for logits in router_logits]).softmax(-1)
    picked = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1.0)
    real = torch.ones_like(picked[0, :, 0])
    if attention_mask is not None and attention_mask.ndim == 2:
        real = attention_mask[:, -len(real) // len(attention_mask) :].flatten().to(real)

    def mean(values: Tensor) -> Tensor:
        return (values.mean(0) * real[:, None]).sum(0) / real.sum()

    return probabilities.shape[-1] * (mean(picked) * mean(probabilities)).sum()
