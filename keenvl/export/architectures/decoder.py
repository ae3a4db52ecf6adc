"""What the text models have in common."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from ..checkpoint import HEAD, Checkpoint
from ..declaration import Entry, Metadata, Names, Plan, Precision, To, require, take, within
from ..lazy import LazyTensor, Transform, concatenate, stack
from ..vocabulary import Vocabulary, read_vocabulary, tokenizer_metadata

SLIDING, FULL = "sliding_attention", "full_attention"


def layers(names: Names) -> Names:
    return within("layers.{}.", "blk.{}.", names)


def mlp(source: str, suffix: str = "") -> Names:
    return {f"{source}.{part}_proj.weight": f"ffn_{part}{suffix}.weight" for part in ("gate", "up", "down")}


def split_experts(source: str) -> Names:
    """transformers fuses each expert's gate and up projections, gate first."""
    return {
        f"{source}.gate_up_proj": [
            To("ffn_gate_exps.weight", rows=lambda experts: experts.chunk(2, dim=1)[0]),
            To("ffn_up_exps.weight", rows=lambda experts: experts.chunk(2, dim=1)[1]),
        ],
        f"{source}.down_proj": "ffn_down_exps.weight",
    }


def stack_experts(checkpoint: Checkpoint, prefix: str, down_shape: tuple[int, ...]) -> dict[str, LazyTensor]:
    """Remove the experts that are stored one by one under `prefix`, and return transformers' two stacks of them."""
    weights, (count, hidden, width) = checkpoint.weights, down_shape

    def each(part: str, shape: tuple[int, int]) -> Iterator[LazyTensor]:
        for name in (f"{prefix}.{index}.{part}_proj.weight" for index in range(count)):
            if name not in weights or (weights[name].shape, weights[name].dtype) != (shape, "F32"):
                raise ValueError(f"The config calls for {name}, unquantised and of shape {list(shape)}.")
            yield weights.pop(name)

    pairs = zip(each("gate", (width, hidden)), each("up", (width, hidden)), strict=True)
    return {"gate_up_proj": stack(list(map(concatenate, pairs))), "down_proj": stack([*each("down", (hidden, width))])}


def adjacent_rope_pairs(head_size: int) -> Transform:
    """Reorder a projection's rows for a RoPE that rotates neighbours, where transformers rotates a head's halves."""

    def reorder(weight: torch.Tensor) -> torch.Tensor:
        return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)

    return reorder


# No biases are listed: llama.cpp ignores or refuses them in most of these models, so they must have no mapping.
BLOCK: Names = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    **mlp("mlp"),
}
DECODER: Names = {"embed_tokens": To("token_embd", Precision.AT_LEAST_8_BITS), "norm": "output_norm", **layers(BLOCK)}


def rope_metadata(rope: dict[str, Any], *scalings: str) -> Metadata:
    """RoPE's base, and its scaling if that is one of `scalings`."""
    kind = rope["rope_type"]
    require("rope_type", kind, "default", *scalings)
    require("partial_rotary_factor", rope.get("partial_rotary_factor", 1), 1)
    metadata: Metadata = {"rope.freq_base": float(rope["rope_theta"])}
    if kind != "default":
        metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        fixed = {"attention_factor": None, "mscale": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
        for setting, value in fixed.items():
            require(setting, rope.get(setting, value), value)
        metadata["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return metadata


def one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def attention_shape(head_size: int, key_value_heads: int | list[int]) -> Metadata:
    return {
        "attention.head_count_kv": key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.dimension_count": head_size,
    }


def text_model(
    checkpoint: Checkpoint,
    architecture: str,
    names: Names,
    metadata: Metadata,
    *,
    vocabulary: Vocabulary | None = None,
    tokenizer_model: str | None = None,
    shown_tokens: Collection[str] = (),
    trim_to_tokenizer: bool = False,
) -> Plan:
    """Plan a decoder. `metadata` adds to and overrides the usual keys, all without the architecture's prefix."""
    config, weights = checkpoint.text_config, checkpoint.weights
    vocabulary = vocabulary or read_vocabulary(checkpoint)
    if trim_to_tokenizer:
        for name in weights.keys() & {checkpoint.embedding, f"{checkpoint.decoder}embed_tokens_per_layer.weight", HEAD}:
            weights[name] = weights[name].first(len(vocabulary))
    rows = len(weights[checkpoint.embedding])

    if "attention.key_length" not in metadata:
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        metadata = attention_shape(head_size, config.num_key_value_heads) | metadata
    metadata = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    } | metadata
    if metadata.get("attention.sliding_window") and {SLIDING, FULL} - set(config.layer_types):
        checkpoint.notes.append("llama.cpp build 9222 aborts on a model that lacks sliding or full-attention layers.")
    tensors: dict[str, Entry] = take(checkpoint, checkpoint.decoder, names)
    tensors |= take(checkpoint, "", {HEAD: To("output.weight", Precision.AT_LEAST_8_BITS)})
    return Plan(
        {"general.architecture": architecture}
        | {f"{architecture}.{key}": value for key, value in metadata.items()}
        | tokenizer_metadata(checkpoint, vocabulary, rows, tokenizer_model, shown_tokens),
        tensors,
    )
