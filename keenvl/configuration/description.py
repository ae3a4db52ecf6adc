"""What the shared decoder needs to know of a family. Families differ in this data and in nothing else."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from keenvl.kernels.recurrence import state_size

TIME, HEIGHT, WIDTH = range(3)
_SCALED_ROPES = "linear", "yarn", "llama3", "proportional"


@dataclass(frozen=True)
class RopeSpec:
    """For each pair of channels, its frequency and the position axis that it follows."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]
    adjacent: bool = False  # pairs are neighbouring channels, not the two halves of a head
    scale: float = 1.0
    span: int = 0  # pairs are the two halves of each run of so many channels; 0 for a whole head

    @property
    def is_spatial(self) -> bool:
        return any(self.axes)


@dataclass(frozen=True)
class DenseSpec:
    width: int
    bias: bool = False
    activation: str = "silu"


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
    gates_shared: bool = False  # each token weighs the shared experts by a sigmoid


@dataclass(frozen=True)
class BranchSpec:
    """Routed experts that run beside a layer's MLP, with its activation, between norms of their own."""

    experts: int
    top_k: int
    width: int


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
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_width)
    value_norm: bool = False  # without a weight
    keys_as_values: bool = False  # the key's projection, before its norm and RoPE, is also the value's
    both_ways: bool = False  # a picture's tokens see its later ones too
    gated: bool = False  # the query's projection also gives a gate for each head's output


@dataclass(frozen=True)
class DeltaSpec:
    """A gated DeltaNet, whose state has one size however many tokens it has seen."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.value_heads * self.value_width

    @property
    def state_size(self) -> int:
        return state_size(self.channels, self.taps, self.value_heads, self.key_width, self.value_width)


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec | DeltaSpec  # what lets a token see the others, and so decides the layer's state
    feed_forward: DenseSpec | SparseSpec
    norm_eps: float
    post_norms: bool = False  # what each block gives is normalised too, before it joins the residual
    branch: BranchSpec | None = None  # these two need `post_norms`
    is_scaled: bool = False  # the output is multiplied by a stored number


@dataclass(frozen=True)
class PerLayerInputSpec:
    """A second embedding of each token, of which every layer gates in its own part."""

    vocabulary: int
    width: int


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary: int
    context: int
    hidden: int
    norm_eps: float
    layers: tuple[LayerSpec, ...]
    pad_token_id: int | None
    norm_offset: float = 0.0  # norms scale by their weight plus this
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    per_layer_input: PerLayerInputSpec | None = None

    @functools.cached_property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @functools.cached_property
    def is_recurrent(self) -> bool:
        return len(self.attentions) < len(self.layers)

    @functools.cached_property
    def ropes(self) -> tuple[RopeSpec, ...]:
        """Each that a layer has, once."""
        return tuple(dict.fromkeys(mixer.rope for mixer in self.attentions))

    @functools.cached_property
    def sparse_layers(self) -> list[SparseSpec]:
        return [layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, SparseSpec)]

    @functools.cached_property
    def mixtures(self) -> list[SparseSpec | BranchSpec]:
        return [*self.sparse_layers, *(layer.branch for layer in self.layers if layer.branch)]

    @functools.cached_property
    def has_experts(self) -> bool:
        return bool(self.mixtures)

    @functools.cached_property
    def borrowers(self) -> int:
        """How many layers read another's keys and values. They come last."""
        return sum(mixer.kv_layer is not None for mixer in self.attentions)

    @functools.cached_property
    def attends_both_ways(self) -> bool:
        return any(mixer.both_ways for mixer in self.attentions)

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


def describe_rope(
    text: PreTrainedConfig,
    axes: Sequence[int] | None = None,
    adjacent: bool = False,
    layer_type: str | None = None,
    turned: int = 0,
) -> RopeSpec:
    """With a `layer_type`, the config has RoPE parameters for each. It may cover only the first `turned` channels."""
    parameters = text.rope_parameters[layer_type] if layer_type else text.rope_parameters
    kind, width = parameters["rope_type"], turned or head_width(text)
    if not isinstance(theta := parameters["rope_theta"], (int, float)):
        raise ValueError(f"rope_theta must be a number, not {theta!r}.")
    if kind == "default":
        frequencies, scale = base_frequencies(theta, width), 1.0
    elif kind in _SCALED_ROPES:
        with torch.device("cpu"):
            scaled, scale = ROPE_INIT_FUNCTIONS[kind](text, layer_type=layer_type)
        frequencies = tuple(scaled.tolist())
    else:
        raise Unsupported(f"keenvl has the rope_type {', '.join(map(repr, _SCALED_ROPES))} or 'default', not {kind!r}.")
    axes = [TIME] * (width // 2) if axes is None else axes
    if not len(axes) == len(frequencies) == width // 2:
        raise Unsupported(f"RoPE must cover a whole head of {width} channels; check {parameters}.")
    still = (head_width(text) - width) // 2
    return RopeSpec(frequencies + (0.0,) * still, (*axes, *[TIME] * still), adjacent, scale, width if still else 0)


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
    heads, rope = text.num_attention_heads, describe_rope(text, rope_axes, adjacent_rope)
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
