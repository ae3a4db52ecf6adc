"""LightOnOCR: a Qwen3 decoder under a Pixtral tower."""

from typing import Any

from keenvl.modeling.families import lighton_ocr as own

from ..checkpoint import Checkpoint
from ..declaration import Architecture, Names, Plan, Precision, To, require, require_settings, take, within
from .decoder import DECODER, FULL, adjacent_rope_pairs, rope_metadata, text_model
from .tower import image_size, picture_metadata, vit_metadata

_PROJECTOR: Names = {
    "norm": "mm.input_norm",
    "patch_merger.merging_layer": "mm.patch_merger",
    "linear_1": "mm.1",
    "linear_2": "mm.2",
}


def _text(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.text_config
    require_settings(config, model_type="qwen3", hidden_act="silu", layer_types=[FULL] * config.num_hidden_layers)
    return text_model(checkpoint, "qwen3", DECODER, rope_metadata(config.rope_parameters))


def _vision(checkpoint: Checkpoint) -> list[Plan]:
    config = checkpoint.config.vision_config
    require("the vision tower's hidden_act", config.hidden_act, "silu")
    require("the vision tower's rope_theta", config.rope_parameters["rope_theta"], 10000)
    checkpoint.notes.append(
        "llama.cpp puts <|im_start|> and <|im_end|> around each picture, and transformers does not."
    )
    pairs = adjacent_rope_pairs(config.hidden_size // config.num_attention_heads)
    block: Names = {
        "attention_norm": "ln1",
        "attention.q_proj": To("attn_q", whole=pairs),
        "attention.k_proj": To("attn_k", whole=pairs),
        "attention.v_proj": "attn_v",
        "attention.o_proj": "attn_out",
        "ffn_norm": "ln2",
        **{f"feed_forward.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    }
    tower: Names = {
        "patch_conv": To("v.patch_embd", Precision.FLOAT32),
        "ln_pre": "v.pre_ln",
        **within("transformer.layers.{}.", "v.blk.{}.", block),
    }
    picture = picture_metadata(checkpoint, image_size(checkpoint, "size", "longest_edge"), config.patch_size)
    extra = picture | {"spatial_merge_size": checkpoint.config.spatial_merge_size}
    tensors = take(checkpoint, "model.vision_encoder.", tower) | take(
        checkpoint, "model.vision_projection.", _PROJECTOR
    )
    return [Plan(vit_metadata(checkpoint, "lightonocr", 1e-5, extra) | {"clip.use_silu": True}, tensors)]


def _translate_config(settings: dict[str, Any]) -> dict[str, Any]:
    """The published configs call themselves mistral3."""
    return settings | {"model_type": "lighton_ocr"}


LIGHTON_OCR = Architecture(
    "LightOnOcrForConditionalGeneration",
    _text,
    _vision,
    tower_names=r"^model\.vision_(encoder|projection)\.",
    translate_config=_translate_config,
    own_class=own.LightOnOcrForConditionalGeneration,
)
