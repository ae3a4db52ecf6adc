"""Gemma 3n: AltUp, LAuReL and per-layer inputs, with a MobileNetV5 vision tower and a Conformer audio tower."""

import re
from statistics import NormalDist
from typing import Any

import torch
from torch.nn.functional import rms_norm

from ..checkpoint import HEAD, Checkpoint
from ..declaration import Architecture, Entry, Names, Plan, Precision, To, require, require_settings, take, within
from ..lazy import LazyTensor, concatenate, stack
from .decoder import FULL, SLIDING, layers, text_model
from .gemma import SANDWICH, final_soft_cap, two_ropes
from .tower import GELU, encoder_metadata, image_size, picture_metadata

# Built into llama.cpp.
_FIRST_SHARED_LAYER = 20
_SPARSE_LAYERS, _SPARSITY = 10, 0.95

PER_LAYER_INPUTS: Names = {
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    **layers(
        {"per_layer_input_gate": "inp_gate", "per_layer_projection": "proj", "post_per_layer_input_norm": "post_norm"}
    ),
}
_TEXT: Names = {
    **SANDWICH,
    **PER_LAYER_INPUTS,
    "altup_projections": To("altup_proj.weight", Precision.UNQUANTIZED),
    "altup_unembed_projections": To("altup_unembd_proj.weight", Precision.UNQUANTIZED),
    **layers(
        {
            "altup.correct_output_scale": "altup_correct_scale.weight",
            "altup.correction_coefs": To("altup_correct_coef", Precision.FLOAT32),
            "altup.prediction_coefs": To("altup_predict_coef", Precision.FLOAT32),
            "altup.modality_router": To("altup_router", Precision.FLOAT32),
            "altup.router_norm": "altup_router_norm",
            "laurel.linear_left": To("laurel_l", Precision.UNQUANTIZED),
            "laurel.linear_right": To("laurel_r", Precision.UNQUANTIZED),
            "laurel.post_laurel_norm": "laurel_post_norm",
        }
    ),
}


def _per_channel(vector: torch.Tensor) -> torch.Tensor:
    return vector.reshape(1, -1, 1, 1)


_MOBILENET_LAYERS = (
    *("conv_exp", "bn1", "conv_pwl", "bn2", "norm"),
    *("dw_start.bn", "pw_exp.conv", "pw_exp.bn", "dw_mid.bn", "pw_proj.conv", "pw_proj.bn"),
    *("attn.query.proj", "attn.key.norm", "attn.key.proj", "attn.value.norm", "attn.value.proj", "attn.output.proj"),
)
_DEPTHWISE_LAYERS = ("dw_start.conv", "dw_mid.conv", "attn.key.down_conv", "attn.value.down_conv")
_FUSION_LAYERS = ("ffn.pw_exp.conv", "ffn.pw_exp.bn", "ffn.pw_proj.conv", "ffn.pw_proj.bn", "norm")
_VISION: Names = {
    "conv_stem.conv.weight": To("v.conv_stem.conv.weight", Precision.FLOAT32),
    "conv_stem.conv.bias": To("v.conv_stem.conv.bias", whole=_per_channel),
    "conv_stem.bn": "v.conv_stem.bn",
    "blocks.{}.{}.layer_scale": To("v.blk.{}.{}.layer_scale", whole=_per_channel),
    **within("blocks.{}.{}.", "v.blk.{}.{}.", {name: To(name, Precision.UNQUANTIZED) for name in _MOBILENET_LAYERS}),
    # llama.cpp aborts on a depthwise kernel of any other type.
    **within("blocks.{}.{}.", "v.blk.{}.{}.", {name: To(name, Precision.FLOAT16) for name in _DEPTHWISE_LAYERS}),
    **within("msfa.", "v.msfa.", {name: To(name, Precision.UNQUANTIZED) for name in _FUSION_LAYERS}),
}
_EMBEDDER: Names = {
    "embedding": To("embedding", Precision.UNQUANTIZED),
    "embedding_projection": To("input_projection", Precision.UNQUANTIZED),
    "hard_embedding_norm": "hard_emb_norm",
    "soft_embedding_norm": "soft_emb_norm",
}


def conformer_feed_forward(source: str, suffix: str) -> Names:
    parts = {"pre_layer_norm": "norm", "ffw_layer_1": "up", "ffw_layer_2": "down", "post_layer_norm": "post_norm"}
    return {f"{source}.{name}": f"ffn_{part}{suffix}" for name, part in parts.items()}


