"""A decoder layer: a mixer and a feed-forward block, each with its norms and the residual."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from keenvl.configuration.description import DecoderSpec, DeltaSpec, DenseSpec, SparseSpec
from keenvl.kernels.operands import DRAFT_SPAN
from keenvl.kernels.packing import is_ordered
from keenvl.modeling.layers.attention import Attention
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.delta import DeltaNet
from keenvl.modeling.layers.experts import Experts, SparseMLP
from keenvl.modeling.layers.mlp import MLP
from keenvl.modeling.layers.norm import RMSNorm, add_normed
from keenvl.modeling.layers.router import NormedRouter
from keenvl.modeling.layers.weights import Adaptable, unwrap_experts


def _fused(block: Any, hidden: Tensor, norm: RMSNorm, context: Context, adds_input: bool = True) -> Tensor | None:
    """`hidden + block(norm(hidden))` in a few kernels, where no module has to be called."""
    kind = type(block)
    if kind in (Attention, MLP):
        has_kernels = context.takes_matvec(DRAFT_SPAN)
    else:
        has_kernels = context.ops.fuses if kind is SparseMLP else kind is DeltaNet and context.takes_matvec()
    if not (has_kernels and is_bare(norm, RMSNorm) and is_bare(block, kind)):
        return None
    if (peers := block.peers) is None:
        return block.fused(hidden, norm, context, adds_input)
    # The input stays out of the sum, since another rank's shard may take the other path.
    if (part := block.fused(hidden, norm, context, False)) is None:
        return None
    return hidden + peers.add_up(part) if adds_input else peers.add_up(part)


def _called(block: nn.Module, hidden: Tensor, norm: RMSNorm, context: Context) -> Tensor:
    out = block(norm(hidden, context.ops), context)
    return out if isinstance(out, Tensor) else out[0]


def _after_norm(block: nn.Module, hidden: Tensor, norm: RMSNorm, context: Context) -> Tensor:
    """`block(norm(hidden))`."""
    if (fused := _fused(block, hidden, norm, context, adds_input=False)) is not None:
        return fused
    return _called(block, hidden, norm, context)


class DecoderLayer(GradientCheckpointingLayer, Adaptable):
    layer_scalar: Tensor

    def __init__(self, spec: DecoderSpec, layer: int) -> None:
        super().__init__()
        own, hidden = spec.layers[layer], spec.hidden
        mlp, self.spec = own.feed_forward, own

        def norm() -> RMSNorm:
            return RMSNorm(hidden, own.norm_eps, spec.norm_offset)

        if isinstance(own.mixer, DeltaSpec):
            self.linear_attn = DeltaNet(spec, layer)
        else:
            self.self_attn = Attention(spec, layer)
        self.mlp = SparseMLP(hidden, mlp) if isinstance(mlp, SparseSpec) else MLP(hidden, mlp)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        if own.post_norms:
            self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()
        if own.is_scaled:
            self.register_buffer("layer_scalar", torch.ones(1))
        if spec.per_layer_input is not None:
            self.per_layer_input_gate = nn.Linear(hidden, spec.per_layer_input.width, bias=False)
            self.per_layer_projection = nn.Linear(spec.per_layer_input.width, hidden, bias=False)
            self.post_per_layer_input_norm = norm()
        self.activation = mlp.activation if isinstance(mlp, DenseSpec) else "silu"
        if own.branch is not None:
            self.router = NormedRouter(hidden, own.branch, own.norm_eps)
            self.experts = Experts(own.branch.experts, hidden, own.branch.width, self.activation)
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm(), norm()
            self.pre_feedforward_layernorm_2 = norm()

    @property
    def mixer(self) -> Any:
        return self.linear_attn if isinstance(self.spec.mixer, DeltaSpec) else self.self_attn

    @property
    def expert_groups(self) -> list[Any]:
        """The modules that have `experts`: that for text, and then that for pictures if there is one."""
        return self.mlp.groups if isinstance(self.mlp, SparseMLP) else [self] if self.spec.branch else []

    def forward(
        self, hidden: Tensor, own_input: Tensor | None = None, *, context: Context, with_logits: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`own_input` is this layer's part of the per-layer inputs. `with_logits` adds its router's, if it has one."""
        hidden, context = hidden.contiguous(), context.on(hidden.device)
        if self.spec.post_norms:
            return self._with_post_norms(hidden, own_input, context, with_logits)
        if (fused := _fused(self.mixer, hidden, self.input_layernorm, context)) is not None:
            hidden = fused
        else:
            hidden = hidden + _called(self.mixer, hidden, self.input_layernorm, context)

        if not with_logits and (fused := _fused(self.mlp, hidden, self.post_attention_layernorm, context)) is not None:
            return fused
        out = self.mlp(self.post_attention_layernorm(hidden, context.ops), context)
        if isinstance(out, Tensor):
            return hidden + out
        return (hidden + out[0], out[1]) if with_logits else hidden + out[0]

    def _with_post_norms(
        self, hidden: Tensor, own_input: Tensor | None, context: Context, with_logits: bool
    ) -> Tensor | tuple[Tensor, Tensor]:
        mixed = _after_norm(self.self_attn, hidden, self.input_layernorm, context)
        hidden = add_normed(hidden, [(mixed, self.post_attention_layernorm)], context.ops)

        dense, scores = _after_norm(self.mlp, hidden, self.pre_feedforward_layernorm, context), None
        parts, outer = [(dense, self.post_feedforward_layernorm)], None
        if self.spec.branch is not None:
            routed, scores = self._run_branch(hidden.flatten(0, 1), context, with_logits)
            norms = self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2
            parts, outer = list(zip((dense, self.summed(routed).view_as(hidden)), norms, strict=True)), parts[0][1]
        if own_input is not None:
            hidden = add_normed(hidden, parts, context.ops, outer)
            gated = context.ops.activate(
                self.per_layer_input_gate(hidden), self.activation, own_input.to(hidden.device)
            )
            parts, outer = [(self.per_layer_projection(gated), self.post_per_layer_input_norm)], None
        hidden = add_normed(hidden, parts, context.ops, outer, self.layer_scalar if self.spec.is_scaled else None)
        return (hidden, scores) if with_logits and scores is not None else hidden

    def _run_branch(self, x: Tensor, context: Context, with_logits: bool) -> tuple[Tensor, Tensor | None]:
        norm, (experts, loras) = self.pre_feedforward_layernorm_2, unwrap_experts(self.experts)
        is_plain = context.ops.fuses and not with_logits and type(self.router) is NormedRouter
        scores, routing = None, self.router.fused(x, context) if is_plain else None
        if routing is None:
            scores, routing = self.router(x, context)
        on_matvec = context.takes_matvec() and context.backends.allows_triton_experts and not loras
        on_matvec = on_matvec and is_bare(experts, Experts) and is_bare(norm, RMSNorm)
        if on_matvec and not any(map(is_ordered, experts.operand.matrices)):
            context.backends.record("experts", "triton")
            with experts.on_device(experts.own(routing, is_dense=True), context) as routed:
                return context.triton.feed_forward(x, norm.operand, None, routed, adds_input=False), scores
        return experts(norm(x, context.ops), *routing, context=context, loras=loras), scores
