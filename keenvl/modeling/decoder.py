"""The one decoder that every family uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import MoeModelOutputWithPast

from keenvl.configuration.description import DecoderSpec, SparseSpec
from keenvl.modeling.layers.attention import Attention
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.experts import SparseMLP
from keenvl.modeling.layers.mlp import MLP
from keenvl.modeling.layers.norm import RMSNorm


def _fused(block: Any, hidden: Tensor, norm: RMSNorm, context: Context) -> Tensor | None:
    """`hidden + block(norm(hidden))` in a few kernels, where no module has to be called."""
    kind = type(block)
    has_kernels = context.ops.fuses if kind is SparseMLP else kind in (Attention, MLP) and context.takes_matvec()
    if has_kernels and is_bare(norm, RMSNorm) and is_bare(block, kind):
        return block.fused(hidden, norm, context)
    return None


class DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, spec: DecoderSpec, layer: int) -> None:
        super().__init__()
        own, hidden = spec.layers[layer], spec.hidden
        mlp = own.feed_forward
        self.self_attn = Attention(spec, layer)
        self.mlp = SparseMLP(hidden, mlp) if isinstance(mlp, SparseSpec) else MLP(hidden, mlp)
        self.input_layernorm = RMSNorm(hidden, own.norm_eps)
        self.post_attention_layernorm = RMSNorm(hidden, own.norm_eps)

    def forward(self, hidden: Tensor, *, context: Context, with_logits: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """With `with_logits`, a sparse layer returns its router logits too."""
        hidden, context = hidden.contiguous(), context.on(hidden.device)
        if (fused := _fused(self.self_attn, hidden, self.input_layernorm, context)) is not None:
            hidden = fused
        else:
            hidden = hidden + self.self_attn(self.input_layernorm(hidden, context.ops), context)

        if not with_logits and (fused := _fused(self.mlp, hidden, self.post_attention_layernorm, context)) is not None:
            return fused
        out = self.mlp(self.post_attention_layernorm(hidden, context.ops), context)
        if isinstance(out, Tensor):
            return hidden + out
        return (hidden + out[0], out[1]) if with_logits else hidden + out[0]


@dataclass
class DecoderOutput(MoeModelOutputWithPast):
    visual_tokens: Tensor | None = None  # [N], with `router_logits`: the tokens whose logits are the vision router's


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
        return DecoderOutput(
            last_hidden_state=hidden,
            hidden_states=(*states[:-1], hidden) if states else None,
            router_logits=tuple(router_logits) or None,
            visual_tokens=context.is_visual if router_logits else None,
        )
