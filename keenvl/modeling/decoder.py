"""The one decoder that every family uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import MultimodalMoeBaseModelOutputWithPast
from transformers.utils import can_return_tuple

from keenvl.configuration.description import DecoderSpec, SparseSpec, context_of
from keenvl.engine.batch import DeviceBatch
from keenvl.engine.cache import KVLayer, adopt, commit, ledger_of
from keenvl.engine.tokens import UNKNOWN
from keenvl.kernels.backends import Backends
from keenvl.kernels.operands import AttentionPlan, PageTable, upload
from keenvl.modeling.inputs.arguments import (
    OUTPUT_FLAGS,
    check_context,
    drop_unread,
    one_input,
    read_expert_types,
    read_ids,
    require_packing_positions,
)
from keenvl.modeling.inputs.masks import plan_attention, real_columns
from keenvl.modeling.inputs.prompt import override_positions, tabulate
from keenvl.modeling.layers.attention import Attention
from keenvl.modeling.layers.context import Context, is_bare
from keenvl.modeling.layers.experts import SparseMLP
from keenvl.modeling.layers.mlp import MLP
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.recording import Recording, asked_for
from keenvl.modeling.layers.rope import rotation_for
from keenvl.modeling.part import Part
from keenvl.modeling.ranks import device_of, shares_gradients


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
        mlp, self.spec = own.feed_forward, own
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
            hidden = hidden + self.self_attn(self.input_layernorm(hidden, context.ops), context)[0]

        if not with_logits and (fused := _fused(self.mlp, hidden, self.post_attention_layernorm, context)) is not None:
            return fused
        out = self.mlp(self.post_attention_layernorm(hidden, context.ops), context)
        if isinstance(out, Tensor):
            return hidden + out
        return (hidden + out[0], out[1]) if with_logits else hidden + out[0]


@dataclass
class DecoderOutput(MultimodalMoeBaseModelOutputWithPast):
    visual_tokens: Tensor | None = None  # [N], with `router_logits`: the tokens whose logits are the vision router's


class Decoder(Part):
    def __init__(self, spec: DecoderSpec, config: PreTrainedConfig, backends: Backends) -> None:
        super().__init__()
        self._spec, self.config, self.backends = spec, config, backends
        self._stated_context = config.max_position_embeddings
        self.embed_tokens = nn.Embedding(spec.vocabulary, spec.hidden, spec.pad_token_id)
        self.layers = nn.ModuleList(DecoderLayer(spec, layer) for layer in range(len(spec.layers)))
        self.norm = RMSNorm(spec.hidden, spec.norm_eps)

    @property
    def spec(self) -> DecoderSpec:
        """It follows what scripts change in a loaded model: they take layers out, or lengthen the context."""
        layers: Any = self.layers
        if len(layers) != len(self._spec.layers):
            if any(layer.mixer.kv_layer is not None for layer in self._spec.layers):
                raise ValueError("This model's layers share keys and values, so none can be added or taken out.")
            self._spec = replace(self._spec, layers=tuple(layer.spec for layer in layers))
            for index, layer in enumerate(layers):
                layer.self_attn.kv_layer, layer.self_attn.rope = index, self._spec.ropes.index(layer.spec.mixer.rope)
        if (stated := vars(self.config)["max_position_embeddings"]) != self._stated_context:
            self._spec, self._stated_context = replace(self._spec, context=context_of(vars(self.config))), stated
        return self._spec

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embed_tokens = value

    def embed(self, ids: Tensor) -> Tensor:
        weight = self.embed_tokens.weight
        return self.embed_tokens(ids if weight.is_meta else ids.to(device_of(weight)))

    def open_cache(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        """The cache that a pass is to use, if any, with our layers in it."""
        if self.training and torch.is_grad_enabled() and any(layer.gradient_checkpointing for layer in self.layers):
            if cache is not None:
                raise ValueError("A cache cannot be used with gradient checkpointing, which runs each layer twice.")
            return None
        if cache is None and (self.config.use_cache and not self.training if use_cache is None else use_cache):
            cache = DynamicCache()
        if cache is not None:
            adopt(cache, len(self.layers))
        return cache

    def follow(
        self,
        cache: Cache | None,
        shape: Sequence[int],
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        may_exceed_context: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        """For [B, T] tokens after those in `cache`: which are not padding, and each row's first position."""
        (rows, new), past = shape, 0 if cache is None else cache.get_seq_length()
        first_positions = ledger_of(cache).tokens["next_position"][:, -1] if past else np.zeros(rows, dtype=np.int64)
        if len(first_positions) != rows:
            raise ValueError(f"The cache holds {len(first_positions)} rows, and the input has {rows}.")
        real = real_columns(attention_mask, rows, past + new)
        check_context(real, position_ids, self.spec.context, may_exceed_context)
        return real[:, past:], first_positions

    @torch.compiler.disable
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        tokens: np.ndarray | None = None,
        deepstack: Sequence[Tensor] = (),
        batch: DeviceBatch | None = None,
        **kwargs: Any,
    ) -> DecoderOutput:
        """Takes what transformers' text model takes.

        The backbone also passes the `tokens` (TOKEN [B, T]) that it has laid out, or the runner's `batch`, and
        `deepstack[i]`, shaped like the embeddings, to be added after layer i.
        """
        given = one_input(input_ids, inputs_embeds)
        if batch is not None:
            return self._run(given, deepstack, batch.positions, batch.is_visual, batch.tables, None)
        cache = self.open_cache(kwargs.pop("past_key_values", None) if cache is None else cache, use_cache)
        (rows, new), past = given.shape[:2], 0 if cache is None else cache.get_seq_length()
        if tokens is None:
            ids = np.full((rows, new), UNKNOWN) if input_ids is None else read_ids(input_ids, self.config.vocab_size)
            real, first_positions = self.follow(cache, ids.shape, attention_mask, position_ids)
            is_visual = read_expert_types(kwargs.pop("moe_mm_token_type_ids", None), np.zeros_like(real), past)
            tokens = tabulate(ids, real, is_visual & real, (), first_positions)
            if position_ids is not None:
                override_positions(tokens, position_ids)
        hidden = self.embed(given) if inputs_embeds is None else inputs_embeds
        if (places := kwargs.pop("visual_pos_masks", None)) is not None:
            levels = kwargs.pop("deepstack_visual_embeds", None) or ()
            deepstack = [torch.zeros_like(hidden).masked_scatter(places[..., None], it.to(hidden)) for it in levels]
        drop_unread(kwargs)
        require_packing_positions(kwargs, position_ids)

        fields = upload(np.dstack([tokens["position"], tokens["is_visual"]]), hidden.device).flatten(0, 1)
        # The vision experts run on no tokens if another rank may be waiting for their gradients.
        has_visual = tokens["is_visual"].any() or shares_gradients(self)
        plan = plan_attention(attention_mask, position_ids, rows, past, new)
        flags = (asked_for(name, kwargs, self.config) for name in OUTPUT_FLAGS)
        layers = None if cache is None else cache.layers
        out = self._run(hidden, deepstack, fields[:, :3], fields[:, 3] if has_visual else None, plan, layers, *flags)
        if cache is not None:
            commit(cache, tokens)
        return DecoderOutput(cache=cache, **out)

    def _run(
        self,
        hidden: Tensor,
        deepstack: Sequence[Tensor],
        positions: Tensor,
        is_visual: Tensor | None,
        attention: AttentionPlan | dict[int, PageTable],
        cache: list[KVLayer] | None,
        hidden_states: Any = False,
        attentions: bool = False,
        with_logits: bool = False,
    ) -> DecoderOutput:
        """The layers on `hidden` [B, T, H]. `positions` and `is_visual` describe those tokens, flattened."""
        gradients, router_logits = torch.is_grad_enabled(), []
        record = Recording(self.backends.ops_for(hidden, gradients), len(self.layers), hidden_states, attentions)
        context = Context(
            backends=self.backends,
            ops=record.ops,
            gradients=gradients,
            rotations=[rotation_for(rope, positions) for rope in self.spec.ropes],
            attention=attention,
            cache=cache,
            is_visual=is_visual.bool() if is_visual is not None and self.spec.has_vision_experts else None,
        )
        record.keep(hidden)
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, context=context, with_logits=with_logits)
            if isinstance(hidden, tuple):
                hidden, logits = hidden
                router_logits.append(logits)
            record.keep(hidden)
            if index < len(deepstack):
                hidden = hidden + deepstack[index].to(hidden.device)
        hidden = self.norm(hidden, context.ops)
        return DecoderOutput(
            last_hidden_state=hidden,
            router_logits=tuple(router_logits) or None,
            visual_tokens=context.is_visual if router_logits else None,
            **record.outputs(hidden),
        )
