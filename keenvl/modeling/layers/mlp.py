from torch import Tensor, nn

from keenvl.configuration.description import DenseSpec
from keenvl.kernels.operands import DenseWeights
from keenvl.kernels.packing import format_of, is_ordered
from keenvl.kernels.reference import REFERENCE
from keenvl.modeling.layers.context import Context
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.weights import Adaptable, projection_of, run_projections


class MLP(Adaptable):
    """A gated MLP: a dense layer's, or a sparse layer's shared experts."""

    def __init__(self, hidden: int, spec: DenseSpec) -> None:
        super().__init__()
        width, bias, self.activation = spec.width, spec.bias, spec.activation
        self.gate_proj = nn.Linear(hidden, width, bias=bias)
        self.up_proj = nn.Linear(hidden, width, bias=bias)
        self.down_proj = nn.Linear(width, hidden, bias=bias)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        ops = REFERENCE if context is None else context.ops
        gate, up = run_projections(x, (self.gate_proj, self.up_proj), ops)
        if context is not None and ops.fuses and projection_of(self.gate_proj):  # so no hook has seen `gate`
            gate = context.triton.gate_in_place(gate, self.activation, up)
        else:
            gate = ops.activate(gate, self.activation, up)
        del up
        return self.summed(self.down_proj(gate))

    def operand(self) -> DenseWeights | None:
        """None unless the matrix-vector kernels can read all three matrices, the first two side by side."""
        projections = map(projection_of, (self.gate_proj, self.up_proj, self.down_proj))
        weights = [found.weight for found in projections if found is not None and found.lora is None]
        is_readable = (
            len(weights) == 3 and format_of(weights[0]) == format_of(weights[1]) and not is_ordered(weights[2])
        )
        return DenseWeights(weights[0], weights[1], weights[2], self.activation) if is_readable else None

    def fused(self, hidden: Tensor, norm: RMSNorm, context: Context, adds_input: bool = True) -> Tensor | None:
        """`hidden + self(norm(hidden))` on the matrix-vector kernels."""
        weights, x, ops = self.operand(), hidden.flatten(0, 1), context.triton
        if weights is None or not (context.takes_matvec() or ops.suits_few_rows(x, norm.operand, weights.matrices)):
            return None
        return ops.feed_forward(x, norm.operand, weights, adds_input=adds_input).view_as(hidden)
