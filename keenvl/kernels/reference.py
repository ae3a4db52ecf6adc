"""Every operation in plain PyTorch: the definition of a right result, the CPU path, and the path with gradients."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from keenvl.kernels.operands import AttentionPlan, ExpertWeights, Norm, Rotation, Routing, Span

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class ReferenceOps:
    """The operations that layers call. A faster back end subclasses this and overrides what it has kernels for."""

    name = "torch"

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        return norm.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)).to(x.dtype)

    def activate(self, x: Tensor, activation: str, factor: Tensor | None = None) -> Tensor:
        """`activation(x)`, times `factor` in a gated MLP."""
        active = ACTIVATIONS[activation](x)
        return active if factor is None else active * factor

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        """Apply RoPE to [N, heads, D], after normalising each head if there is a `norm`."""
        wide = (x if norm is None else self.rms_norm(x, norm)).float()
        if rotation.adjacent:
            partner = wide.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partner = wide.roll(x.shape[-1] // 2, dims=-1)
        return (wide * rotation.cos[:, None] + partner * rotation.sin[:, None]).to(x.dtype)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
        """Attention of [B, T, Q, D] over [B, L, G, D]. Queries outside every span give zeros."""
        if plan.mask is not None:
            return _attention(query, key, value, mask=plan.mask.to(query.device))
        rows, length = key.shape[:2]
        if plan.spans == [Span(row, 0, length) for row in range(rows)]:
            return _attention(query, key, value, causal=plan.causal)

        past = length - query.shape[1]
        out = torch.zeros_like(query, memory_format=torch.contiguous_format)
        for row, start, stop in plan.spans:
            if stop > past:
                queries = slice(row, row + 1), slice(max(start - past, 0), stop - past)
                keys = slice(row, row + 1), slice(start, stop)
                out[queries] = _attention(query[queries], key[keys], value[keys], causal=plan.causal)
        return out

    def route(self, logits: Tensor, bias: Tensor | None, top_k: int, floor: float, members: Tensor | None) -> Routing:
        """Pick by probability plus `bias`, and weigh by probability alone. `members` marks this group's tokens."""
        probabilities = logits.softmax(-1)
        ids = (probabilities if bias is None else probabilities + bias.flatten()).topk(top_k, dim=-1).indices
        weights = probabilities.gather(-1, ids)
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=floor)
        if members is not None:
            ids, weights = ids.where(members[:, None], logits.shape[-1]), weights * members[:, None]
        return Routing(ids, weights)

    def experts(self, x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
        """The weighted sum of each token's experts, [N, H]."""
        picks = routing.ids.flatten()
        counts = torch.bincount(picks, minlength=len(weights.down)).tolist()
        out = torch.zeros_like(x, dtype=torch.float32)
        # One unbind has one backward; indexing each expert would make a full-size gradient for each.
        experts = zip(weights.gate_up.unbind(), weights.down.unbind(), picks.argsort().split(counts), strict=False)
        for gate_up, down, slots in experts:
            if len(slots):
                tokens = slots // routing.ids.shape[1]
                gate, up = F.linear(x[tokens], gate_up).chunk(2, dim=-1)
                out.index_add_(0, tokens, F.linear(F.silu(gate) * up, down) * routing.weights.flatten()[slots, None])
        return out.to(x.dtype)


def _attention(query: Tensor, key: Tensor, value: Tensor, causal: bool = False, mask: Tensor | None = None) -> Tensor:
    new, length = query.shape[1], key.shape[1]
    if causal and 1 < new < length:  # `is_causal` would align the queries with the first keys, not the last
        mask = torch.ones(new, length, dtype=torch.bool, device=query.device).tril(length - new)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    out = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal and new == length, enable_gqa=query.shape[1] != key.shape[1]
    )
    return out.transpose(1, 2)


REFERENCE = ReferenceOps()
