"""What the vision and audio towers have in common."""

import math
from typing import Any, Literal

from ..checkpoint import Checkpoint
from ..declaration import Metadata, Names, Precision, To, require, within
from ..files import number, whole_number

# llama.cpp's GELU is the tanh form. The exact one is within 5e-4 of it.
GELU = ("gelu_pytorch_tanh", "gelu")

SIGLIP: Names = {
    "embeddings.patch_embedding": To("v.patch_embd", Precision.FLOAT32),
    "embeddings.position_embedding": To("v.position_embd", Precision.FLOAT32),
    "post_layernorm": "v.post_ln",
    **within(
        "encoder.layers.{}.",
        "v.blk.{}.",
        {
            "layer_norm1": "ln1",
            "self_attn.q_proj": "attn_q",
            "self_attn.k_proj": "attn_k",
            "self_attn.v_proj": "attn_v",
            "self_attn.out_proj": "attn_out",
            "layer_norm2": "ln2",
            "mlp.fc1": "ffn_up",
            "mlp.fc2": "ffn_down",
        },
    ),
}


def image_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    for files in filter(None, (checkpoint.adapter, checkpoint.source)):
        nested = files.json("processor_config.json").get("image_processor")
        if settings := nested or files.json("preprocessor_config.json"):
            return settings
    raise FileNotFoundError(
        f"{checkpoint.source.folder} has no preprocessor_config.json to say how pictures are prepared. "
        "Save the processor beside the model, or pass --text-only."
    )


def image_setting(checkpoint: Checkpoint, *path: str) -> Any:
    value: Any = image_settings(checkpoint)
    for key in path:
        if not isinstance(value, dict) or value.get(key) is None:
            raise ValueError(f"The image processor's config in {checkpoint.name} lacks {'.'.join(path)}.")
        value = value[key]
    return value


def image_size(checkpoint: Checkpoint, *path: str) -> int:
    return whole_number(f"The image processor's {'.'.join(path)}", image_setting(checkpoint, *path))


def encoder_metadata(
    checkpoint: Checkpoint,
    modality: Literal["vision", "audio"],
    projector: str,
    *,
    width: int,
    feed_forward: int,
    blocks: int,
    heads: int,
    epsilon: float,
    extra: Metadata,
) -> Metadata:
    metadata = {
        "projector_type": projector,
        "projection_dim": checkpoint.text_config.hidden_size,
        "embedding_length": width,
        "feed_forward_length": feed_forward,
        "block_count": blocks,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": float(epsilon),
    } | extra
    return {f"clip.has_{modality}_encoder": True} | {f"clip.{modality}.{key}": value for key, value in metadata.items()}


def picture_metadata(checkpoint: Checkpoint, size: int, patch_size: int, *, normalizes: bool = True) -> Metadata:
    """How pixels are prepared. `normalizes` is what the family's processor does unless its config says otherwise."""
    settings = image_settings(checkpoint)
    require("do_rescale", settings.get("do_rescale", True), True)
    if not math.isclose(
        factor := number("rescale_factor", settings.get("rescale_factor", 1 / 255)), 1 / 255, rel_tol=1e-4
    ):
        require("rescale_factor", factor, 1 / 255)

    def per_channel(key: str, neutral: float) -> list[float]:
        value = image_setting(checkpoint, key) if settings.get("do_normalize", normalizes) else neutral
        # Stored as integers, these would load without complaint and blank every picture.
        return [number(key, channel) for channel in (value if isinstance(value, list) else [value] * 3)]

    mean, deviation = per_channel("image_mean", 0), per_channel("image_std", 1)
    return {"image_size": size, "patch_size": patch_size, "image_mean": mean, "image_std": deviation}


def vit_metadata(checkpoint: Checkpoint, projector: str, epsilon: float, extra: Metadata) -> Metadata:
    config = checkpoint.config.vision_config
    return encoder_metadata(
        checkpoint,
        "vision",
        projector,
        width=config.hidden_size,
        feed_forward=config.intermediate_size,
        blocks=config.num_hidden_layers,
        heads=config.num_attention_heads,
        epsilon=epsilon,
        extra=extra,
    )


def siglip_metadata(checkpoint: Checkpoint, projector: str, extra: Metadata) -> Metadata:
    config = checkpoint.config.vision_config
    require("the vision tower's hidden_act", config.hidden_act, *GELU)
    if config.intermediate_size == config.hidden_size:
        raise ValueError("llama.cpp would swap the vision MLP's layers, as intermediate_size equals hidden_size.")
    picture = picture_metadata(checkpoint, config.image_size, config.patch_size)
    return vit_metadata(checkpoint, projector, config.layer_norm_eps, picture | extra) | {"clip.use_gelu": True}
