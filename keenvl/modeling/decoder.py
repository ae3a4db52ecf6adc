"""The one decoder that every family uses."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.modeling_outputs import MultimodalMoeBaseModelOutputWithPast
from transformers.utils import can_return_tuple

from keenvl.configuration.description import DecoderSpec, DeltaSpec, context_of
from keenvl.engine.batch import DeviceBatch
from keenvl.engine.cache import KVLayer, adopt, commit, ledger_of
from keenvl.engine.model import StateSpec
from keenvl.engine.tokens import PADDING, UNKNOWN
from keenvl.kernels.backends import Backends
from keenvl.kernels.operands import AttentionPlan, PageTable, upload
from keenvl.kernels.ops import Ops
from keenvl.kernels.recurrence import StateTable
from keenvl.kernels.reference import REFERENCE
from keenvl.modeling.inputs.arguments import (
    OUTPUT_FLAGS,
    check_context,
    drop_unread,
    one_input,
    read_expert_types,
    read_ids,
    require_packing_positions,
)
from keenvl.modeling.inputs.masks import document_spans, plan_attention, real_columns
from keenvl.modeling.inputs.prompt import override_positions, tabulate
from keenvl.modeling.inputs.states import plan_states
from keenvl.modeling.layers.block import DecoderLayer
from keenvl.modeling.layers.context import Context
from keenvl.modeling.layers.embedding import ScaledEmbedding, ids_of
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.layers.recording import Recording, asked_for
from keenvl.modeling.layers.rope import rotation_for
from keenvl.modeling.part import Part
from keenvl.modeling.ranks import device_of, shares_gradients
from keenvl.modeling.recomputing import Recomputation


@dataclass
class DecoderOutput(MultimodalMoeBaseModelOutputWithPast):
    visual_tokens: Tensor | None = None  # [N], with `router_logits`: the tokens whose logits are the vision router's


def _never_reentrant(layer: Any) -> None:
    """A reentrant checkpoint would cut the keys and values that a layer lends off from their gradients."""
    function = getattr(layer, "_gradient_checkpointing_func", None)
    if isinstance(function, functools.partial) and function.keywords.get("use_reentrant") is not False:
        layer._gradient_checkpointing_func = functools.partial(function, use_reentrant=False)


class Described(NamedTuple):
    """What the layers need to know of each token, besides its embedding."""

    positions: Tensor  # [N, 3]
    is_visual: Tensor | None  # [N]
    ahead: Tensor | None  # [N]
    per_layer_inputs: Tensor | None  # [B, T, layers, width]
    states: StateTable | None


class Decoder(Part):
    def __init__(self, spec: DecoderSpec, config: PreTrainedConfig, backends: Backends) -> None:
        super().__init__()
        self._spec, self.config, self.backends = spec, config, backends
        self._stated_context, self._recomputation = config.max_position_embeddings, Recomputation()
        table = spec.vocabulary, spec.hidden, spec.pad_token_id
        is_plain = spec.embedding_scale == 1
        self.embed_tokens = nn.Embedding(*table) if is_plain else ScaledEmbedding(*table, spec.embedding_scale)
        self.layers = nn.ModuleList(DecoderLayer(spec, layer) for layer in range(len(spec.layers)))
        self.norm = RMSNorm(spec.hidden, spec.norm_eps, spec.norm_offset)
        if (extra := spec.per_layer_input) is not None:
            width = len(spec.layers) * extra.width
            self.embed_tokens_per_layer = ScaledEmbedding(extra.vocabulary, width, spec.pad_token_id, extra.width**0.5)
            self.per_layer_model_projection = nn.Linear(spec.hidden, width, bias=False)
            self.per_layer_projection_norm = RMSNorm(extra.width, spec.norm_eps)

    @property
    def spec(self) -> DecoderSpec:
        """It follows what scripts change in a loaded model: they take layers out, or lengthen the context."""
        layers: Any = self.layers
        if len(layers) != len(self._spec.layers):
            if self._spec.borrowers:
                raise ValueError("This model's layers share keys and values, so none can be added or taken out.")
            if self._spec.per_layer_input is not None:
                raise ValueError("This model has an input for each layer, so none can be added or taken out.")
            self._spec = replace(self._spec, layers=tuple(layer.spec for layer in layers))
            for index, layer in enumerate(layers):
                if isinstance(mixer := layer.spec.mixer, DeltaSpec):
                    layer.linear_attn.layer = index
                else:
                    layer.self_attn.kv_layer, layer.self_attn.rope = index, self._spec.ropes.index(mixer.rope)
        if (stated := vars(self.config)["max_position_embeddings"]) != self._stated_context:
            self._spec, self._stated_context = replace(self._spec, context=context_of(vars(self.config))), stated
        return self._spec

    def train(self, mode: bool = True) -> Self:
        if not mode:  # the graphs hold memory, and an adapter that may since have been unloaded
            self._recomputation = Recomputation()
        return super().train(mode)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._recomputation = Recomputation()
        return super()._apply(fn, recurse)

    def get_input_embeddings(self) -> nn.Module:
        return self.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embed_tokens = value

    def embed(self, ids: Tensor) -> Tensor:
        weight = self.embed_tokens.weight
        return self.embed_tokens(ids if weight.is_meta else ids.to(device_of(weight)))

    def ids_in(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if input_ids is None:
            input_ids = ids_of(one_input(None, inputs_embeds), self.embed_tokens, self.config.vocab_size)
            if (input_ids == UNKNOWN).any():
                raise ValueError("These inputs_embeds are not tokens' own embeddings, so pass per_layer_inputs too.")
        return input_ids

    def get_per_layer_inputs(self, input_ids: Tensor | None, inputs_embeds: Tensor | None = None) -> Tensor:
        """[B, T, layers, width]: the part of the per-layer inputs that the tokens' ids give."""
        input_ids = self.ids_in(input_ids, inputs_embeds)
        weight = self.embed_tokens_per_layer.weight
        ids = input_ids if weight.is_meta else input_ids.to(device_of(weight))
        return self.embed_tokens_per_layer(ids).unflatten(-1, (len(self.layers), -1))

    def project_per_layer_inputs(self, inputs_embeds: Tensor, per_layer_inputs: Tensor, ops: Ops = REFERENCE) -> Tensor:
        projected = self.per_layer_model_projection(inputs_embeds) * inputs_embeds.shape[-1] ** -0.5
        normed = self.per_layer_projection_norm(projected.unflatten(-1, (len(self.layers), -1)), ops)
        return (normed + per_layer_inputs.to(normed.device)) * 2**-0.5

    def describe_state(self, like: Tensor) -> list[StateSpec | None]:
        """`like` has the dtype that the model computes in, and the device on which offloaded layers run."""
        specs: list[StateSpec | None] = []
        layer: Any
        for layer, spec in zip(self.layers, self.spec.layers, strict=True):
            weight, mixer = layer.input_layernorm.weight, spec.mixer
            device = like.device if weight.is_meta else device_of(weight)
            if isinstance(mixer, DeltaSpec):
                wide = torch.promote_types(like.dtype, torch.float32)
                specs.append(StateSpec((mixer.state_size,), wide, device, None, is_recurrent=True))
            else:
                own = StateSpec((2, mixer.kv_heads, mixer.head_width), like.dtype, device, mixer.window)
                own = own.in_bytes() if self.backends.caches_bytes else own
                specs.append(own if mixer.kv_layer is None else None)
        return specs

    def open_cache(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        """The cache that a pass is to use, if any, with our layers in it."""
        if self.training and torch.is_grad_enabled() and any(layer.gradient_checkpointing for layer in self.layers):
            if cache is not None:
                raise ValueError("A cache cannot be used with gradient checkpointing, which runs each layer twice.")
            for layer in self.layers if self.spec.borrowers else ():
                _never_reentrant(layer)
            return None
        if cache is None and (self.config.use_cache and not self.training if use_cache is None else use_cache):
            cache = DynamicCache()
        if cache is not None:
            self.adopt(cache)
        return cache

    def adopt(self, cache: Cache) -> None:
        adopt(cache, len(self.layers), self.spec.borrowers)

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
        per_layer_inputs: Tensor | None = None,
        **kwargs: Any,
    ) -> DecoderOutput:
        """Takes what transformers' text model takes.

        The backbone also passes the `tokens` (TOKEN [B, T]) that it has laid out, or the runner's `batch`, and
        `deepstack[i]`, shaped like the embeddings, to be added after layer i.
        """
        given = one_input(input_ids, inputs_embeds)
        if batch is not None:
            described = Described(batch.positions, batch.is_visual, batch.ahead, per_layer_inputs, batch.states)
            return self._run(given, deepstack, described, batch.tables, None)
        cache = self.open_cache(kwargs.pop("past_key_values", None) if cache is None else cache, use_cache)
        (rows, new), past = given.shape[:2], 0 if cache is None else cache.get_seq_length()
        if tokens is None:
            ids = np.full((rows, new), UNKNOWN) if input_ids is None else read_ids(input_ids, self.config.vocab_size)
            real, first_positions = self.follow(cache, ids.shape, attention_mask, position_ids)
            marked = read_expert_types(kwargs.pop("moe_mm_token_type_ids", None), np.zeros_like(real), past)
            tokens = tabulate(ids, real, marked & real, (), first_positions)
            if position_ids is not None:
                override_positions(tokens, position_ids)
        hidden = self.embed(given) if inputs_embeds is None else inputs_embeds
        if self.spec.per_layer_input is not None and per_layer_inputs is None:
            per_layer_inputs = self.get_per_layer_inputs(input_ids, inputs_embeds)
        if (places := kwargs.pop("visual_pos_masks", None)) is not None:
            levels = kwargs.pop("deepstack_visual_embeds", None) or ()
            deepstack = [torch.zeros_like(hidden).masked_scatter(places[..., None], it.to(hidden)) for it in levels]
        drop_unread(kwargs)
        require_packing_positions(kwargs, position_ids)

        fields = upload(np.dstack([tokens["position"], tokens["is_visual"], tokens["ahead"]]), hidden.device).flatten(
            0, 1
        )
        # The vision experts run on no tokens if another rank may be waiting for their gradients.
        has_visual = tokens["is_visual"].any() or shares_gradients(self)
        plan = plan_attention(attention_mask, position_ids, rows, past, new)
        looks_ahead = tokens["ahead"].any() and (attention_mask is None or attention_mask.ndim != 4)
        flags = {name: asked_for(name, kwargs, self.config) for name in OUTPUT_FLAGS}
        layers, states = None if cache is None else cache.layers, None
        if self.spec.is_recurrent:
            real = tokens["id"] != PADDING
            documents = document_spans(real, None if past else position_ids, at_gaps=attention_mask is None)
            states = plan_states(real, documents, cache, self.describe_state(hidden), hidden)
        is_visual, ahead = fields[:, 3] if has_visual else None, fields[:, 4] if looks_ahead else None
        out = self._run(
            hidden,
            deepstack,
            Described(fields[:, :3], is_visual, ahead, per_layer_inputs, states),
            plan,
            layers,
            **flags,
        )
        if cache is not None:
            commit(cache, tokens)
        return DecoderOutput(cache=cache, **out)

    def _run(
        self,
        hidden: Tensor,
        deepstack: Sequence[Tensor],
        described: Described,
        attention: AttentionPlan | dict[int, PageTable],
        cache: list[KVLayer] | None,
        output_hidden_states: Any = False,
        output_attentions: bool = False,
        output_router_logits: bool = False,
    ) -> DecoderOutput:
        """The layers on `hidden` [B, T, H]."""
        positions, is_visual, ahead, per_layer_inputs, states = described
        gradients, router_logits = torch.is_grad_enabled(), list[Tensor]()
        ops, with_logits = self.backends.ops_for(hidden, gradients), output_router_logits
        record = Recording(ops, len(self.layers), output_hidden_states, output_attentions)
        context = Context(
            backends=self.backends,
            ops=record.ops,
            gradients=gradients,
            rotations=[rotation_for(rope, positions) for rope in self.spec.ropes],
            attention=attention,
            cache=cache,
            is_visual=is_visual.bool() if is_visual is not None and self.spec.has_vision_experts else None,
            ahead=ahead,
            states=states,
        )
        own_inputs: Sequence[Tensor] = ()
        if per_layer_inputs is not None:
            own_inputs = self.project_per_layer_inputs(hidden, per_layer_inputs, context.ops).unbind(2)
        record.keep(hidden)
        replayed = self._recomputation.begin(self, hidden, context, with_logits)
        for index, layer in enumerate(self.layers):
            if replayed is None:
                hidden = layer(hidden, *own_inputs[index : index + 1], context=context, with_logits=with_logits)
            else:
                hidden = replayed.run(index, hidden)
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
