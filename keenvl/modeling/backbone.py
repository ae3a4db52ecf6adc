"""A tower and the decoder, without the head: what transformers calls the base model. Families subclass it."""

import re
import warnings
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.utils import can_return_tuple

from keenvl.engine.batch import DeviceBatch
from keenvl.engine.cache import ledger_of
from keenvl.engine.graphs import may_replay
from keenvl.engine.model import Version
from keenvl.engine.tokens import UNKNOWN
from keenvl.kernels.operands import upload
from keenvl.modeling.decoder import DecoderOutput
from keenvl.modeling.encoding import Encoding
from keenvl.modeling.inputs.arguments import (
    OUTPUT_FLAGS,
    drop_unread,
    one_input,
    read_expert_types,
    read_ids,
    read_token_types,
)
from keenvl.modeling.inputs.prompt import (
    AUDIO,
    IMAGE,
    KIND_NAMES,
    TEXT,
    VIDEO,
    PromptLayout,
    override_positions,
    place,
    tabulate,
    tokens_ahead,
    with_features,
)
from keenvl.modeling.layers.recording import asked_for
from keenvl.modeling.ranks import is_sharded, shares_gradients
from keenvl.modeling.watch import Watch

# The arguments about a prompt's pictures and videos that every family's `forward` names.
MEDIA_ARGUMENTS = (
    "pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw", "image_sizes", "pixel_attention_mask",
    "mm_token_type_ids", "moe_mm_token_type_ids", "mm_encoder_outputs",
)  # fmt: skip