CONFORMER_CONVOLUTION: Names = {
    # The two norms' names are the wrong way round in GGUF, and llama.cpp expects them so.
    "lconv1d.pre_layer_norm": "conv_norm",
    "lconv1d.conv_norm": "norm_conv",
    "lconv1d.linear_start": "conv_pw1",
    "lconv1d.depthwise_conv1d": To("conv_dw", Precision.FLOAT32),
    "lconv1d.linear_end": "conv_pw2",
}
_AUDIO: Names = {
    **{f"subsample_conv_projection.conv_{i}.conv": To(f"a.conv1d.{i}", Precision.FLOAT32) for i in range(2)},
    **{f"subsample_conv_projection.conv_{i}.norm": f"a.conv1d.{i}.norm" for i in range(2)},
    "subsample_conv_projection.input_proj_linear": To("a.pre_encode.out", Precision.UNQUANTIZED),
    **within(
        "conformer.{}.",
        "a.blk.{}.",
        {
            **conformer_feed_forward("ffw_layer_start", ""),
            "attention.pre_attn_norm": "ln1",
            "attention.attn.q_proj": "attn_q",
            "attention.attn.k_proj": "attn_k",
            "attention.attn.v_proj": "attn_v",
            "attention.attn.per_dim_scale": "per_dim_scale",
            "attention.attn.relative_position_embedding.pos_proj": "linear_pos",
            "attention.post": "attn_out",
            "attention.post_norm": "ln2",
            **CONFORMER_CONVOLUTION,
            **conformer_feed_forward("ffw_layer_end", "_1"),
            "norm": "layer_pre_norm",
        },
    ),
}


def is_unused_key_or_value(config: Any, name: str) -> bool:
    """Published checkpoints have key and value weights even in layers that reuse an earlier layer's cache."""
    text = config.get_text_config()
    match = re.match(r"model\.(?:language_model\.)?layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", name)
    return match is not None and int(match[1]) >= text.num_hidden_layers - text.num_kv_shared_layers


def require_shared_cache_layout(config: Any) -> None:
    """llama.cpp takes the last two layers with a cache of their own to be a sliding one and a full one."""
    if config.num_kv_shared_layers:
        sources = list(config.layer_types[: -config.num_kv_shared_layers][-2:])
        require("the layer_types before the KV-shared layers", sources, [SLIDING, FULL])


def _text(checkpoint: Checkpoint) -> Plan:
    config, weights, decoder = checkpoint.text_config, checkpoint.weights, checkpoint.decoder
    depth = config.num_hidden_layers
    require("hidden_activation", config.hidden_activation, *GELU)
    require_settings(
        config,
        altup_num_inputs=4,
        altup_active_idx=0,
        altup_correct_scale=True,
        laurel_rank=64,
        final_logit_softcapping=30,
        hidden_size_per_layer_input=256,
        num_kv_shared_layers=max(depth - _FIRST_SHARED_LAYER, 0),
        activation_sparsity_pattern=[_SPARSITY if layer < _SPARSE_LAYERS else 0.0 for layer in range(depth)],
    )
    require("layer_types", list(config.layer_types), [SLIDING if (layer + 1) % 5 else FULL for layer in range(depth)])
    require("intermediate_size", list(config.intermediate_size), [config.intermediate_size[0]] * depth)

    for name in (f"{decoder}altup_projections", f"{decoder}altup_unembed_projections"):
        weights[name] = stack([weights.pop(f"{name}.{index}.weight") for index in range(config.altup_num_inputs - 1)])
    if checkpoint.config is not config and not checkpoint.text_only:
        _embed_media_tokens(checkpoint)
    # Tokens beyond the per-layer table use its first row.
    per_layer = weights[f"{decoder}embed_tokens_per_layer.weight"]
    rows = len(weights[checkpoint.embedding])
    filler = LazyTensor.of(per_layer.read(0, 1).expand(max(rows - len(per_layer), 0), -1))
    weights[f"{decoder}embed_tokens_per_layer.weight"] = concatenate([per_layer, filler]).first(rows)

    metadata = {
        **two_ropes(config),
        **final_soft_cap(config),
        "feed_forward_length": config.intermediate_size[0],
        "attention.sliding_window": config.sliding_window,
        "altup.active_idx": config.altup_active_idx,
        "altup.num_inputs": config.altup_num_inputs,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window_pattern": [kind == SLIDING for kind in config.layer_types],
        "activation_sparsity_scale": [
            NormalDist().inv_cdf(share) if share else -torch.inf for share in config.activation_sparsity_pattern
        ],
    }
    plan = text_model(checkpoint, "gemma3n", _TEXT, metadata)
    # llama.cpp wants these in the layers that share a cache, though it never reads them.
    for layer in range(_FIRST_SHARED_LAYER, depth):
        for part in ("attn_k", "attn_v", "attn_k_norm"):
            zeros = torch.zeros(()).expand(plan.tensors[f"blk.0.{part}.weight"].tensor.shape)
            plan.tensors[f"blk.{layer}.{part}.weight"] = Entry(LazyTensor.of(zeros), Precision.ANY)
    return plan


