"""What the shared decoder needs to know of a family. Families differ in this data and in nothing else."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
class DenseSpec:
    width: int
    bias: bool = False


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
    shared: DenseSpec | None = None  # experts that see every token
    float32_router: bool = False
    correction_bias: bool = False
    weight_floor: float = 0.0


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_width: int
    rope: RopeSpec
    qk_norm: bool = False
    bias: bool = False
    window: int | None = None  # a token sees this many, itself included
    kv_layer: int | None = None  # an earlier layer whose keys and values it reads, in place of having its own


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec  # what lets a token see the others, and so decides the layer's state
    feed_forward: DenseSpec | SparseSpec
    norm_eps: float


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary: int
    context: int
    hidden: int
    norm_eps: float
    layers: tuple[LayerSpec, ...]
    pad_token_id: int | None

    @functools.cached_property
    def ropes(self) -> tuple[RopeSpec, ...]:
        """Each that a layer has, once."""
        return tuple(dict.fromkeys(layer.mixer.rope for layer in self.layers))

    @functools.cached_property
    def sparse_layers(self) -> list[SparseSpec]:
        return [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, SparseSpec)]

    @functools.cached_property
    def has_vision_experts(self) -> bool:
        return any(len(sparse.groups) > 1 for sparse in self.sparse_layers)

    @functools.cached_property
    def has_spatial_positions(self) -> bool:
        return any(rope.is_spatial for rope in self.ropes)


class Unsupported(ValueError):
    """What keenvl's classes do not implement. `from_pretrained` then gives transformers' class."""


def require(config: object, **supported: Any) -> None:
    """Refuse settings that would change the result and that are not implemented. A missing field is fine."""
    for name, value in supported.items():
        found = getattr(config, name, None)
        if found is not None and found != value:
            raise Unsupported(f"keenvl supports only {name}={value!r}, and this config has {found!r}.")


def head_width(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def context_of(text: Mapping[str, Any]) -> int:
    """From a text config's values. Scaling RoPE lengthens the context, whether or not the stated one is raised too."""
    stated, rope = text["max_position_embeddings"], text.get("rope_parameters") or text.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) not in ("linear", "yarn") or not rope.get("factor"):
        return stated
    return max(stated, int(rope["factor"] * (rope.get("original_max_position_embeddings") or stated)))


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
        raise Unsupported(f"keenvl has the rope_type 'default', 'linear', 'yarn' or 'llama3', and not {kind!r}.")
    axes = [TIME] * (width // 2) if axes is None else axes
    if not len(axes) == len(frequencies) == width // 2:
        raise Unsupported(f"RoPE must cover a whole head of {width} channels; check {text.rope_parameters}.")
    return RopeSpec(frequencies, tuple(axes), adjacent, scale)


def describe_decoder(
    text: PreTrainedConfig,
    *,
    layers: Sequence[SparseSpec | None] | None = None,
    rope_axes: Sequence[int] | None = None,
    adjacent_rope: bool = False,
    qk_norm: bool = False,
    attention_bias: bool = False,
    mlp_bias: bool = False,
    reads_layer_types: bool = False,
) -> DecoderSpec:
    """Read the fields that every text config shares. In `layers`, None is a dense layer, as all are by default."""
    require(text, hidden_act="silu", attention_dropout=0)
    heads, rope = text.num_attention_heads, _describe_rope(text, rope_axes, adjacent_rope)
    full = AttentionSpec(heads, text.num_key_value_heads or heads, head_width(text), rope, qk_norm, attention_bias)
    dense, kinds = DenseSpec(text.intermediate_size, mlp_bias), getattr(text, "layer_types", None)

    def describe_layer(layer: int) -> LayerSpec:
        slides = reads_layer_types and kinds is not None and kinds[layer] == "sliding_attention"
        mixer = replace(full, window=text.sliding_window) if slides else full
        return LayerSpec(mixer, (layers[layer] if layers else None) or dense, text.rms_norm_eps)

    if not reads_layer_types:
        require(text, use_sliding_window=False)
    return DecoderSpec(
        vocabulary=text.vocab_size,
        context=context_of(vars(text)),
        hidden=text.hidden_size,
        norm_eps=text.rms_norm_eps,
        layers=tuple(map(describe_layer, range(len(layers) if layers else text.num_hidden_layers))),
        pad_token_id=text.pad_token_id,
    )
