"""Experts for many tokens, forward and backward, with LoRA on the routed tokens."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from keenvl.kernels.fused.gates import activated, activation_slope
from keenvl.kernels.fused.grouped import grouped_outer, grouped_product, sum_picks
from keenvl.kernels.fused.launch import launch
from keenvl.kernels.fused.packed import experts_product
from keenvl.kernels.fused.routing import Picks, sort_picks
from keenvl.kernels.operands import ExpertWeights, LowRank, Routing, product_dtype
from keenvl.kernels.packing import Packed, Weight, stored

_are_unread = ContextVar("are_unread", default=False)


@contextlib.contextmanager
def results_unread() -> Iterator[None]:
    """For a pass that is run again for its gradients alone. Experts skip their second product, and give NaN."""
    token = _are_unread.set(True)
    try:
        yield
    finally:
        _are_unread.reset(token)


@triton.jit
def _gate_kernel(
    gate_up, ids, out, shares, d_inner, d_gate_up, d_shares,
    E: tl.constexpr, W: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Forward: out = activation(gate) * up. Backward: the same times the pick's share, and the gradients.
    pick = tl.program_id(0).to(tl.int64)
    if tl.load(ids + pick) >= E:
        return
    products = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, W, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside, wide = columns < W, pick * 2 * W + columns
        gate = tl.load(gate_up + wide, mask=inside, other=0).to(tl.float32)
        up = tl.load(gate_up + wide + W, mask=inside, other=0).to(tl.float32)
        active = activated(gate, ACTIVATION)
        inner = active * up
        if d_inner is not None:
            share = tl.load(shares + pick).to(tl.float32)
            incoming = tl.load(d_inner + pick * W + columns, mask=inside, other=0).to(tl.float32)
            products += incoming * inner
            tl.store(d_gate_up + wide, share * incoming * up * activation_slope(gate, ACTIVATION), mask=inside)
            tl.store(d_gate_up + wide + W, share * incoming * active, mask=inside)
            inner *= share
        tl.store(out + pick * W + columns, inner, mask=inside)
    if d_inner is not None:
        tl.store(d_shares + pick, tl.sum(products))


def _gate(
    gate_up: Tensor, ids: Tensor, experts: int, activation: str, backward: tuple[Tensor | None, ...] = (None,) * 4
) -> Tensor:
    picks, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty((picks, width))
    launch(_gate_kernel, (picks,), gate_up, ids, out, *backward, experts, width, activation, 512, num_warps=2)
    return out


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype == dtype else tensor.to(dtype, memory_format=torch.contiguous_format)).contiguous()


def _product(
    x: Tensor, weight: Weight, picks: Picks, backward: bool = False, uneven: bool = False, **options: Any
) -> Tensor:
    """`grouped_product` by a stack in any format, or if `backward`, by its transpose."""
    if isinstance(weight, Packed):
        return experts_product(x, weight, picks, backward=backward, uneven=uneven, **options)
    weight = _cast(weight, x.dtype)
    return grouped_product(x, weight.mT if backward else weight, picks, **options)


class _Matrix:
    """`weight + scale * up @ down`, which is never formed."""

    def __init__(self, weight: Weight, lora: LowRank | None, dtype: torch.dtype) -> None:
        self.weight, self.lora = weight, lora
        if lora is not None:
            self.down, self.up, self.scale = _cast(lora.down, dtype), _cast(lora.up, dtype), float(lora.scale)

    def _low(self, x: Tensor, picks: Picks) -> Tensor:
        return grouped_product(x, self.down, picks, scale=self.scale)

    def times(self, x: Tensor, picks: Picks) -> Tensor:
        return _product(x, self.weight, picks, lora=self.lora and (self._low(x, picks), self.up))

    def back(self, d_out: Tensor, picks: Picks) -> tuple[Tensor, Tensor | None]:
        """The gradients of the input and of `x @ down.T`."""
        d_low = None if self.lora is None else grouped_product(d_out, self.up.mT, picks, scale=self.scale)
        lora = None if d_low is None else (d_low, self.down.mT)
        return _product(d_out, self.weight, picks, backward=True, lora=lora), d_low

    def gradients(
        self, x: Tensor, d_out: Tensor, d_low: Tensor | None, picks: Picks, needed: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        d_weight = grouped_outer(d_out, x, picks, stored(self.weight)) if needed[0] else None
        if d_low is None or self.lora is None or not any(needed[1:]):
            return d_weight, None, None
        d_down = grouped_outer(d_low, x, picks, self.lora.down)
        return d_weight, d_down, grouped_outer(d_out, self._low(x, picks), picks, self.lora.up)


def _matrices(weights: ExpertWeights, dtype: torch.dtype) -> tuple[_Matrix, _Matrix]:
    return _Matrix(weights.gate_up, weights.gate_up_lora, dtype), _Matrix(weights.down, weights.down_lora, dtype)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, shares: Tensor, weights: ExpertWeights, *tensors: Any) -> Tensor:
        """`tensors` lists those in `weights` for autograd: each matrix, its LoRA down and its LoRA up."""
        (first, second), count = _matrices(weights, x.dtype), weights.down.shape[0]
        picks = sort_picks(ids, count)
        gate_up = first.times(x, picks)
        ctx.forms = [(getattr(it.weight, "packing", None), it.lora and it.lora.scale) for it in (first, second)]
        ctx.activation = weights.activation
        ctx.save_for_backward(x, ids, shares, gate_up, *picks, *tensors)
        if _are_unread.get():
            return x.new_full((), math.nan).expand_as(x)
        return sum_picks(second.times(_gate(gate_up, ids, count, ctx.activation), picks), ids, shares, count)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, shares, gate_up, order, counts, *tensors = ctx.saved_tensors
        first, second = (
            _Matrix(
                Packed(data, packing) if packing else data, None if up is None else LowRank(down, up, scale), x.dtype
            )
            for (packing, scale), (data, down, up) in zip(ctx.forms, (tensors[:3], tensors[3:]), strict=True)
        )
        picks, needed, d_out = Picks(order, counts), ctx.needs_input_grad, d_out.contiguous()
        d_inner, d_low = second.back(d_out, picks)
        d_gate_up, d_shares = torch.empty_like(gate_up), torch.zeros_like(shares)
        weighted_inner = _gate(gate_up, ids, len(counts), ctx.activation, (shares, d_inner, d_gate_up, d_shares))
        of_second = second.gradients(weighted_inner, d_out, d_low, picks, needed[7:])
        d_picks, d_low = first.back(d_gate_up, picks)
        of_first = first.gradients(x, d_gate_up, d_low, picks, needed[4:7])
        return sum_picks(d_picks, ids, None, len(counts)), None, d_shares, None, *of_first, *of_second


def experts(x: Tensor, routing: Routing, weights: ExpertWeights, gradients: bool) -> Tensor:
    ids, shares = routing.ids.contiguous(), routing.weights.contiguous()
    tokens = x.to(product_dtype(x.device, weights.down.dtype))
    if gradients or weights.gate_up_lora or weights.down_lora:
        pairs = zip(weights.matrices, (weights.gate_up_lora, weights.down_lora), strict=True)
        tensors = [tensor for weight, lora in pairs for tensor in (stored(weight), *(lora or (None, None))[:2])]
        return _Experts.apply(tokens.contiguous(), ids, shares, weights, *tensors).to(x.dtype)

    return run_groups(tokens.contiguous(), Routing(ids, shares), [weights]).to(x.dtype)


def run_groups(
    x: Tensor,
    routing: Routing,
    groups: Sequence[ExpertWeights],
    shared: Callable[[], Tensor] | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + shared() + experts(x)` for one or two groups without LoRA, routed as `route_groups` does.

    `shared` is called last, when the memory that a prompt takes is past its peak.
    """
    count = groups[0].down.shape[0]
    picks, results = sort_picks(routing.ids, count * len(groups)), None
    product = functools.partial(
        _product, picks=picks, uneven=len(groups) > 1
    )  # a picture's prompt may have little text
    for group, weights in enumerate(groups):
        inner = product(x, weights.gate_up, gate=weights.activation, group=group)
        results = product(inner, weights.down, out=results, group=group)
        del inner
    assert results is not None
    return sum_picks(results, *routing, count * len(groups), None if shared is None else shared(), residual)