def _embed_media_tokens(checkpoint: Checkpoint) -> None:
    """Move the embeddings of tokens such as <end_of_image> from the towers' own tables into the text model's.

    llama.cpp looks nowhere else for them. The head keeps the original rows, so it is no longer tied.
    """
    weights, config = checkpoint.weights, checkpoint.config
    table = weights[checkpoint.embedding]
    weights.setdefault(HEAD, table)
    parts = [table.first(config.vision_config.vocab_offset)]
    for prefix, tower in (("model.embed_vision.", config.vision_config), ("model.embed_audio.", config.audio_config)):
        require("vocab_offset", tower.vocab_offset, sum(map(len, parts)))
        own, scale, projection = (
            weights[f"{prefix}{name}.weight"].whole()
            for name in ("embedding", "hard_embedding_norm", "embedding_projection")
        )
        projected = rms_norm(own, own.shape[1:], scale, tower.rms_norm_eps) @ projection.T
        embedded = rms_norm(projected, projected.shape[1:], eps=tower.rms_norm_eps)
        # llama.cpp multiplies every row of the table by this.
        parts.append(LazyTensor.of(embedded / table.shape[1] ** 0.5))
    require("vocab_size", len(table), sum(map(len, parts)))
    weights[checkpoint.embedding] = concatenate(parts)


def _vision(checkpoint: Checkpoint) -> Plan:
    config, size = checkpoint.config.vision_config, image_size(checkpoint, "size", "height")
    require_settings(config, architecture="mobilenetv5_300m_enc")
    if config.hidden_size != checkpoint.text_config.hidden_size:
        raise ValueError("llama.cpp needs Gemma 3n's decoder and vision tower to have the same hidden_size.")
    require_settings(checkpoint.config, vision_soft_tokens_per_image=256)
    # llama.cpp counts this tower's tokens as size / patch size, and reads its structure off the tensors' names.
    picture = picture_metadata(checkpoint, size, size // checkpoint.config.vision_soft_tokens_per_image)
    metadata = encoder_metadata(
        checkpoint,
        "vision",
        "gemma3nv",
        width=config.hidden_size,
        feed_forward=4 * config.hidden_size,
        blocks=128,
        heads=8,
        epsilon=config.rms_norm_eps,
        extra=picture,
    )
    tensors = take(checkpoint, "model.vision_tower.timm_model.", _VISION)
    return Plan(metadata, tensors | take(checkpoint, "model.embed_vision.", within("", "mm.", _EMBEDDER)))


def _audio(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config.audio_config
    checkpoint.notes.append("The mmproj holds Gemma 3n's audio tower, but llama.cpp does not run it yet.")
    metadata = encoder_metadata(
        checkpoint,
        "audio",
        "gemma3na",
        width=config.hidden_size,
        feed_forward=4 * config.hidden_size,
        blocks=config.conf_num_hidden_layers,
        heads=config.conf_num_attention_heads,
        epsilon=1e-5,
        extra={"num_mel_bins": config.input_feat_size},
    )
    tensors = take(checkpoint, "model.audio_tower.", _AUDIO)
    return Plan(metadata, tensors | take(checkpoint, "model.embed_audio.", within("", "mm.a.", _EMBEDDER)))


TOWER_NAMES = r"^model\.(vision_tower|audio_tower|embed_vision|embed_audio)\."
# A text model cut out of a multimodal one may keep the longer names.
TEXT_RENAMES = {r"^model\.language_model\.": "model."}

GEMMA3N_TEXT = Architecture("Gemma3nForCausalLM", _text, renames=TEXT_RENAMES, unused=is_unused_key_or_value)
GEMMA3N = Architecture(
    "Gemma3nForConditionalGeneration",
    _text,
    lambda checkpoint: [_vision(checkpoint), _audio(checkpoint)],
    tower_names=TOWER_NAMES,
    renames={r"^model\.vision_tower\.(?!timm_model\.)": "model.vision_tower.timm_model."},
    unused=is_unused_key_or_value,
)
