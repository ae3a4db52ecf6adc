"""Gemma 3, and Gemma 4: dense, the E sizes and the mixture of experts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import transformers

from keenvl.configuration.as_read import SavedAsRead
from keenvl.configuration.description import (
    AttentionSpec,
    BranchSpec,
    DecoderSpec,
    DenseSpec,
    LayerSpec,
    PerLayerInputSpec,
    Unsupported,
    describe_rope,
    require,
)

ACTIVATION = "gelu_pytorch_tanh"


def _describe(
    config: Any, media: list[str], adjust: Callable[[int, AttentionSpec, LayerSpec], LayerSpec], **fields: Any
) -> DecoderSpec:
    """What both generations share. `adjust` makes each layer its generation's."""
    text = config.text_config
    require(text, hidden_activation=ACTIVATION, attention_dropout=0)
    if config.vision_config is None:
        raise Unsupported("keenvl has no class for a Gemma without its vision tower.")
    require(config.vision_config, attention_dropout=0)
    for name in (f"{kind}_token_id" for kind in media):
        if (token := getattr(config, name)) is None or token >= text.vocab_size:
            raise Unsupported(f"keenvl needs {name} to be in the vocabulary, and it is {token}.")

    def describe_layer(layer: int) -> LayerSpec:
        own, kind = text.per_layer_config[layer], text.layer_types[layer]
        mixer = AttentionSpec(
            text.num_attention_heads,
            own.num_key_value_heads,
            own.head_dim,
            describe_rope(own, layer_type=kind),
            qk_norm=True,
            bias=text.attention_bias,
            window=text.sliding_window if kind == "sliding_attention" else None,
        )
        dense = DenseSpec(text.intermediate_size, activation=ACTIVATION)
        return adjust(layer, mixer, LayerSpec(mixer, dense, text.rms_norm_eps, post_norms=True))

    return DecoderSpec(
        vocabulary=text.vocab_size,
        context=text.max_position_embeddings,
        hidden=text.hidden_size,
        norm_eps=text.rms_norm_eps,
        layers=tuple(map(describe_layer, range(text.num_hidden_layers))),
        pad_token_id=text.pad_token_id,
        embedding_scale=text.hidden_size**0.5,
        **fields,
    )


class Gemma3Config(SavedAsRead, transformers.Gemma3Config):
    def describe_decoder(self) -> DecoderSpec:
        text = self.text_config
        require(text, use_bidirectional_attention=False)
        require(self.vision_config, model_type="siglip_vision_model", vision_use_head=False)

        def adjust(layer: int, mixer: AttentionSpec, spec: LayerSpec) -> LayerSpec:
            return replace(spec, mixer=replace(mixer, scale=text.query_pre_attn_scalar**-0.5, both_ways=True))

        # transformers' class for pictures reads neither of the config's soft caps.
        return _describe(self, ["image"], adjust, norm_offset=1.0)


class Gemma4Config(SavedAsRead, transformers.Gemma4Config):
    def describe_decoder(self) -> DecoderSpec:
        text = self.text_config
        require(text, use_bidirectional_attention="vision")
        owners = text.layer_types[: text.num_hidden_layers - text.num_kv_shared_layers]
        last_owner = {kind: layer for layer, kind in enumerate(owners)}
        if last_owner.keys() != set(text.layer_types[: text.num_hidden_layers]):
            raise Unsupported("keenvl needs an earlier layer of each type for the layers that share keys and values.")
        experts = text.num_experts, text.top_k_experts, text.moe_intermediate_size

        def adjust(layer: int, mixer: AttentionSpec, spec: LayerSpec) -> LayerSpec:
            slides, borrows = mixer.window is not None, layer >= len(owners)
            mixer = replace(
                mixer,
                scale=1.0,
                value_norm=True,
                keys_as_values=text.attention_k_eq_v and not slides,
                both_ways=slides and text.use_bidirectional_attention == "vision",
                kv_layer=last_owner[text.layer_types[layer]] if borrows else None,
            )
            width = text.intermediate_size * (2 if borrows and text.use_double_wide_mlp else 1)
            dense, branch = DenseSpec(width, activation=ACTIVATION), BranchSpec(*experts)
            branch_if_any = branch if text.enable_moe_block else None
            return replace(spec, mixer=mixer, feed_forward=dense, branch=branch_if_any, is_scaled=True)

        width = text.hidden_size_per_layer_input
        per_layer_input = PerLayerInputSpec(text.vocab_size_per_layer_input, width) if width else None
        return _describe(
            self,
            ["image", "video", "audio"],
            adjust,
            logit_cap=text.final_logit_softcapping,
            per_layer_input=per_layer_input,
        )
