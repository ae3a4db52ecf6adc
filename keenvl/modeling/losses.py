"""The language-modelling loss, and the losses that keep routers healthy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from keenvl.configuration.conventions import IGNORED
from keenvl.configuration.description import DecoderSpec

_CHUNK = 2**25  # logits in float32 at a time


class _SummedCrossEntropy(torch.autograd.Function):
    """Works through the labelled rows a chunk at a time, forward and backward."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(logits, labels, rows)
        ctx.step = max(1, _CHUNK // logits.shape[1])
        parts = [F.cross_entropy(logits[part].float(), labels[part], reduction="sum") for part in rows.split(ctx.step)]
        return torch.stack(parts).sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, None, None]:
        logits, labels, rows = ctx.saved_tensors
        d_logits = torch.zeros_like(logits)
        for part in rows.split(ctx.step):
            probabilities = logits[part].softmax(-1, dtype=torch.float32)
            if torch.is_grad_enabled():  # for a gradient of this gradient, which needs the softmax as it was
                probabilities = probabilities.clone()
            probabilities[torch.arange(len(part), device=part.device), labels[part]] -= 1
            d_logits[part] = probabilities.mul_(d_loss).to(logits.dtype)
        return d_logits, None, None


def next_token_loss(
    logits: Tensor,
    labels: Tensor | None,
    shift_labels: Tensor | None,
    items_in_batch: Tensor | int | None,
    ignore_index: int = IGNORED,
) -> tuple[Tensor, Tensor | float]:
    """The mean loss, and this call's share of the batch's labels.

    `items_in_batch` counts the labels of all the calls whose gradients are accumulated, so that their losses add up.
    """
    if shift_labels is None:
        assert labels is not None
        shift_labels = F.pad(labels[:, 1:], (0, 1), value=ignore_index)
    if shift_labels.shape != logits.shape[:-1]:
        raise ValueError(f"labels are {list(shift_labels.shape)}, but there are logits for {list(logits.shape[:-1])}.")
    targets = shift_labels.flatten().to(logits.device)
    rows = (targets != ignore_index).nonzero()[:, 0]
    total = (
        max(len(rows), 1) if items_in_batch is None else torch.as_tensor(items_in_batch).to(rows.device).clamp(min=1)
    )
    return _SummedCrossEntropy.apply(logits.flatten(0, -2), targets, rows) / total, len(rows) / total


class RouterLosses(NamedTuple):
    """Each is summed over the modalities that have tokens, and averaged over the layers."""

    balance: Tensor
    z: Tensor
    orthogonality: Tensor


def _orthogonality(weight: Any) -> Tensor:
    whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight  # FSDP has sharded it again
    with torch.autocast(whole.device.type, enabled=False):
        directions = F.normalize(whole.float(), dim=1)
        return (directions @ directions.T - torch.eye(len(whole), device=whole.device)).square().mean()


def router_losses(
    logits: Sequence[Tensor], members: Sequence[Tensor], top_k: int, weights: Sequence[Sequence[Tensor]]
) -> RouterLosses:
    """`logits` is each sparse layer's [N, E], and `members` marks each modality's real tokens.

    `weights` has each layer's routers, or nothing if their orthogonality is not wanted. With one modality, the
    balance is that of all layers' tokens together, as in transformers.
    """
    stacked = torch.stack([layer.to(logits[0].device) for layer in logits])
    probabilities = stacked.softmax(-1)
    picked = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(top_k).indices, 1.0)
    masks = torch.stack(list(members)).to(stacked)
    shares = (masks / masks.sum(1, keepdim=True).clamp(min=1))[:, None, :, None]  # [modalities, 1, N, 1]

    def mean(values: Tensor) -> Tensor:
        return (values * shares).sum(2)

    loads, chances = mean(picked), mean(probabilities)  # [modalities, layers, E]
    if len(members) == 1:
        loads = loads.mean(1, keepdim=True)
    balance = stacked.shape[-1] * (loads * chances).sum() / len(logits)
    z = mean(stacked.logsumexp(-1, keepdim=True).square()).sum() / len(logits)
    apart = sum((_orthogonality(weight).to(z.device) for layer in weights for weight in layer), torch.zeros_like(z))
    return RouterLosses(balance, z, apart / len(logits))


def capped(logits: Tensor, spec: DecoderSpec) -> Tensor:
    return logits if spec.logit_cap is None else (logits / spec.logit_cap).tanh() * spec.logit_cap
