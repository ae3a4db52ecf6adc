"""The Triton back end where gradients are needed, or autocast decides the dtypes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from keenvl.kernels.fused.experts import experts
from keenvl.kernels.fused.packed import unpack
from keenvl.kernels.fused.rotary import rotate
from keenvl.kernels.operands import AttentionPlan, ExpertWeights, Norm, Rotation, Routing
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


class DifferentiableOps(ReferenceOps):
    name = "triton"

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        if x.dtype != norm.weight.dtype:
            return super().rms_norm(x, norm)
        return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)

    def rotate(self, x: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
        return _Rotate.apply(x if norm is None else self.rms_norm(x, norm).to(x.dtype), rotation)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, plan: AttentionPlan) -> Tensor:
        with sdpa_kernel(_ATTENTION):
            return super().attend(query, key, value, plan)

    def unpack(self, weight: Weight) -> Tensor:
        return unpack(weight)

    def experts(self, x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
        return experts(x, routing, weights, gradients=True)
