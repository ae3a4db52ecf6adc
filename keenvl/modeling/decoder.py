"""The one decoder that every family uses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from keenvl.configuration.description import DecoderSpec
from keenvl.modeling.layers.attention import Attention
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.experts import SparseMLP
from keenvl.modeling.layers.mlp import MLP
from keenvl.modeling.layers.norm import RMSNorm


def _fuses(block: Any, norm: RMSNorm, context: Context) -> bool:
    if not (context.takes_matvec() and type(block) in (Attention, MLP, SparseMLP)):
        return False
    return is_bare(norm, RMSNorm) and block.can_fuse(context)


class DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, spec: DecoderSpec, layer: int) -> None:
        super().__init__()
        sparse = spec.layers[layer]
        self.self_attn = Attention(spec, layer)
        self.mlp = SparseMLP(spec, sparse) if sparse else MLP(spec.hidden, spec.mlp_width, spec.mlp_bias)
        self.input_layernorm = RMSNorm(spec.hidden, spec.norm_eps)
        self.post_attention_layernorm = RMSNorm(spec.hidden, spec.norm_eps)

    def forward(self, hidden: Tensor, *, context: Context, with_logits: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """With `with_logits`, a sparse layer returns its router logits too."""
        hidden, context = hidden.contiguous(), context.on(hidden.device)
        if _fuses(self.self_attn, self.input_layernorm, context):
            hidden = self.self_attn.fused(hidden, self.input_layernorm, context)
        else:
            hidden = hidden + self.self_attn(self.input_layernorm(hidden, context.ops), context)

        if not with_logits and _fuses(self.mlp, self.post_attention_layernorm, context):
            return self.mlp.fused(hidden, self.post_attention_layernorm, context)
        out = self.mlp(self.post_attention_layernorm(hidden, context.ops), context)
        if isinstance(out, Tensor):
            return hidden + out
        return (hidden + out[0], out[1]) if with_logits else hidden + out[0]


class DecoderOutput(NamedTuple):
    last_hidden_state: Tensor
    hidden_states: tuple[Tensor, ...] | None
    router_logits: tuple[Tensor, ...] | None


class Decoder(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embed_tokens = nn.Embedding(spec.vocabulary, spec.hidden, spec.pad_token_id)
        self.layers = nn.ModuleList(DecoderLayer(spec, layer) for layer in range(len(spec.layers)))
        self.norm = RMSNorm(spec.hidden, spec.norm_eps)

    def forward(
        self,
        hidden: Tensor,
        context: Context,
        deepstack: Sequence[Tensor] = (),
        output_hidden_states: bool = False,
        output_router_logits: bool = False,
    ) -> DecoderOutput:
        """`deepstack[i]`, shaped like `hidden` [B, T, H], is added after layer i."""
        states, router_logits = [hidden] if output_hidden_states else [], []
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, context=context, with_logits=output_router_logits)
            if isinstance(hidden, tuple):
                hidden, logits = hidden
                router_logits.append(logits)
            if output_hidden_states:
                states.append(hidden)
            if index < len(deepstack):
                hidden = hidden + deepstack[index].to(hidden.device)
        hidden = self.norm(hidden, context.ops)
        return DecoderOutput(hidden, (*states[:-1], hidden) if states else None, tuple(router_logits) or None)
