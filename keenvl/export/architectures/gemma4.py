"""Gemma 4's text models: dense, MoE, unified and assistant."""

from dataclasses import replace
from typing import Any

import torch

from ..checkpoint import Checkpoint
from ..declaration import Architecture, Entry, Metadata, Names, Plan, Precision, To, require, take
from ..lazy import LazyTensor
from ..nvfp4 import expect_packed_experts, is_nvfp4, take_packed_experts
from ..vocabulary import read_vocabulary
from .decoder import FULL, SLIDING, attention_shape, layers, one_or_each, rope_metadata, text_model
from .gemma import SANDWICH, final_soft_cap, require_tied_head
from .gemma3n import PER_LAYER_INPUTS, TEXT_RENAMES, TOWER_NAMES, is_unused_key_or_value, require_shared_cache_layout
from .gemma4_towers import towers, unified_towers
from .tower import GELU

# llama.cpp's chat parser reads reasoning and tool calls from the generated text, so these must appear in it.
_SHOWN_TOKENS = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
_TEXT: Names = {
    **SANDWICH,
    **PER_LAYER_INPUTS,
    **layers(
        {
            "layer_scalar": "layer_output_scale.weight",
            "router.proj": To("ffn_gate_inp", Precision.FLOAT32),
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "experts.gate_up_proj": "ffn_gate_up_exps.weight",
            "experts.down_proj": "ffn_down_exps.weight",
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
        }
    ),
}


def _head_size(config: Any, kind: str) -> int:
    sizes = [config.per_layer_config[i].head_dim for i, found in enumerate(config.layer_types) if found == kind]
    # Without sliding layers, their head size is never used.
    sizes = sizes or [config.per_layer_config[0].head_dim]
    require(f"head_dim in the {kind} layers", sizes, [sizes[0]] * len(sizes))
    return sizes[0]


def _rope_frequencies(config: Any) -> Entry:
    """Full-attention layers rotate a share of each head. Dividing the frequencies by these stops the rest."""
    rope, pairs = config.rope_parameters[FULL], _head_size(config, FULL) // 2
    require("rope_type", rope["rope_type"], "proportional")
    require("the RoPE factor", rope.get("factor", 1), 1)
    rotated = int(rope.get("partial_rotary_factor", 1) * pairs)
    return Entry(LazyTensor.of(torch.tensor([1.0] * rotated + [1e30] * (pairs - rotated))))


def _decoder(checkpoint: Checkpoint, architecture: str, extra: Metadata) -> Plan:
    config = checkpoint.text_config
    require("hidden_activation", config.hidden_activation, *GELU)
    require("use_bidirectional_attention", config.use_bidirectional_attention, None, "vision")
    depth, sliding_size = config.num_hidden_layers, _head_size(config, SLIDING)
    key_value_heads = [config.per_layer_config[layer].num_key_value_heads for layer in range(depth)]
    widths = [len(checkpoint.weights[f"{checkpoint.decoder}layers.{i}.mlp.up_proj.weight"]) for i in range(depth)]
    metadata = {
        **attention_shape(_head_size(config, FULL), one_or_each(key_value_heads)),
        "attention.key_length_swa": sliding_size,
        "attention.value_length_swa": sliding_size,
        "rope.dimension_count_swa": sliding_size,
        "rope.freq_base": float(config.rope_parameters[FULL]["rope_theta"]),
        "rope.freq_base_swa": rope_metadata(config.rope_parameters[SLIDING])["rope.freq_base"],
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == SLIDING for kind in config.layer_types],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
        "feed_forward_length": one_or_each(widths),
        **final_soft_cap(config),
        **extra,
    }
    tensors = {"rope_freqs.weight": _rope_frequencies(config)}
    if getattr(config, "enable_moe_block", False):
        metadata |= {
            "expert_count": config.num_experts,
            "expert_used_count": config.top_k_experts,
            "expert_feed_forward_length": config.moe_intermediate_size,
        }
        for layer in range(depth):
            tensors |= take_packed_experts(checkpoint, layer, config.num_experts)

    vocabulary = read_vocabulary(checkpoint)
    # The published tokenizer leaves <bos> to the chat template. llama.cpp adds it regardless, and drops the template's.
    vocabulary.settings["add_bos_token"] = True
    return Plan({}, tensors) | text_model(
        checkpoint,
        architecture,
        _TEXT,
        metadata,
        vocabulary=vocabulary,
        tokenizer_model="gemma4",
        shown_tokens=_SHOWN_TOKENS,
        trim_to_tokenizer=True,
    )


def _text(checkpoint: Checkpoint) -> Plan:
    require_shared_cache_layout(checkpoint.text_config)
    return _decoder(checkpoint, "gemma4", {})


def _assistant(checkpoint: Checkpoint) -> Plan:
    require_tied_head(checkpoint)
    checkpoint.notes.append("An assistant drafts for its main model, and needs a llama.cpp later than build 9222.")
    metadata = {
        "embedding_length_out": checkpoint.config.backbone_hidden_size,
        "nextn_predict_layers": checkpoint.text_config.num_hidden_layers,
    }
    projections = take(checkpoint, "", {name: f"nextn.{name}" for name in ("pre_projection", "post_projection")})
    return _decoder(checkpoint, "gemma4-assistant", metadata) | Plan({}, projections)


GEMMA4 = Architecture(
    "Gemma4ForConditionalGeneration",
    _text,
    towers,
    tower_names=TOWER_NAMES,
    unpack=expect_packed_experts,
    unused=is_unused_key_or_value,
    reads_quantization=is_nvfp4,
)
GEMMA4_TEXT = replace(GEMMA4, model_class="Gemma4ForCausalLM", towers=None, renames=TEXT_RENAMES)
UNIFIED = Architecture(
    "Gemma4UnifiedForConditionalGeneration",
    _text,
    unified_towers,
    tower_names=TOWER_NAMES,
    renames={
        r"^model\.embed_vision\.(?=embedding_projection)": "model.embed_vision.multimodal_embedder.",
        r"^model\.vision_embedder\.": "model.embed_vision.",
    },
    unused=is_unused_key_or_value,
)
UNIFIED_TEXT = replace(UNIFIED, model_class="Gemma4UnifiedForCausalLM", towers=None, renames=TEXT_RENAMES)
GEMMA4_ASSISTANT = Architecture(
    "Gemma4AssistantForCausalLM",
    _assistant,
    # The centroids narrow the search for the next token. llama.cpp searches the whole vocabulary.
    unused=lambda config, name: name.startswith("masked_embedding.") or is_unused_key_or_value(config, name),
    model_flags=("--model", "MAIN_MODEL.gguf", "--spec-type", "draft-mtp", "--model-draft"),
    chats=False,
)
UNIFIED_ASSISTANT = replace(GEMMA4_ASSISTANT, model_class="Gemma4UnifiedAssistantForCausalLM")
