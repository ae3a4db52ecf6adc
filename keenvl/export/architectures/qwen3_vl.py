"""Qwen3-VL, dense and MoE."""

import math
from dataclasses import replace

from keenvl.modeling.families import qwen3_vl as own

from ..checkpoint import Checkpoint
from ..declaration import Architecture, Metadata, Names, Plan, Precision, To, require, require_settings, take, within
from ..files import whole_number
from .decoder import DECODER, layers, rope_metadata, split_experts, text_model
from .tower import GELU, image_settings, picture_metadata, vit_metadata

_MOE: Names = {**DECODER, **layers({"mlp.gate": To("ffn_gate_inp", Precision.FLOAT32), **split_experts("mlp.experts")})}
_VISION: Names = {
    # llama.cpp has a 2D kernel for each of the two frames in a patch.
    "patch_embed.proj.weight": [
        To("v.patch_embd.weight", Precision.FLOAT32, rows=lambda kernel: kernel[:, :, 0]),
        To("v.patch_embd.weight.1", Precision.FLOAT32, rows=lambda kernel: kernel[:, :, 1]),
    ],
    "patch_embed.proj.bias": "v.patch_embd.bias",
    "pos_embed": To("v.position_embd", Precision.FLOAT32),
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    **within(
        "blocks.{}.",
        "v.blk.{}.",
        {
            "norm1": "ln1",
            "attn.qkv": "attn_qkv",
            "attn.proj": "attn_out",
            "norm2": "ln2",
            "mlp.linear_fc1": "ffn_up",
            "mlp.linear_fc2": "ffn_down",
        },
    ),
}
_DEEPSTACK: Names = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}


def _metadata(checkpoint: Checkpoint) -> Metadata:
    config = checkpoint.text_config
    require_settings(config, hidden_act="silu")
    return rope_metadata(config.rope_parameters, "yarn") | {
        "rope.dimension_sections": [*config.rope_parameters.get("mrope_section", (24, 20, 20)), 0],
        "n_deepstack_layers": len(checkpoint.config.vision_config.deepstack_visual_indexes),
    }


def _dense(checkpoint: Checkpoint) -> Plan:
    return text_model(checkpoint, "qwen3vl", DECODER, _metadata(checkpoint))


def _moe(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.text_config
    require_settings(config, decoder_sparse_step=1, mlp_only_layers=[])
    experts = {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }
    return text_model(checkpoint, "qwen3vlmoe", _MOE, _metadata(checkpoint) | experts)


def _transpose_experts(checkpoint: Checkpoint) -> None:
    """Published experts have the input axis first. One stack of a layer may be square, but the other then tells."""
    weights, expected = checkpoint.weights, checkpoint.expected
    stacks = [
        name for name in weights.keys() & expected.keys() if ".experts." in name and len(weights[name].shape) == 3
    ]
    if any(weights[name].shape != expected[name] for name in stacks):
        for name in stacks:
            weights[name] = weights[name].map_rows(lambda experts: experts.mT)


def tower(checkpoint: Checkpoint, taps: list[int]) -> list[Plan]:
    """`taps` are the layers whose features go to the decoder's first layers."""
    config, settings = checkpoint.config.vision_config, image_settings(checkpoint)
    require("the vision tower's hidden_act", config.hidden_act, *GELU)
    require("the vision tower's rope_theta", config.rope_parameters["rope_theta"], 10000)
    require_settings(config, spatial_merge_size=2, temporal_patch_size=2)
    size = math.isqrt(config.num_position_embeddings) * config.patch_size
    # Despite their names, the edges are areas.
    edges = settings.get("size") or {}
    areas = {
        "min_pixels": settings.get("min_pixels") or edges.get("shortest_edge"),
        "max_pixels": settings.get("max_pixels") or edges.get("longest_edge"),
    }
    extra = picture_metadata(checkpoint, size, config.patch_size) | {
        "spatial_merge_size": config.spatial_merge_size,
        "is_deepstack_layers": [layer in taps for layer in range(config.depth)],
        **{f"image_{bound}": whole_number(bound, area) for bound, area in areas.items() if area},
    }
    tensors = take(checkpoint, "model.visual.", _VISION)
    for index, layer in enumerate(taps):
        names = within("", f"v.deepstack.{layer}.", _DEEPSTACK)
        tensors |= take(checkpoint, f"model.visual.deepstack_merger_list.{index}.", names)
    return [Plan(vit_metadata(checkpoint, "qwen3vl_merger", 1e-6, extra) | {"clip.use_gelu": True}, tensors)]


QWEN3_VL = Architecture(
    "Qwen3VLForConditionalGeneration",
    _dense,
    lambda checkpoint: tower(checkpoint, list(checkpoint.config.vision_config.deepstack_visual_indexes)),
    tower_names=r"^model\.visual\.",
    own_class=own.Qwen3VLForConditionalGeneration,
)
QWEN3_VL_MOE = replace(
    QWEN3_VL,
    model_class="Qwen3VLMoeForConditionalGeneration",
    text=_moe,
    unpack=_transpose_experts,
    own_class=own.Qwen3VLMoeForConditionalGeneration,
)
