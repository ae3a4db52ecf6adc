"""Qwen3.5, dense and mixture-of-experts. Qwen3.6 has the same model types."""

from typing import Any

import transformers

from keenvl.configuration.as_read import SavedAsRead
from keenvl.configuration.description import (
    AttentionSpec,
    DecoderSpec,
    DeltaSpec,
    DenseSpec,
    ExpertGroupSpec,
    LayerSpec,
    SparseSpec,
    Unsupported,
    context_of,
    describe_rope,
    head_width,
    require,
)
from keenvl.configuration.qwen3_vl import interleaved_axes


def _describe(text: Any, feed_forward: DenseSpec | SparseSpec) -> DecoderSpec:
    require(text, hidden_act="silu", attention_dropout=0)
    width, kinds = head_width(text), text.layer_types[: text.num_hidden_layers]
    turned = int(width * text.rope_parameters.get("partial_rotary_factor", 1.0))
    if not turned or turned % 2 or width % turned:
        raise Unsupported(f"keenvl needs RoPE to cover an even share of a head, and not {turned} of {width} channels.")
    axes = interleaved_axes(text.rope_parameters.get("mrope_section", (11, 11, 10)), turned)
    heads, rope = (text.num_attention_heads, text.num_key_value_heads), describe_rope(text, axes, turned=turned)
    mixers: dict[str, AttentionSpec | DeltaSpec] = {
        "full_attention": AttentionSpec(*heads, width, rope, qk_norm=True, bias=text.attention_bias, gated=True),
        "linear_attention": DeltaSpec(
            key_heads=text.linear_num_key_heads,
            value_heads=text.linear_num_value_heads,
            key_width=text.linear_key_head_dim,
            value_width=text.linear_value_head_dim,
            taps=text.linear_conv_kernel_dim,
        ),
    }
    if "full_attention" not in kinds or set(kinds) - mixers.keys():
        raise Unsupported(f"keenvl needs a layer of full attention, beside linear ones, and this has {set(kinds)}.")
    return DecoderSpec(
        vocabulary=text.vocab_size,
        context=context_of(vars(text)),
        hidden=text.hidden_size,
        norm_eps=text.rms_norm_eps,
        layers=tuple(LayerSpec(mixers[kind], feed_forward, text.rms_norm_eps) for kind in kinds),
        pad_token_id=text.pad_token_id,
        norm_offset=1.0,
    )


class Qwen3_5Config(SavedAsRead, transformers.Qwen3_5Config):
    def describe_decoder(self) -> DecoderSpec:
        return _describe(self.text_config, DenseSpec(self.text_config.intermediate_size))


class Qwen3_5MoeConfig(SavedAsRead, transformers.Qwen3_5MoeConfig):
    def describe_decoder(self) -> DecoderSpec:
        text = self.text_config
        groups, shared = (
            (ExpertGroupSpec("", text.moe_intermediate_size),),
            DenseSpec(text.shared_expert_intermediate_size),
        )
        return _describe(
            text, SparseSpec(groups, text.num_experts, text.num_experts_per_tok, shared, gates_shared=True)
        )
