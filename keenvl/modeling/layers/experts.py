import torch
from torch import Tensor, nn

from keenvl.configuration.description import DecoderSpec, SparseSpec
from keenvl.kernels.operands import ExpertWeights, Routing
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.mlp import MLP
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.router import Router


class Experts(nn.Module):
    """One group's gated MLPs, stacked."""

    def __init__(self, count: int, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * width, hidden))
        self.down_proj = nn.Parameter(torch.empty(count, hidden, width))

    @property
    def operand(self) -> ExpertWeights:
        return ExpertWeights(self.gate_up_proj, self.down_proj)

    def forward(self, x: Tensor, routing: Routing, context: Context) -> Tensor:
        return context.backends.run_experts(x, routing, self.operand, context.gradients)


class IdentityExperts(nn.Module):
    """What ERNIE has in a layer outside a modality's range: each expert hands its token back."""

    def forward(self, x: Tensor, routing: Routing, context: Context) -> Tensor:
        return (x * routing.weights.sum(-1, keepdim=True)).to(x.dtype)


class ExpertGroup(nn.Module):
    """A router and its experts."""

    gate: Router
    experts: Experts


class SparseMLP(ExpertGroup):
    """Routed experts, in one group or one for each modality, and shared experts that see every token.

    A token's modality is a mask on the device and never a branch, so the host does not wait for it.
    """

    def __init__(self, decoder: DecoderSpec, spec: SparseSpec) -> None:
        super().__init__()
        self.group_names = [group.name for group in spec.groups]
        for group in spec.groups:
            if group.name:
                self.add_module(group.name, ExpertGroup())
            holder = self.get_submodule(group.name)
            holder.gate = Router(decoder.hidden, spec)
            holder.experts = Experts(spec.experts, decoder.hidden, group.width) if group.width else IdentityExperts()
        self.shared_experts = MLP(decoder.hidden, spec.shared_width, decoder.mlp_bias) if spec.shared_width else None

    @property
    def groups(self) -> list[ExpertGroup]:
        return [getattr(self, name) if name else self for name in self.group_names]

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The output, and each token's router logits [N, E] within its own group."""
        tokens, (first, *others), is_visual = x.flatten(0, 1), self.groups, context.is_visual
        logits, routing = first.gate(tokens, context, None if is_visual is None else ~is_visual)
        out = first.experts(tokens, routing, context)
        if is_visual is not None:
            visual_logits, routing = others[0].gate(tokens, context, is_visual)
            out = out + others[0].experts(tokens, routing, context)
            logits = torch.where(is_visual[:, None], visual_logits, logits)
        out = out.view_as(x)
        return out if self.shared_experts is None else out + self.shared_experts(x, context), logits

    def can_fuse(self, context: Context) -> bool:
        group, shared = self.groups[0], self.shared_experts
        if context.is_visual is not None or not context.backends.allows_triton_experts:
            return False
        if not (is_bare(self, SparseMLP) and is_bare(group.gate, Router) and is_bare(group.experts, Experts)):
            return False
        return shared is None or (is_bare(shared, MLP) and shared.can_fuse(context))

    def fused(self, hidden: Tensor, norm: RMSNorm, context: Context) -> Tensor:
        """`hidden + self(norm(hidden))` on the matrix-vector kernels, for text tokens."""
        x, group = hidden.flatten(0, 1), self.groups[0]
        logits = context.triton.project(x, [group.gate.weight], norm.operand, dtype=torch.float32)
        routed = group.experts.operand, group.gate.pick(logits, context)
        shared = None if self.shared_experts is None else self.shared_experts.operand
        context.backends.record("experts", "triton")
        return context.triton.feed_forward(x, norm.operand, shared, routed).view_as(hidden)