def _with_pictures(hidden: Tensor, features: Tensor | None, feature: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Embeddings [B, T, H] with pictures in their places, and what each of the first layers adds there."""
    if features is None:
        return hidden, []
    feature = feature.view(hidden.shape[:2])
    embedded, *levels = features.to(hidden.device)[:, feature.clamp(min=0)].to(hidden.dtype)
    has_feature = feature[..., None] >= 0
    return torch.where(has_feature, embedded, hidden), [torch.where(has_feature, level, 0) for level in levels]


class Backbone(Encoding):
    placeholder_advice: ClassVar[str] = ""
    media_arguments: ClassVar[tuple[str, ...]] = MEDIA_ARGUMENTS
    types_argument: ClassVar[str] = "mm_token_type_ids"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        towers = [name for name in self._modules if name != self.decoder_name]
        self._watches = Watch([self.decoder_name]), Watch(towers)

    # What a family may change

    def token_kinds(self, ids: np.ndarray) -> np.ndarray:
        """TEXT, IMAGE or VIDEO for each token."""
        return np.where(ids == self.config.image_token_id, IMAGE, TEXT)

    def ids_to_embed(self, ids: Tensor) -> Tensor:
        return ids

    def takes_vision_experts(self, ids: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        return np.zeros_like(ids, dtype=bool)

    # Shared

    @property
    def vocabulary(self) -> int:
        return self.config.text_config.vocab_size  # which follows `resize_token_embeddings`

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.decoder.embed_tokens = value

    def get_decoder(self) -> nn.Module:
        return self.decoder

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        return self.towers[0] if modality in ("image", "video") else self

    def get_placeholder_mask(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor,
        image_features: Tensor | None = None,
        video_features: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        """[B, T, 1], for `masked_scatter`: the pictures' places, and beside it the videos' if the family has video."""
        ids = self._recover_ids(inputs_embeds) if input_ids is None else input_ids.cpu().numpy()
        kinds, masks = self.token_kinds(ids), []
        for kind, features in zip(self.arguments_by_kind, (image_features, video_features, None), strict=False):
            masks.append(torch.from_numpy(kinds == kind)[..., None].to(inputs_embeds.device))
            if features is not None and (given := features.shape[:-1].numel()) != (room := (kinds == kind).sum()):
                raise ValueError(f"There are {given} {KIND_NAMES[kind]} features, and the prompt has room for {room}.")
        return tuple(masks) if len(masks) > 1 else masks[0]

    def _recover_ids(self, embeddings: Tensor | None) -> np.ndarray:
        """The special tokens that `embeddings` were looked up from. Other tokens are UNKNOWN."""
        assert embeddings is not None
        fields = {"image_token_id", *filter(re.compile("(image|video|audio)_.*_id").fullmatch, vars(self.config))}
        ids = torch.full(embeddings.shape[:2], UNKNOWN, device=embeddings.device)
        for token in (getattr(self.config, name) for name in fields):
            if token < self.vocabulary:
                embedding = self.decoder.embed(torch.tensor([token])).to(embeddings)
                ids = ids.masked_fill((embeddings == embedding).all(-1), token)
        return ids.cpu().numpy()

    def read_prompt(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        media: dict[str, Any],
        after: Cache | None = None,
        for_forward: bool = False,
    ) -> PromptLayout:
        """Check a prompt and lay it out, without running anything. It follows the tokens that `after` holds.

        `for_forward`, it may exceed the context, and if it has no picture at all its placeholders are ordinary tokens.
        """
        ids = self._recover_ids(inputs_embeds) if input_ids is None else read_ids(input_ids, self.vocabulary)
        (rows, new), past = ids.shape, 0 if after is None else after.get_seq_length()
        real, first_positions = self.decoder.follow(after, ids.shape, attention_mask, position_ids, for_forward)

        spatial = self.decoder.spec.has_spatial_positions
        media = {name: value for name, value in media.items() if value is not None}
        if input_ids is None:  # prompt tuning lengthens the embeddings alone
            media = {name: it for name, it in media.items() if "token_type" not in name or it.shape[-1] >= new}
        kinds = types = read_token_types(self.types_argument, media.pop(self.types_argument, None), rows, past, new)
        expert_types, encoded = media.pop("moe_mm_token_type_ids", None), media.pop("mm_encoder_outputs", {})
        encoded = {"image": encoded} if isinstance(encoded, Tensor) else encoded
        is_encoded = any(features is not None for features in encoded.values())
        if unread := sorted(media.keys() - set(self.pixel_arguments)):
            raise ValueError(f"This model does not take {', '.join(unread)}. Is the input from its own processor?")
        with_pixels = [kind for kind, names in self.arguments_by_kind.items() if names[0] in media]
        has_pixels = bool(with_pixels)
        if is_encoded and {IMAGE, VIDEO} & set(with_pixels):
            raise ValueError("Pass pixel values or mm_encoder_outputs, and not both.")
        if is_encoded and has_pixels:  # transformers encodes pictures beforehand, and never sound
            sound = self._features(self.arguments_by_kind[AUDIO], (), media)
            encoded = {**encoded, KIND_NAMES[AUDIO]: sound}
        if past and not (is_encoded or has_pixels):  # a decoding loop goes on passing what described them
            media = {}
        has_grids = spatial and bool(media)
        visuals = self.find_visuals(**media) if has_grids or (media and not is_encoded) else []

        # A lone token after a cache was generated, and embeddings may hold their pictures already.
        is_plain = not (visuals or is_encoded) and (input_ids is None or (past > 0 and new == 1))
        if for_forward and not (visuals or is_encoded or is_plain) and (self.token_kinds(ids)[real] != TEXT).any():
            is_plain = True
            warnings.warn("The input has placeholders and no pixel values, so the model sees no picture.", stacklevel=1)
        if is_plain:
            kinds = np.zeros_like(ids)
        elif kinds is None or not spatial:  # other families' processors mark more than the placeholders
            kinds = self.token_kinds(ids)
        is_visual = np.zeros_like(real) if is_plain else self.takes_vision_experts(ids, kinds)
        if self.decoder.spec.has_vision_experts:
            is_visual = read_expert_types(expert_types, is_visual, past)

        kinds = np.where(real, kinds, TEXT)
        visuals = with_features(visuals, encoded, kinds) if is_encoded else visuals
        if input_ids is not None and not all(visual.has_content for visual in visuals):
            raise ValueError("A grid was given without its pixel values. Pass the processor's whole output.")
        if is_encoded and spatial and not has_grids and position_ids is None:
            raise ValueError("Positions follow from the grids, so pass those with mm_encoder_outputs.")
        placed = place(visuals, kinds, self.placeholder_advice)
        known = ids if input_ids is not None else np.full_like(ids, UNKNOWN)
        tokens = tabulate(known, real, is_visual & real, placed if spatial else (), first_positions)
        if types is not None and self.decoder.spec.attends_both_ways:  # without types, transformers is causal too
            tokens["ahead"] = tokens_ahead(((types == IMAGE) | (types == VIDEO)) & real)
        if position_ids is not None:
            override_positions(tokens, position_ids)
        return PromptLayout(tokens, [item for item in placed if item.visual.has_content], past)

    def version(self, max_age: float = 0, keeps_state: bool = True) -> Version:
        """The towers matter only to keys, values and features that outlive the call, and are passed by otherwise."""
        backends, (watch, towers), probe = self.backends, self._watches, self.probe()
        watch.look(self, backends.attention, backends.experts, backends.use_hub, backends.caches_bytes, max_age=max_age)
        if keeps_state:
            towers.look(self, max_age=max_age)
        on_kernels = backends.allows_triton_experts and backends.ops_for(probe, False).fuses
        is_capturable = watch.is_capturable and (self.peers is None or self.peers.can_be_captured)
        replays = on_kernels and is_capturable and may_replay(probe)
        # A prompt fetches offloaded experts into stacks of its own, which a graph would hold for good.
        with_prompts = replays and not (self.decoder.spec.has_experts and backends.may_take_hub(probe.device))
        with_prompts &= not backends.offloads_experts
        weights = (watch.weights, towers.weights) if keeps_state else None
        is_hooked = watch.is_hooked or towers.is_hooked
        return Version(watch.layout, weights, watch.is_observed, replays, with_prompts, is_hooked)

    @torch.compiler.disable
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        prompt: PromptLayout | None = None,
        batch: DeviceBatch | None = None,
        **kwargs: Any,
    ) -> DecoderOutput:
        """`prompt` comes from `generate`, which lays it out once for all steps. The first encodes its pictures.

        `batch` comes from the runner, in place of all other arguments. Its tokens make one row.
        """
        decoder = self.decoder
        if batch is not None:
            ids = self.ids_to_embed(batch.ids[None])
            hidden, deepstack = _with_pictures(decoder.embed(ids), batch.features, batch.feature)
            extra = decoder.get_per_layer_inputs(ids) if decoder.spec.per_layer_input else None
            return decoder(
                inputs_embeds=hidden, deepstack=deepstack, batch=batch, per_layer_inputs=extra, return_dict=True
            )
        given = one_input(input_ids, inputs_embeds)
        media = {name: kwargs.pop(name) for name in self.media_arguments if name in kwargs}
        extra = kwargs.pop("per_layer_inputs", None) if decoder.spec.per_layer_input else None
        cache = decoder.open_cache(kwargs.pop("past_key_values", None) if cache is None else cache, use_cache)
        past = 0 if cache is None else cache.get_seq_length()
        encoded: Any = {}
        drop_unread(kwargs)
        kwargs |= {name: asked_for(name, kwargs, self.config, decoder.config) for name in OUTPUT_FLAGS}

        if prompt is None:
            is_alone = self.peers is None and not is_sharded(self.towers) and not shares_gradients(self)
            if kwargs["output_hidden_states"] is True and is_alone:
                media = self.with_encoded_pictures(media, output_hidden_states=True)
            prompt = self.read_prompt(input_ids, inputs_embeds, attention_mask, position_ids, media, cache, True)
            if cache is not None:
                prompt.identify_pictures()
                prompt.weights = None if past else self.version().weights
            self.encode_prompt(prompt)
            encoded = media.get("mm_encoder_outputs")
            encoded = encoded if isinstance(encoded, dict) and encoded else self.features_by_kind(prompt)
        elif prompt.encode_from is not None:
            self.encode_prompt(prompt, prompt.encode_from)
        tokens, feature = prompt.window(past, len(given), given.shape[1], input_ids)

        if decoder.spec.per_layer_input and (extra is None or inputs_embeds is None):  # `generate` keeps the prompt's
            extra = decoder.get_per_layer_inputs(self.ids_to_embed(decoder.ids_in(input_ids, inputs_embeds)))
        hidden, deepstack = decoder.embed(self.ids_to_embed(given)) if inputs_embeds is None else inputs_embeds, []
        if prompt.features is not None and (prompt.features.requires_grad or (feature >= 0).any()):
            hidden, deepstack = _with_pictures(hidden, prompt.features, upload(feature, hidden.device))
        if cache is not None and not past:
            ledger_of(cache).weights = prompt.weights
        out = decoder(
            inputs_embeds=hidden,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            use_cache=False,
            tokens=tokens,
            deepstack=deepstack,
            per_layer_inputs=extra,
            return_dict=True,
            **kwargs,
        )
        return type(out)(
            **out,
            image_outputs=encoded.get("image"),
            video_outputs=encoded.get("video"),
            audio_outputs=encoded.get("audio"),
        )
