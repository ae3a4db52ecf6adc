"""ERNIE-4.5-VL's text path. On text its 3D RoPE is the plain one, so its text experts make an `ernie4_5-moe`."""

import re
from typing import Any

import torch

from keenvl.configuration.ernie import Ernie4_5_VLMoeConfig

from ..checkpoint import Checkpoint
from ..declaration import Architecture, Names, Plan, Precision, To, require, require_settings
from .decoder import DECODER, layers, mlp, rope_metadata, split_experts, stack_experts, text_model

_ROUTER_BIAS = "gate.moe_statics.e_score_correction_bias"
_TEXT: Names = {
    **DECODER,
    **layers(
        {
            "mlp.text_moe.gate": To("ffn_gate_inp", Precision.FLOAT32),
            f"mlp.text_moe.{_ROUTER_BIAS}": To("exp_probs_b.bias", whole=torch.flatten),
            **split_experts("mlp.text_moe.experts"),
            **mlp("mlp.shared_experts", "_shexp"),
        }
    ),
}


def _text(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.text_config
    require_settings(config, hidden_act="silu")
    kinds = list(config.mlp_layer_types)
    dense = kinds.count("dense")
    require("mlp_layer_types", kinds, ["dense"] * dense + ["sparse"] * (len(kinds) - dense))
    checkpoint.notes.append("This is ERNIE-4.5-VL's text path only: it cannot read pictures or video.")
    metadata = rope_metadata(config.rope_parameters) | {
        "expert_count": config.moe_num_experts,
        "expert_used_count": config.moe_k,
        "expert_feed_forward_length": config.moe_intermediate_size[0],
        "expert_shared_feed_forward_length": config.moe_intermediate_size[0] * config.moe_num_shared_experts,
        "leading_dense_block_count": dense,
        "interleave_moe_layer_step": 1,
    }
    return text_model(checkpoint, "ernie4_5-moe", _TEXT, metadata)


def _translate_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Baidu's flat config, in the nested form that stock transformers reads."""
    config = Ernie4_5_VLMoeConfig.from_dict(settings)
    towers = {name: getattr(config, name).to_dict() for name in ("text_config", "vision_config")}
    return towers | {"tie_word_embeddings": config.tie_word_embeddings}


def _unpack(checkpoint: Checkpoint) -> None:
    """Baidu lists the text experts, then the vision ones, in each layer. Its routers are transposed."""
    weights, count = checkpoint.weights, checkpoint.text_config.moe_num_experts

    for prefix in [name.removesuffix("gate.weight") for name in weights if name.endswith(".mlp.gate.weight")]:
        if f"{prefix}text_moe.experts.down_proj" not in checkpoint.expected:
            continue
        shape = checkpoint.expected[f"{prefix}text_moe.experts.down_proj"]
        unpacked = {f"experts.{name}": it for name, it in stack_experts(checkpoint, f"{prefix}experts", shape).items()}
        unpacked["gate.weight"] = weights.pop(f"{prefix}gate.weight").map(torch.t)
        if bias := weights.pop(f"{prefix}moe_statics.e_score_correction_bias", None):
            unpacked[_ROUTER_BIAS] = bias.first(1)
        weights |= {f"{prefix}text_moe.{name}": tensor for name, tensor in unpacked.items()}
    for name in list(weights):
        listed = re.search(r"\.mlp\.experts\.(\d+)\.", name)
        if name.endswith(".mlp.gate.weight_1") or (listed and int(listed[1]) >= count):
            del weights[name]


ERNIE = Architecture(
    "Ernie4_5_VLMoeForConditionalGeneration",
    _text,
    tower_names=r"^(model\.)?(vision_model|vision_tower|resampler_model)\.|\.vision_moe\.",
    renames={r"^model\.(?=embed_tokens\.|layers\.|norm\.)": "model.language_model."},
    translate_config=_translate_config,
    unpack=_unpack,
)
