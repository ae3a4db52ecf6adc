import functools

import torch
from torch import Tensor, nn

from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import Norm, upload
from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import REFERENCE
from keenvl.modeling.layers.context import is_bare


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, offset: float = 0.0) -> None:
        """It scales by `weight + offset`."""
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), 1 - offset))
        self.eps, self.offset = eps, offset

    @property
    def operand(self) -> Norm:
        return Norm(self.weight, self.eps, self.offset)

    def forward(self, x: Tensor, ops: Ops = REFERENCE) -> Tensor:
        return ops.rms_norm(x, self.operand)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


@functools.cache  # never evicted, because CUDA graphs point at them
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return upload([1] * width, device, dtype)


class WeightlessNorm(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def operand_for(self, x: Tensor) -> Norm:
        return Norm(_ones(x.shape[-1], x.dtype, x.device), self.eps)

    def forward(self, x: Tensor, ops: Ops = REFERENCE) -> Tensor:
        return ops.rms_norm(x, self.operand_for(x))


def add_normed(
    x: Tensor, parts: list[tuple[Tensor, RMSNorm]], ops: Ops, outer: RMSNorm | None = None, scale: Tensor | None = None
) -> Tensor:
    """`(x + outer(sum(norm(part)))) * scale`, for one part, or for two with an `outer` norm."""
    norms = [norm for _, norm in parts] + ([] if outer is None else [outer])
    is_alike = all((part.shape, part.dtype) == (x.shape, x.dtype) for part, _ in parts)
    if ops.fuses and is_alike and all(is_bare(norm, RMSNorm) and norm.weight.dtype == x.dtype for norm in norms):
        return triton_ops().add_normed(x, [part for part, _ in parts], [norm.operand for norm in norms], scale)
    first, *others = (norm(part, ops) for part, norm in parts)
    total = sum(others, first)
    x = x + (total if outer is None else outer(total, ops))
    return x if scale is None else x * scale.to(x.dtype)
