"""Every operation in plain PyTorch: the definition of a right result, the CPU path, and the path with gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from keenvl.kernels.byte_cache import from_bytes, to_bytes
from keenvl.kernels.operands import (
    AttentionPlan,
    DrawParams,
    ExpertWeights,
    LowRank,
    Norm,
    PageTable,
    Rotation,
    Routing,
    Span,
)
from keenvl.kernels.packing import Packed, Weight, stored, unpack, with_data
from keenvl.kernels.recurrence import delta_rule

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_MASKED_QUERIES = 256  # at a time, so that a mask takes memory linear in the keys


class ReferenceOps:
    """`Ops` in PyTorch. A faster back end subclasses this and overrides what it has kernels for."""

    name = "torch"
    fuses = False

    delta_rule = staticmethod(delta_rule)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
        if norm.offset:  # which half precision would round much of the weight away against
            return (unit * (norm.weight.float() + norm.offset)).to(torch.promote_types(x.dtype, norm.weight.dtype))
        return norm.weight * unit.to(x.dtype)

    def activate(self, x: Tensor, activation: str, factor: Tensor | None = None) -> Tensor:
        active = ACTIVATIONS[activation](x)
        return active if factor is None else active * factor

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        wide = (x if norm is None else self.rms_norm(x, norm)).float()
        partner = wide.unflatten(-1, (-1, rotation.pairing)).roll(rotation.pairing // 2, dims=-1).flatten(-2)
        return (wide * rotation.cos[:, None] + partner * rotation.sin[:, None]).to(x.dtype)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
        if plan.mask is not None:
            mask = _within_window(with_keys_ahead(plan.mask.to(query.device), plan.ahead), plan.window)
            return _attention(query, key, value, mask, scale=plan.scale)

        def attention(queries: tuple[slice, ...], keys: tuple[slice, ...]) -> Tensor:
            heads, ahead = (query[queries], key[keys], value[keys]), None if plan.ahead is None else plan.ahead[queries]
            if plan.causal:
                return _causal_attention(*heads, plan.window, plan.scale, ahead)
            return _attention(*heads, scale=plan.scale)

        rows, length = key.shape[:2]
        if plan.spans == [Span(row, 0, length) for row in range(rows)]:
            return attention((), ())

        past = length - query.shape[1]
        out = torch.zeros_like(query, memory_format=torch.contiguous_format)
        for row, start, stop in plan.spans:
            if stop > past:
                queries = slice(row, row + 1), slice(max(start - past, 0), stop - past)
                keys = slice(row, row + 1), slice(start, stop)
                out[queries] = attention(queries, keys)
        return out

    def attend_paged(
        self,
        query: Tensor,
        new: tuple[Tensor, Tensor] | None,
        rotation: Rotation,
        norms: tuple[Norm, ...] | None,
        table: PageTable,
        layer: int,
        window: int | None = None,
        scale: float | None = None,
        ahead: Tensor | None = None,
    ) -> Tensor:
        (query_norm, key_norm, *value_norm), store = norms or (None, None), table.stores[layer].flatten(0, -4)
        query, is_bytes = self.rotate(query, rotation, query_norm), store.dtype == torch.int8
        if new is not None:
            count = table.extents[-1].start + table.extents[-1].tokens
            value = self.rms_norm(new[1], value_norm[0]) if value_norm and value_norm[0] else new[1]
            heads = torch.stack([self.rotate(new[0], rotation, key_norm), value], dim=1)
            store[table.slots[:count]] = to_bytes(heads[:count]) if is_bytes else heads[:count].to(store.dtype)
        for tokens, slots, rows in table.runs:
            held = from_bytes(store[slots], query.shape[-1], query.dtype) if is_bytes else store[slots].to(query.dtype)
            key, value = held.unflatten(0, (rows, -1)).unbind(2)
            own, reach = query[tokens].unflatten(0, (rows, -1)), None if ahead is None else ahead[tokens].view(rows, -1)
            query[tokens] = _causal_attention(own, key, value, window, scale, reach).flatten(0, 1)
        return query

    def exponential_noise(self, seeds: Sequence[int], like: Tensor) -> Tensor:
        noise = torch.empty_like(like)
        for row, seed in zip(noise, seeds, strict=True):
            row.exponential_(generator=torch.Generator(noise.device).manual_seed(seed))
        return noise

    def draw(self, scores: Tensor, noise: Tensor, params: Sequence[DrawParams]) -> Tensor:
        peaks = scores.amax(1, keepdim=True)
        weights = torch.stack(list(map(_weights_to_draw_by, scores - peaks, params)))
        return (weights / noise).argmax(1) * peaks[:, 0].isfinite()

    def route(self, logits: Tensor, bias: Tensor | None, top_k: int, floor: float, members: Tensor | None) -> Routing:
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
        return _PackedLinear.apply(x, weight, self)

    def project_with_lora(self, x: Tensor, weights: Sequence[Weight], loras: Sequence[LowRank]) -> list[Tensor]:
        outs = [F.linear(x, weight) if isinstance(weight, Tensor) else self.linear(x, weight) for weight in weights]
        extras = [F.linear(F.linear(x.to(lora.down.dtype), lora.down), lora.up) * lora.scale for lora in loras]
        return [(out + extra).to(out.dtype) for out, extra in zip(outs, extras, strict=True)]

    def experts(self, x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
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
                inner = ACTIVATIONS[weights.activation](gate) * up
                out.index_add_(0, tokens, down(expert, inner) * routing.weights.flatten()[slots, None])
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


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    out = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return out.transpose(1, 2)


def _within_window(mask: Tensor, window: int | None) -> Tensor:
    """`mask` [..., T, L] without the keys that lie `window` or more before their query."""
    if window is None:
        return mask
    new, length = mask.shape[-2:]
    too_old = torch.ones(new, length, dtype=torch.bool, device=mask.device).tril(length - new - window)
    return mask.masked_fill(too_old, False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min)


def with_keys_ahead(mask: Tensor, ahead: Tensor | None, own_key: int | None = None) -> Tensor:
    """`mask` [B, 1, T, L], in which each query also sees `ahead` [B, T] keys after its own. By default those end it."""
    if ahead is None:
        return mask
    new, length = mask.shape[-2:]
    first = length - new if own_key is None else own_key
    later = torch.arange(-first, length - first, device=mask.device) - torch.arange(new, device=mask.device)[:, None]
    return mask | ((later > 0) & (later <= ahead[:, None, :, None]))


def _causal_attention(
    query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, ahead: Tensor | None
) -> Tensor:
    new, length = query.shape[1], key.shape[1]
    most_ahead = 0 if ahead is None or new == 1 else int(ahead.max())
    if new in (1, length) and (window is None or length <= window) and not most_ahead:
        return _attention(query, key, value, causal=new > 1, scale=scale)
    # `is_causal` would align the queries with the first keys, not the last.
    parts = []
    for done in range(0, new, _MASKED_QUERIES):
        own, first = slice(done, done + _MASKED_QUERIES), length - new + done
        start, count = 0 if window is None else max(0, first + 1 - window), min(_MASKED_QUERIES, new - done)
        stop = min(first + count + most_ahead, length)
        mask = torch.ones(count, stop - start, dtype=torch.bool, device=query.device).tril(first - start)
        if ahead is not None and most_ahead:
            mask = with_keys_ahead(mask, ahead[:, own], first - start)
        mask = mask if window is None else mask.triu(first - start + 1 - window)
        parts.append(_attention(query[:, own], key[:, start:stop], value[:, start:stop], mask, scale=scale))
    return torch.cat(parts, dim=1)


def _weights_to_draw_by(scores: Tensor, params: DrawParams) -> Tensor:
    """Each token's probability, up to a factor, from one row of scores whose best is 0."""
    weights = (scores * params.sharpness).exp()
    if params.top_k and params.top_k < len(scores):
        weights *= scores >= scores.topk(params.top_k).values[-1]
    if params.top_p < 1:
        order = scores.argsort(stable=True).flip(0)  # of equal scores the later ranks higher, as in transformers
        totals = weights[order].cumsum(0)
        weights[order[1:]] *= totals[:-1] < params.top_p * totals[-1]
    return weights


REFERENCE = ReferenceOps()
