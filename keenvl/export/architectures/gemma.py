"""Gemma 1, 2 and 3."""

import math
from typing import Any

import torch

from ..checkpoint import HEAD, Checkpoint
from ..declaration import Architecture, Metadata, Names, Plan, Precision, To, require, require_settings, take
from ..vocabulary import read_vocabulary
from .decoder import DECODER, FULL, SLIDING, layers, rope_metadata, text_model
from .tower import GELU, SIGLIP, image_settings, siglip_metadata

# From Gemma 2 on, both sides of the attention and of the MLP have a norm.
SANDWICH: Names = {
    **DECODER,
    **layers(
        {
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        }
    ),
}
_INFILL = {"pre": "<|fim_prefix|>", "mid": "<|fim_middle|>", "suf": "<|fim_suffix|>", "sep": "<|file_separator|>"}


def _plus_one(weight: torch.Tensor) -> torch.Tensor:
    return weight + 1


def shift_norms(checkpoint: Checkpoint) -> None:
    """Up to Gemma 3, a norm scales by one plus its weight. llama.cpp's scales by the weight."""
    for name, tensor in checkpoint.weights.items():
        if name.startswith(checkpoint.decoder) and name.endswith("norm.weight"):
            checkpoint.weights[name] = tensor.map_rows(_plus_one)


def require_tied_head(checkpoint: Checkpoint) -> None:
    if HEAD in checkpoint.weights:
        raise ValueError(
            f"llama.cpp always uses this model's embedding as its head, and would silently ignore {HEAD}, which "
            "differs: tie_word_embeddings is off, or the adapter changes only one of the two."
        )


def final_soft_cap(config: Any) -> Metadata:
    """Zero turns the cap off. Left unsaid, it would be 30 in Gemma 4."""
    return {"final_logit_softcapping": float(config.final_logit_softcapping or 0)}


def sliding_window(config: Any, usual_period: int) -> Metadata:
    """These models take a period, not a list: every `period`th layer sees everything."""
    kinds = list(config.layer_types)
    period = kinds.index(FULL) + 1 if FULL in kinds else max(usual_period, len(kinds) + 1)
    require("layer_types", kinds, [SLIDING if (layer + 1) % period else FULL for layer in range(len(kinds))])
    return {
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": None if period == usual_period else period,
    }


def two_ropes(config: Any) -> Metadata:
    sliding = rope_metadata(config.rope_parameters[SLIDING])["rope.freq_base"]
    return rope_metadata(config.rope_parameters[FULL], "linear") | {"rope.freq_base_swa": sliding}


def _require_attention_scale(config: Any, layers_in_27b: int | None) -> None:
    """llama.cpp scales by the head size, except in a model as deep as the 27B one."""
    is_27b = config.num_hidden_layers == layers_in_27b
    scale = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    require_settings(config, query_pre_attn_scalar=scale)


def gemma3_metadata(config: Any, layers_in_27b: int | None) -> Metadata:
    require("hidden_activation", config.hidden_activation, *GELU)
    require_settings(config, attn_logit_softcapping=None)
    _require_attention_scale(config, layers_in_27b)
    return two_ropes(config) | sliding_window(config, usual_period=6) | final_soft_cap(config)


def _gemma(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    require("hidden_act", config.hidden_act, *GELU)
    require("use_bidirectional_attention", config.use_bidirectional_attention, None, False)
    require_tied_head(checkpoint)
    shift_norms(checkpoint)
    vocabulary = read_vocabulary(checkpoint)
    vocabulary.settings |= {f"fim_{role}_token_id": vocabulary.id_of(token) for role, token in _INFILL.items()}
    return text_model(checkpoint, "gemma", DECODER, rope_metadata(config.rope_parameters), vocabulary=vocabulary)


def _gemma2(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.config
    require("hidden_activation", config.hidden_activation, *GELU)
    require("use_bidirectional_attention", config.use_bidirectional_attention, None, False)
    _require_attention_scale(config, layers_in_27b=46)
    require_tied_head(checkpoint)
    shift_norms(checkpoint)
    metadata = rope_metadata(config.rope_parameters) | sliding_window(config, usual_period=2)
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        if not getattr(config, cap):
            raise ValueError(f"llama.cpp would silently ignore {cap}={getattr(config, cap)}. It always caps Gemma 2.")
        metadata[cap] = float(getattr(config, cap))
    return text_model(checkpoint, "gemma2", SANDWICH, metadata)


def _gemma3(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.text_config
    require("use_bidirectional_attention", config.use_bidirectional_attention, None, False)
    shift_norms(checkpoint)
    metadata = gemma3_metadata(config, layers_in_27b=62)
    if SLIDING not in config.layer_types:
        metadata |= {"attention.sliding_window": None, "attention.sliding_window_pattern": None}
    if config is not checkpoint.config:
        # Gemma3ForConditionalGeneration has the setting but does not apply it.
        metadata["final_logit_softcapping"] = 0.0
    return text_model(checkpoint, "gemma3", SANDWICH, metadata, trim_to_tokenizer=True)


def _gemma3_vision(checkpoint: Checkpoint) -> list[Plan]:
    config, vision = checkpoint.config, checkpoint.config.vision_config
    require("do_pan_and_scan", image_settings(checkpoint).get("do_pan_and_scan"), None, False)
    pooling = vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image)
    projector: Names = {
        # llama.cpp transposes this one as it runs, which it cannot do to quantised blocks.
        "mm_input_projection_weight": To("mm.input_projection.weight", Precision.UNQUANTIZED),
        "mm_soft_emb_norm": To("mm.soft_emb_norm", rows=_plus_one),
    }
    tensors = take(checkpoint, "model.vision_tower.", SIGLIP) | take(
        checkpoint, "model.multi_modal_projector.", projector
    )
    return [Plan(siglip_metadata(checkpoint, "gemma3", {"projector.scale_factor": pooling}), tensors)]


GEMMA = Architecture("GemmaForCausalLM", _gemma)
GEMMA2 = Architecture("Gemma2ForCausalLM", _gemma2)
GEMMA3_TEXT = Architecture("Gemma3ForCausalLM", _gemma3)
GEMMA3 = Architecture(
    "Gemma3ForConditionalGeneration",
    _gemma3,
    _gemma3_vision,
    tower_names=r"^model\.(vision_tower|multi_modal_projector)\.",
    renames={
        r"^language_model\.lm_head\.": "lm_head.",
        r"^language_model\.(model\.)?": "model.language_model.",
        r"^(model\.)?vision_tower\.(vision_model\.)?": "model.vision_tower.",
        r"^multi_modal_projector\.": "model.multi_modal_projector.",
    },
    unused=lambda config, name: name.startswith("model.vision_tower.head."),
)
