import contextlib
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keenvl.configuration.description import BranchSpec, SparseSpec
from keenvl.kernels.operands import Norm, Routing
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.norm import WeightlessNorm

# Up to here the matrix-vector kernel beats a matrix product with so few output columns.
_MATVEC_TOKENS = 64


def _score(x: Tensor, weight: Tensor, context: Context) -> Tensor:
    if context.takes_matvec(_MATVEC_TOKENS):
        return context.triton.project(x.contiguous(), [weight.contiguous()], dtype=torch.float32)
    dtypes = x.dtype, weight.dtype
    if context.ops.fuses and (dtypes[0] == dtypes[1] != torch.float32 or dtypes == (torch.bfloat16, torch.float32)):
        return context.triton.router_logits(x.contiguous(), weight.contiguous())
    kind = x.device.type
    with torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else contextlib.nullcontext():
        return F.linear(x.float(), weight.float())


class CorrectionBias(nn.Module):
    """Shifts which experts are picked, but not their weights. It balances load, and no gradient trains it."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.e_score_correction_bias = nn.Parameter(torch.zeros(1, experts, dtype=torch.float32), requires_grad=False)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """transformers' loader makes every weight trainable, and DDP would then wait for this one's gradient."""
        if param is not None:
            param.requires_grad = False
        super().register_parameter(name, param)

    def forward(self) -> Tensor:
        return self.e_score_correction_bias.detach()


class Router(nn.Module):
    """Scores one group's experts, in float32 whatever the model's dtype."""

    def __init__(self, hidden: int, spec: SparseSpec) -> None:
        super().__init__()
        self.spec = spec
        dtype = torch.float32 if spec.float32_router else None
        self.weight = nn.Parameter(torch.empty(spec.experts, hidden, dtype=dtype))
        self.moe_statics = CorrectionBias(spec.experts) if spec.correction_bias else None

    def forward(self, x: Tensor, context: Context, members: Tensor | None) -> tuple[Tensor, Routing]:
        logits = self.score(x, context)
        return logits, self.pick(logits, context, members)

    def score(self, x: Tensor, context: Context) -> Tensor:
        return _score(x, self.weight, context)

    def offsets(self) -> Tensor | None:
        return None if self.moe_statics is None else self.moe_statics()

    def pick(self, logits: Tensor, context: Context, members: Tensor | None = None) -> Routing:
        return context.ops.route(logits, self.offsets(), self.spec.top_k, self.spec.weight_floor, members)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow `model.to(...)` to another device but not to a narrower dtype, which would change the picks."""

        def never_narrowed(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.element_size() >= tensor.element_size() else tensor.to(moved.device)

        return super()._apply(never_narrowed if self.spec.float32_router else fn, recurse)


class Scores(nn.Linear):
    """A router's matrix, which the quantiser passes by."""


class NormedRouter(nn.Module):
    """Normalises the residual for itself, and multiplies each pick's weight by a number of its expert's."""

    def __init__(self, hidden: int, spec: BranchSpec, eps: float) -> None:
        super().__init__()
        self.top_k, self.norm, self.proj = spec.top_k, WeightlessNorm(eps), Scores(hidden, spec.experts, bias=False)
        self.scale = nn.Parameter(torch.ones(hidden))
        self.per_expert_scale = nn.Parameter(torch.ones(spec.experts))

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Routing]:
        """The probabilities of all experts, and the picks."""
        normed = self.norm(x, context.ops) * self.scale * x.shape[-1] ** -0.5
        logits = _score(normed, self.proj.weight, context) if is_bare(self.proj, Scores) else self.proj(normed).float()
        ids, weights = context.ops.route(logits, None, self.top_k, 0.0, None)
        return logits.softmax(-1), Routing(ids, weights * self.per_expert_scale[ids])

    def fused(self, x: Tensor, context: Context) -> Routing | None:
        if not (is_bare(self, NormedRouter) and is_bare(self.proj, Scores) and is_bare(self.norm, WeightlessNorm)):
            return None
        norm, ops = Norm(self.scale, self.norm.eps), context.triton
        if context.takes_matvec():
            logits = ops.project(x, [self.proj.weight], norm, dtype=torch.float32)
        else:
            logits = _score(ops.rms_norm(x, norm), self.proj.weight, context)
        return ops.route_scaled(logits, x.shape[-1] ** -0.5, self.top_k, self.per_expert_scale)
