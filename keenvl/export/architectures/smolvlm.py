"""SmolVLM: a Llama decoder under a SigLIP tower."""

from dataclasses import replace

from keenvl.modeling.families import smolvlm as own

from ..checkpoint import Checkpoint
from ..declaration import Architecture, Plan, To, require, require_settings, take
from .decoder import DECODER, adjacent_rope_pairs, layers, rope_metadata, text_model
from .tower import SIGLIP, image_settings, image_size, siglip_metadata


def _text(checkpoint: Checkpoint) -> Plan:
    config = checkpoint.text_config
    require_settings(config, model_type="llama", hidden_act="silu")
    pairs = adjacent_rope_pairs(config.head_dim)
    rotated = layers({f"self_attn.{part}_proj.weight": To(f"attn_{part}.weight", whole=pairs) for part in "qk"})
    return text_model(checkpoint, "llama", {**DECODER, **rotated}, rope_metadata(config.rope_parameters))


def _vision(checkpoint: Checkpoint) -> list[Plan]:
    config = checkpoint.config
    require("do_image_splitting", image_settings(checkpoint).get("do_image_splitting", True), True)
    tile = image_size(checkpoint, "max_image_size", "longest_edge")
    require("max_image_size", tile, config.vision_config.image_size)
    extra = {
        "projector.scale_factor": config.scale_factor,
        "preproc_image_size": image_size(checkpoint, "size", "longest_edge"),
    }
    tensors = take(checkpoint, "model.vision_model.", SIGLIP)
    tensors |= take(checkpoint, "model.connector.", {"modality_projection.proj": "mm.model.fc"})
    return [Plan(siglip_metadata(checkpoint, "idefics3", extra), tensors)]


SMOLVLM = Architecture(
    "Idefics3ForConditionalGeneration",
    _text,
    _vision,
    tower_names=r"^model\.(vision_model|connector)\.",
    own_class=own.Idefics3ForConditionalGeneration,
)
SMOLVLM2 = replace(SMOLVLM, model_class="SmolVLMForConditionalGeneration", own_class=None)
