"""The gated DeltaNet, a mixer with a recurrent state."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from keenvl.configuration.description import DecoderSpec, DeltaSpec
from keenvl.kernels.operands import Norm
from keenvl.kernels.packing import format_of
from keenvl.kernels.recurrence import DeltaWeights
from keenvl.modeling.layers.context import Context
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.weights import Adaptable, projection_of, run_projections


class HeldWeight(nn.Module):
    """A weight that an operation reads. Calling the module gives it, so that offloading fetches it."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self) -> Tensor:
        return self.weight.view_as(self.weight)


class DeltaNet(Adaptable):
    def __init__(self, decoder: DecoderSpec, layer: int) -> None:
        super().__init__()
        spec, hidden = decoder.layers[layer].mixer, decoder.hidden
        assert isinstance(spec, DeltaSpec)
        self.spec, self.layer, self.eps = spec, layer, decoder.layers[layer].norm_eps
        heads, width = spec.value_heads, spec.value_heads * spec.value_width
        self.dt_bias, self.A_log = nn.Parameter(torch.ones(heads)), nn.Parameter(torch.zeros(heads))
        self.conv1d, self.norm = HeldWeight(spec.channels, 1, spec.taps), HeldWeight(spec.value_width)
        self.out_proj = nn.Linear(width, hidden, bias=False)
        self.widths = {"in_proj_qkv": spec.channels, "in_proj_z": width, "in_proj_b": heads, "in_proj_a": heads}
        for name, outputs in self.widths.items():
            self.add_module(name, nn.Linear(hidden, outputs, bias=False))

    @property
    def projections(self) -> list[nn.Module]:
        return [getattr(self, name) for name in self.widths]

    def forward(self, x: Tensor, context: Context) -> Tensor:
        projected = [it.flatten(0, 1) for it in run_projections(x, self.projections, context.ops)]
        mixed = self._mix(projected, context).unflatten(0, x.shape[:2])
        return self.summed(run_projections(mixed, (self.out_proj,), context.ops)[0])

    def fused(self, hidden: Tensor, norm: RMSNorm, context: Context, adds_input: bool = True) -> Tensor | None:
        """`hidden + self(norm(hidden))` on the matrix-vector kernels."""
        found = [it for it in map(projection_of, (*self.projections, self.out_proj)) if it]
        pairs = found[:2], found[2:4]  # one launch for the two wide matrices, and one for the two thin ones
        if len(found) <= len(self.widths) or any(format_of(a.weight) != format_of(b.weight) for a, b in pairs):
            return None
        x, project, projected = hidden.flatten(0, 1), context.triton.project, list[Tensor]()
        for pair in pairs:
            both = project(x, [it.weight for it in pair], norm.operand, adapters=[it.lora for it in pair])
            projected += both.split_with_sizes([it.weight.shape[0] for it in pair], dim=1)
        mixed, output, residual = self._mix(projected, context), found[-1], x if adds_input else None
        return project(mixed, [output.weight], residual=residual, adapters=[output.lora]).view_as(hidden)

    def _mix(self, projected: Sequence[Tensor], context: Context) -> Tensor:
        assert context.states is not None
        table, heads = context.states.on(projected[0].device), (self.spec.key_heads, self.spec.key_width)
        weights = DeltaWeights(self.conv1d()[:, 0], self.A_log, self.dt_bias, Norm(self.norm(), self.eps), *heads)
        if table.real is None:
            return context.ops.delta_rule(projected, weights, table, self.layer)
        out = torch.zeros_like(projected[1])
        if not len(table.real):
            return out
        return out.index_copy(
            0, table.real, context.ops.delta_rule([it[table.real] for it in projected], weights, table, self.layer)
        )
