"""The Triton back end where gradients are needed, or autocast decides the dtypes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from keenvl.kernels.fused.dequantize import unpack
from keenvl.kernels.fused.experts import experts
from keenvl.kernels.fused.rotary import rotate
from keenvl.kernels.fused.routing import route, route_backward
from keenvl.kernels.operands import (
    AttentionPlan,
    ExpertWeights,
    LowRank,
    Norm,
    Rotation,
    Routing,
    Segments,
    product_dtype,
)
from keenvl.kernels.packing import Weight
from keenvl.kernels.reference import ReferenceOps

# Not cuDNN, which takes up to 0.7 s to plan each length that it has not seen.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotation: Rotation) -> Tensor:
        ctx.rotation = rotation
        return rotate(x, rotation, None)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        return rotate(d_out.contiguous(), ctx.rotation._replace(sin=-ctx.rotation.sin), None), None


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        routing = route(logits, *options)
        ctx.experts = logits.shape[1]
        ctx.mark_non_differentiable(routing.ids)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*routing)
        return routing.ids, routing.weights

    @staticmethod
    def backward(ctx: Any, d_ids: None, d_shares: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_shares is None:
            return (None,) * 5
        return route_backward(Routing(*ctx.saved_tensors), d_shares.contiguous(), ctx.experts), *(None,) * 4


class _AdaptedProjections(torch.autograd.Function):
    """Frozen linear layers on one input, each with LoRA, in about half the launches of PEFT's modules.

    The factors are cast to the dtype of the product, as autocast would cast them.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: list[Weight], scales: list[float], *factors: Tensor) -> Any:
        downs, ups = factors[::2], [up.to(x.dtype) for up in factors[1::2]]
        down = (torch.cat(downs) if len(downs) > 1 else downs[0]).to(x.dtype)
        low = x @ down.T
        ctx.weights, ctx.scales, ctx.ranks = weights, scales, [up.shape[1] for up in ups]
        ctx.save_for_backward(x, low, down, *ups)
        parts = zip(weights, low.split(ctx.ranks, 1), ups, scales, strict=True)
        return tuple((x @ _as(weight, x).T).addmm_(own, up.T, alpha=scale) for weight, own, up, scale in parts)

    @staticmethod
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        x, low, down, *ups = ctx.saved_tensors
        d_low, d_ups = torch.empty_like(low), []
        for d_out, up, scale, own, d_own in zip(
            d_outs, ups, ctx.scales, low.split(ctx.ranks, 1), d_low.split(ctx.ranks, 1), strict=True
        ):
            d_own.addmm_(d_out, up, beta=0, alpha=scale)
            d_ups.append(torch.empty_like(up).addmm_(d_out.T, own, beta=0, alpha=scale))
        d_x = d_low @ down if ctx.needs_input_grad[0] else None
        for d_out, weight in zip(d_outs, ctx.weights, strict=True):
            if d_x is not None:
                d_x.addmm_(d_out, _as(weight, x))
        pairs = zip((d_low.T @ x).split(ctx.ranks), d_ups, strict=True)
        return d_x, None, None, *(gradient for pair in pairs for gradient in pair)


def _as(weight: Weight, x: Tensor) -> Tensor:
    return unpack(weight).to(x.dtype)


def _attend_in_segments(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None) -> Tensor:
    """PyTorch's causal flash attention for sequences that lie end to end, whose public wrapper changes by release."""
    heads = [it.to(product_dtype(query.device, query.dtype)) for it in (query, key, value)]
    sizes = segments.edges, segments.edges, len(query), len(query)
    out = torch.ops.aten._flash_attention_forward(*heads, *sizes, 0.0, True, False, scale=scale)[0]
    return out * segments.in_span[:, None, None]


class DifferentiableOps(ReferenceOps):
    name = "triton"

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        if x.dtype != norm.weight.dtype or norm.offset:
            return super().rms_norm(x, norm)
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        return _Rotate.apply(x if norm is None else self.rms_norm(x, norm).to(x.dtype), rotation)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
        if plan.segments is not None:
            return _attend_in_segments(query[0], key[0], value[0], plan.segments, plan.scale)[None]
        with sdpa_kernel(_ATTENTION):
            return super().attend(query, key, value, plan)

    def route(self, logits: Tensor, bias: Tensor | None, top_k: int, floor: float, members: Tensor | None) -> Routing:
        return Routing(*_Route.apply(logits, bias, top_k, floor, members))

    def project_with_lora(self, x: Tensor, weights: Sequence[Weight], loras: Sequence[LowRank]) -> list[Tensor]:
        tokens = x.flatten(0, -2).to(product_dtype(x.device, x.dtype))
        factors = [factor for lora in loras for factor in (lora.down, lora.up)]
        outs = _AdaptedProjections.apply(tokens, list(weights), [lora.scale for lora in loras], *factors)
        return [out.view(*x.shape[:-1], -1) for out in outs]

    def unpack(self, weight: Weight) -> Tensor:
        return unpack(weight)

    def experts(self, x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
        return experts(x, routing, weights, gradients=True)
