from torch import Tensor, nn

from keenvl.kernels.operands import DenseWeights
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.norm import RMSNorm


class MLP(nn.Module):
    """A SiLU-gated MLP: a dense layer's, or a sparse layer's shared experts."""

    def __init__(self, hidden: int, width: int, bias: bool) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, width, bias=bias)
        self.up_proj = nn.Linear(hidden, width, bias=bias)
        self.down_proj = nn.Linear(width, hidden, bias=bias)

    @property
    def operand(self) -> DenseWeights:
        return DenseWeights(self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.down_proj(context.ops.activate(self.gate_proj(x), "silu", self.up_proj(x)))

    def can_fuse(self, context: Context) -> bool:
        return is_bare(self, MLP) and all(is_bare(projection, nn.Linear) for projection in self.children())

    def fused(self, hidden: Tensor, norm: RMSNorm, context: Context) -> Tensor:
        """`hidden + self(norm(hidden))` on the matrix-vector kernels."""
        return context.triton.feed_forward(hidden.flatten(0, 1), norm.operand, self.operand).view_as(hidden)
