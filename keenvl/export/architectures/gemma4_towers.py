"""Gemma 4's vision and audio towers, and the encoder-free embedders of its unified models."""

import math

import torch
from torch.nn.functional import softplus

from ..checkpoint import Checkpoint
from ..declaration import Entry, Metadata, Names, Plan, Precision, To, require, require_settings, take, within
from ..files import whole_number
from .gemma3n import CONFORMER_CONVOLUTION, conformer_feed_forward
from .tower import GELU, encoder_metadata, image_settings, picture_metadata, vit_metadata

_MEL_BINS = 128
# llama.cpp takes the widths of E2B and E4B as the sign that a picture's tokens attend causally.
_CAUSAL_WIDTHS = (1536, 2560)
_FEATURE_EXTRACTOR = {
    "feature_size": _MEL_BINS,
    "sampling_rate": 16000,
    "fft_length": 512,
    "frame_length": 320,
    "hop_length": 160,
    "preemphasis": 0,
    "input_scale_factor": 1,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}


def _channels_first(flat: torch.Tensor) -> torch.Tensor:
    """Turn a last axis of a square patch's pixels, with the colours innermost, into (colour, row, column)."""
    side = math.isqrt(flat.shape[-1] // 3)
    return flat.unflatten(-1, (side, side, 3)).movedim(-1, -3)


def _flat_channels_first(flat: torch.Tensor) -> torch.Tensor:
    return _channels_first(flat).flatten(-3)


_VISION: Names = {
    "patch_embedder.input_proj": To("v.patch_embd", Precision.FLOAT32, rows=_channels_first),
    "patch_embedder.position_embedding_table": To("v.position_embd.weight", Precision.FLOAT32),
    "std_bias": "v.std_bias",
    "std_scale": "v.std_scale",
    **within(
        "encoder.layers.{}.",
        "v.blk.{}.",
        {
            "input_layernorm": "ln1",
            **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
            **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
            "self_attn.o_proj": "attn_out",
            "post_attention_layernorm": "attn_post_norm",
            "pre_feedforward_layernorm": "ln2",
            **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
            "post_feedforward_layernorm": "ffn_post_norm",
        },
    ),
}
_AUDIO: Names = {
    **{f"subsample_conv_projection.layer{i}.conv": To(f"a.conv1d.{i}", Precision.FLOAT32) for i in range(2)},
    **{f"subsample_conv_projection.layer{i}.norm": f"a.conv1d.{i}.norm" for i in range(2)},
    "subsample_conv_projection.input_proj_linear": "a.input_projection",
    "output_proj": "a.pre_encode.out",
    **within(
        "layers.{}.",
        "a.blk.{}.",
        {
            **conformer_feed_forward("feed_forward1", ""),
            "norm_pre_attn": "attn_pre_norm",
            **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
            "self_attn.per_dim_scale": To("per_dim_scale.weight", rows=softplus),
            "self_attn.relative_k_proj": "attn_k_rel",
            "self_attn.post": "attn_out",
            "norm_post_attn": "attn_post_norm",
            **CONFORMER_CONVOLUTION,
            "lconv1d.depthwise_conv1d": To("conv_dw", Precision.FLOAT32, rows=lambda kernel: kernel.squeeze(1)),
            **conformer_feed_forward("feed_forward2", "_1"),
            "norm_out": "ln2",
        },
    ),
}
_UNIFIED_VISION: Names = {
    "patch_ln1": To("v.patch_norm.1", whole=_flat_channels_first),
    "patch_dense.weight": To("v.patch_embd.weight", Precision.UNQUANTIZED, rows=_flat_channels_first),
    "patch_dense.bias": "v.patch_embd.bias",
    "patch_ln2": "v.patch_norm.2",
    "pos_embedding": To("v.position_embd.weight", Precision.FLOAT32, whole=lambda table: table.transpose(0, 1)),
    "pos_norm": "v.patch_norm.3",
    "multimodal_embedder.embedding_projection": "mm.input_projection",
}
_AUDIO_PROJECTION: Names = {"model.embed_audio.embedding_projection": "mm.a.input_projection"}


def _take_clipped(checkpoint: Checkpoint, prefix: str, names: Names) -> dict[str, Entry]:
    """A clipped layer keeps its weight one level below its bounds. GGUF has them side by side."""
    for name in [name for name in checkpoint.weights if name.startswith(prefix) and name.endswith(".linear.weight")]:
        checkpoint.weights[name.removesuffix("linear.weight") + "weight"] = checkpoint.weights.pop(name)
    return take(checkpoint, prefix, names)


def _picture(checkpoint: Checkpoint) -> Metadata:
    config = checkpoint.config.vision_config
    # Pictures vary in size. llama.cpp requires the key all the same.
    picture = picture_metadata(checkpoint, 224, config.patch_size, normalizes=False)
    return picture | {"projector.scale_factor": None if config.pooling_kernel_size == 3 else config.pooling_kernel_size}


def _token_budget(checkpoint: Checkpoint) -> tuple[str, ...]:
    """transformers scales every picture, up or down, to fill this budget."""
    budget = whole_number("max_soft_tokens", image_settings(checkpoint).get("max_soft_tokens", 280))
    # A picture's tokens attend to one another, so they must fit in one batch, even rounded up.
    batch = ("--ubatch-size", "2048") if budget > 280 else ()
    return ("--image-min-tokens", str(budget), "--image-max-tokens", str(budget), *batch)


def _vision(checkpoint: Checkpoint) -> Plan:
    config, text = checkpoint.config.vision_config, checkpoint.text_config
    require("the vision tower's hidden_activation", config.hidden_activation, *GELU)
    require("the vision tower's rope_theta", config.rope_parameters["rope_theta"], 100)
    heads = config.num_attention_heads
    require_settings(config, num_key_value_heads=heads, head_dim=config.hidden_size // heads)
    require_settings(text, use_bidirectional_attention=None if text.hidden_size in _CAUSAL_WIDTHS else "vision")
    checkpoint.notes.append("llama.cpp build 9222 computes Gemma 4's picture embeddings wrongly. Use a later one.")
    metadata = vit_metadata(checkpoint, "gemma4v", config.rms_norm_eps, _picture(checkpoint)) | {"clip.use_gelu": True}
    tensors = _take_clipped(checkpoint, "model.vision_tower.", _VISION)
    tensors |= take(checkpoint, "model.embed_vision.", {"embedding_projection": "mm.input_projection"})
    return Plan(metadata, tensors, _token_budget(checkpoint))


def _audio(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config.audio_config
    require_settings(
        config,
        hidden_act="silu",
        conv_kernel_size=5,
        residual_weight=0.5,
        attention_chunk_size=12,
        attention_context_left=13,
        attention_context_right=0,
        attention_logit_cap=50,
        rms_norm_eps=1e-6,
    )
    extractor = checkpoint.holding("processor_config.json").json("processor_config.json").get("feature_extractor", {})
    for setting, value in _FEATURE_EXTRACTOR.items():
        require(f"the feature extractor's {setting}", extractor.get(setting, value), value)
    metadata = encoder_metadata(
        checkpoint,
        "audio",
        "gemma4a",
        width=config.hidden_size,
        feed_forward=4 * config.hidden_size,
        blocks=config.num_hidden_layers,
        heads=config.num_attention_heads,
        epsilon=config.rms_norm_eps,
        extra={"num_mel_bins": _MEL_BINS},
    )
    tensors = _take_clipped(checkpoint, "model.audio_tower.", _AUDIO)
    return Plan(metadata, tensors | take(checkpoint, "", _AUDIO_PROJECTION))


def towers(checkpoint: Checkpoint) -> list[Plan]:
    config = checkpoint.config
    return [
        plan(checkpoint) for plan, tower in ((_vision, config.vision_config), (_audio, config.audio_config)) if tower
    ]


def unified_towers(checkpoint: Checkpoint) -> list[Plan]:
    plans = []
    no_encoder = {"feed_forward": 0, "blocks": 0, "heads": 0}
    if vision := checkpoint.config.vision_config:
        require_settings(checkpoint.text_config, use_bidirectional_attention="vision")
        shape = {"width": vision.mm_embed_dim, "epsilon": vision.rms_norm_eps, **no_encoder}
        metadata = encoder_metadata(checkpoint, "vision", "gemma4uv", **shape, extra=_picture(checkpoint))
        tensors = take(checkpoint, "model.embed_vision.", _UNIFIED_VISION)
        plans.append(Plan(metadata | {"clip.use_gelu": True}, tensors, _token_budget(checkpoint)))
    if audio := checkpoint.config.audio_config:
        require_settings(audio, audio_embed_dim=640, rms_norm_eps=1e-6)
        shape = {"width": audio.audio_embed_dim, "epsilon": audio.rms_norm_eps, **no_encoder}
        # This model reads raw samples. llama.cpp requires the key all the same.
        metadata = encoder_metadata(checkpoint, "audio", "gemma4ua", **shape, extra={"num_mel_bins": _MEL_BINS})
        plans.append(Plan(metadata, take(checkpoint, "", _AUDIO_PROJECTION)))
    if plans:
        checkpoint.notes.append("This mmproj needs a llama.cpp later than build 9222.")
    return plans
