"""What the shared decoder needs to know of a family. Families differ in this data and in nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

TIME, HEIGHT, WIDTH = range(3)


@dataclass(frozen=True)
class RopeSpec:
    """For each pair of channels, its frequency and the position axis that it follows."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]
    adjacent: bool = False  # pairs are neighbouring channels, not the two halves of a head
    scale: float = 1.0

    @property
    def is_spatial(self) -> bool:
        return any(self.axes)


@dataclass(frozen=True)
class ExpertGroupSpec:
    name: str  # the submodule that holds its router and experts; empty for a layer's only group
    width: int | None  # None: the group routes, but its experts hand a token back unchanged


@dataclass(frozen=True)
class SparseSpec:
    """A mixture-of-experts layer. Text goes to the first group, and visual tokens to the second if there is one."""

    groups: tuple[ExpertGroupSpec, ...]
    experts: int
    top_k: int
    shared_width: int = 0
    float32_router: bool = False
    correction_bias: bool = False
    weight_floor: float = 0.0


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary: int
    context: int
    hidden: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    norm_eps: float
    rope: RopeSpec
    layers: tuple[SparseSpec | None, ...]  # None is a dense layer
    pad_token_id: int | None
    qk_norm: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def has_vision_experts(self) -> bool:
        return any(layer is not None and len(layer.groups) > 1 for layer in self.layers)


def require(config: object, **supported: Any) -> None:
    """Refuse settings that would change the result and that are not implemented. A missing field is fine."""
    for name, value in supported.items():
        found = getattr(config, name, None)
        if found is not None and found != value:
            raise ValueError(
                f"keenvl supports only {name}={value!r}, and this config has {found!r}. "
                "Call keenvl.unregister() to load it with transformers' own classes."
            )


def head_width(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def base_frequencies(theta: float, width: int) -> tuple[float, ...]:
    # Rounded as float32 throughout, like the frequencies that the models were trained with.
    return tuple((1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width)).tolist())


def _describe_rope(text: PreTrainedConfig, axes: Sequence[int] | None, adjacent: bool) -> RopeSpec:
    kind, width = text.rope_parameters["rope_type"], head_width(text)
    if not isinstance(theta := text.rope_parameters["rope_theta"], (int, float)):
        raise ValueError(f"rope_theta must be a number, not {theta!r}.")
    if kind == "default":
        frequencies, scale = base_frequencies(theta, width), 1.0
    elif kind in ("linear", "yarn", "llama3"):
        with torch.device("cpu"):
            scaled, scale = ROPE_INIT_FUNCTIONS[kind](text)
        frequencies = tuple(scaled.tolist())
    else:
        raise ValueError(f"rope_type {kind!r} is not supported: use 'default', 'linear', 'yarn' or 'llama3'.")
    axes = [TIME] * (width // 2) if axes is None else axes
    if not len(axes) == len(frequencies) == width // 2:
        raise ValueError(f"RoPE must cover a whole head of {width} channels; check {text.rope_parameters}.")
    return RopeSpec(frequencies, tuple(axes), adjacent, scale)


def describe_decoder(
    text: PreTrainedConfig,
    *,
    layers: Sequence[SparseSpec | None] | None = None,
    rope_axes: Sequence[int] | None = None,
    adjacent_rope: bool = False,
    **features: bool,
) -> DecoderSpec:
    """Read the fields that every text config shares. By default all layers are dense and RoPE has one axis."""
    require(text, hidden_act="silu", attention_dropout=0, use_sliding_window=False)
    return DecoderSpec(
        vocabulary=text.vocab_size,
        context=text.max_position_embeddings,
        hidden=text.hidden_size,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads or text.num_attention_heads,
        head_width=head_width(text),
        mlp_width=text.intermediate_size,
        norm_eps=text.rms_norm_eps,
        rope=_describe_rope(text, rope_axes, adjacent_rope),
        layers=tuple(layers or [None] * text.num_hidden_layers),
        pad_token_id=text.pad_token_id,
        **features,
    )
