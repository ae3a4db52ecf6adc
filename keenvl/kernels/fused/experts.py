"""Experts for many tokens, forward and backward, with LoRA as two thin grouped products on the routed tokens."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.grouped import grouped_outer, grouped_product, sum_picks
from keenvl.kernels.fused.launch import launch
from keenvl.kernels.fused.packed import unpack
from keenvl.kernels.fused.routing import Picks, sort_picks
from keenvl.kernels.operands import ExpertWeights, Routing
from keenvl.kernels.packing import Packed, Weight, stored


@triton.jit
def _gate_kernel(
    gate_up, ids, out, shares, d_inner, d_gate_up, d_shares, E: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    # Forward: out = silu(gate) * up. Backward: the same times the pick's share, and the gradients.
    pick = tl.program_id(0).to(tl.int64)
    if tl.load(ids + pick) >= E:
        return
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, W, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside, wide = columns < W, pick * 2 * W + columns
        gate = tl.load(gate_up + wide, mask=inside, other=0).to(tl.float32)
        up = tl.load(gate_up + wide + W, mask=inside, other=0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        inner = gate * sigmoid * up
        if d_inner is not None:
            share = tl.load(shares + pick).to(tl.float32)
            incoming = tl.load(d_inner + pick * W + columns, mask=inside, other=0).to(tl.float32)
            products += incoming * inner
            tl.store(d_gate_up + wide, share * incoming * up * sigmoid * (1 + gate * (1 - sigmoid)), mask=inside)
            tl.store(d_gate_up + wide + W, share * incoming * gate * sigmoid, mask=inside)
            inner *= share
        tl.store(out + pick * W + columns, inner, mask=inside)
    if d_inner is not None:
        tl.store(d_shares + pick, tl.sum(products))


def _gate(gate_up: Tensor, ids: Tensor, experts: int, backward: tuple[Tensor | None, ...] = (None,) * 4) -> Tensor:
    picks, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((picks, width))
    launch(_gate_kernel, (picks,), gate_up, ids, out, *backward, experts, width, 512, num_warps=2)
    return out


class _Matrix(NamedTuple):
    """`weight + up @ down`, which is never formed. A quantised weight is unpacked for one product at a time."""

    weight: Weight
    down: Tensor | None
    up: Tensor | None

    def times(self, x: Tensor, picks: Picks) -> Tensor:
        out = grouped_product(x, unpack(self.weight, picks.counts), picks)
        if self.down is not None and self.up is not None:
            grouped_product(grouped_product(x, self.down, picks), self.up, picks, add_to=out)
        return out

    def back(self, d_out: Tensor, picks: Picks) -> tuple[Tensor, Tensor | None]:
        """The gradients of the input and of LoRA's thin vector."""
        d_in, d_low = grouped_product(d_out, unpack(self.weight, picks.counts).mT, picks), None
        if self.down is not None and self.up is not None:
            d_low = grouped_product(d_out, self.up.mT, picks)
            grouped_product(d_low, self.down.mT, picks, add_to=d_in)
        return d_in, d_low

    def gradients(
        self, x: Tensor, d_out: Tensor, d_low: Tensor | None, picks: Picks, needed: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        d_weight = grouped_outer(d_out, x, picks) if needed[0] else None
        if d_low is None or self.down is None or not any(needed[1:]):
            return d_weight, None, None
        return (
            d_weight,
            grouped_outer(d_low, x, picks),
            grouped_outer(d_out, grouped_product(x, self.down, picks), picks),
        )


def _matrices(packings: tuple[Any, ...], tensors: tuple[Any, ...]) -> list[_Matrix]:
    triples = zip(packings, (tensors[:3], tensors[3:]), strict=True)
    return [_Matrix(Packed(data, packing) if packing else data, down, up) for packing, (data, down, up) in triples]


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, shares: Tensor, packings: tuple[Any, ...], *tensors: Any) -> Tensor:
        """`tensors` is the weight, LoRA down and LoRA up of the first matrix, then of the second."""
        (first, second), count = _matrices(packings, tensors), len(tensors[0])
        picks = sort_picks(ids, count)
        gate_up = first.times(x, picks)
        ctx.packings = packings
        ctx.save_for_backward(x, ids, shares, gate_up, *picks, *tensors)
        return sum_picks(second.times(_gate(gate_up, ids, count), picks), ids, shares, count)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, shares, gate_up, order, counts, *tensors = ctx.saved_tensors
        (first, second), picks, needed = (
            _matrices(ctx.packings, tuple(tensors)),
            Picks(order, counts),
            ctx.needs_input_grad,
        )
        d_out = d_out.contiguous()
        d_inner, d_low = second.back(d_out, picks)
        d_gate_up, d_shares = torch.empty_like(gate_up), torch.zeros_like(shares)
        weighted_inner = _gate(gate_up, ids, len(counts), (shares, d_inner, d_gate_up, d_shares))
        of_second = second.gradients(weighted_inner, d_out, d_low, picks, needed[7:])
        d_picks, d_low = first.back(d_gate_up, picks)
        of_first = first.gradients(x, d_gate_up, d_low, picks, needed[4:7])
        return sum_picks(d_picks, ids, None, len(counts)), None, d_shares, None, *of_first, *of_second


def experts(x: Tensor, routing: Routing, weights: ExpertWeights, gradients: bool) -> Tensor:
    ids, shares, count = routing.ids.contiguous(), routing.weights.contiguous(), weights.down.shape[0]
    dtype = weights.down.dtype
    if isinstance(weights.down, Tensor) and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)

    def ready(tensor: Tensor) -> Tensor:
        return (tensor.to(dtype) if tensor.is_floating_point() else tensor).contiguous()

    tensors: list[Tensor | None] = []
    for weight, lora in zip(weights[:2], weights[2:], strict=True):
        tensors += [ready(stored(weight)), *((ready(lora.down), ready(lora.up * lora.scale)) if lora else (None, None))]
    packings = tuple(getattr(weight, "packing", None) for weight in weights[:2])
    if gradients or weights.gate_up_lora or weights.down_lora:
        return _Experts.apply(ready(x), ids, shares, packings, *tensors).to(x.dtype)

    first, second = _matrices(packings, tuple(tensors))
    picks = sort_picks(ids, count)
    inner = grouped_product(ready(x), unpack(first.weight, picks.counts), picks, gated=True)
    return sum_picks(second.times(inner, picks), ids, shares, count).to(x.dtype)
