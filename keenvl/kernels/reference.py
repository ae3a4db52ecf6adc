"""Every operation in plain PyTorch: the definition of a right result, the CPU path, and the path with gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keenvl.kernels.operands import AttentionPlan, ExpertWeights, LowRank, Norm, Rotation, Routing, Span
from keenvl.kernels.packing import Packed, Weight, stored, unpack, with_data

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class ReferenceOps:
    """The operations that layers call. A faster back end subclasses this and overrides what it has kernels for."""

    name = "torch"
    fuses = False  # has the kernels for decoding, which have no backward pass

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

    def unpack(self, weight: Weight) -> Tensor:
        return unpack(weight)

    def linear(self, x: Tensor, weight: Packed) -> Tensor:
        """`x @ weight.T`. The unpacked weight is not kept for the backward pass."""
        return _PackedLinear.apply(x, weight, self)

    def project_with_lora(self, x: Tensor, weights: Sequence[Weight], loras: Sequence[LowRank]) -> list[Tensor]:
        """`x @ (weight + scale * up @ down).T` for each frozen weight."""
        outs = [F.linear(x, weight) if isinstance(weight, Tensor) else self.linear(x, weight) for weight in weights]
        extras = [F.linear(F.linear(x.to(lora.down.dtype), lora.down), lora.up) * lora.scale for lora in loras]
        return [(out + extra).to(out.dtype) for out, extra in zip(outs, extras, strict=True)]

    def experts(self, x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
        """The weighted sum of each token's experts, [N, H]."""
        picks, count = routing.ids.flatten(), weights.down.shape[0]
        counts = torch.bincount(picks, minlength=count).tolist()
        gate_up = self._by_expert(weights.gate_up, weights.gate_up_lora)
        down = self._by_expert(weights.down, weights.down_lora)
        out = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        for expert, slots in enumerate(picks.argsort().split(counts)[:count]):
            # The first expert always runs, so that the weights get a gradient even if no token picks them.
            if len(slots) or expert == 0:
                tokens = slots // routing.ids.shape[1]
                gate, up = gate_up(expert, x[tokens]).chunk(2, dim=-1)
                out.index_add_(0, tokens, down(expert, F.silu(gate) * up) * routing.weights.flatten()[slots, None])
        return out.to(x.dtype)

    def _by_expert(self, weight: Weight, lora: LowRank | None) -> Callable[[int, Tensor], Tensor]:
        # One unbind has one backward; indexing each expert would make a full-size gradient for each.
        matrices = stored(weight).unbind()
        downs, ups = (lora.down.unbind(), (lora.up * lora.scale).unbind()) if lora else ((), ())

        def multiply(expert: int, x: Tensor) -> Tensor:
            matrix = with_data(weight, matrices[expert])
            out = F.linear(x, matrix) if isinstance(matrix, Tensor) else self.linear(x, matrix)
            if lora:
                out = out + F.linear(F.linear(x.to(lora.down.dtype), downs[expert]), ups[expert]).to(out.dtype)
            return out

        return multiply


class _PackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Packed, ops: ReferenceOps) -> Tensor:
        ctx.weight, ctx.ops = weight, ops
        out = F.linear(x.to(weight.dtype), ops.unpack(weight))
        return out if torch.is_autocast_enabled(x.device.type) else out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        return d_out.to(ctx.weight.dtype) @ ctx.ops.unpack(ctx.weight), None, None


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
