import torch
from torch import Tensor, nn

from keenvl.kernels.operands import Norm
from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import REFERENCE


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    @property
    def operand(self) -> Norm:
        return Norm(self.weight, self.eps)

    def forward(self, x: Tensor, ops: Ops = REFERENCE) -> Tensor:
        return ops.rms_norm(x, self.operand)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
