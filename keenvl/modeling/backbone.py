"""A tower and the decoder, without the head: what transformers calls the base model. Families subclass it."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.modeling_outputs import MoeModelOutputWithPast

from keenvl.engine.batch import DeviceBatch
from keenvl.engine.cache import KVLayer, adopt, commit, ledger_of
from keenvl.engine.graphs import may_replay
from keenvl.engine.model import Version
from keenvl.engine.tokens import UNKNOWN
from keenvl.kernels.backends import Backends
from keenvl.kernels.operands import AttentionPlan, PageTable, upload
from keenvl.kernels.ops import Ops
from keenvl.modeling.decoder import Decoder, DecoderOutput
from keenvl.modeling.inputs.arguments import (
    check_context,
    read_expert_types,
    read_ids,
    read_token_types,
    refuse_unread,
    require_packing_positions,
)
from keenvl.modeling.inputs.masks import plan_attention, real_columns
from keenvl.modeling.inputs.prompt import (
    IMAGE,
    TEXT,
    Layout,
    Visual,
    in_chunks,
    override_positions,
    pixels_of,
    place,
    tabulate,
)
from keenvl.modeling.layers.context import Context
from keenvl.modeling.layers.rope import rotation_for
from keenvl.modeling.parallel.peers import Peers
from keenvl.modeling.ranks import device_of, is_sharded, shares_gradients
from keenvl.modeling.watch import Watch

# Every argument that describes a prompt's pictures and videos, in any family.
MEDIA_ARGUMENTS = (
    "pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw", "image_sizes", "pixel_attention_mask",
    "mm_token_type_ids", "moe_mm_token_type_ids",
)  # fmt: skip


def _with_features(hidden: Tensor, features: Tensor | None, feature: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Embeddings [B, T, H] with pictures in their places, and what each of the first layers adds there."""
    if features is None:
        return hidden, []
    feature = feature.view(hidden.shape[:2])
    embedded, *levels = features.to(hidden.device)[:, feature.clamp(min=0)].to(hidden.dtype)
    has_feature = feature[..., None] >= 0
    return torch.where(has_feature, embedded, hidden), [torch.where(has_feature, level, 0) for level in levels]


class Backbone(nn.Module):
    decoder_name: ClassVar[str] = "language_model"
    pixel_arguments: ClassVar[tuple[str, ...]]  # those of `find_visuals`
    placeholder_advice: ClassVar[str] = ""
    frames_per_token: ClassVar[int] = 1  # a long video is encoded in pieces of a multiple of this
    patch_budget = 32_768  # patches in one pass of the tower, which bounds its activations
    peers: Peers | None = None  # when `distributed_config` has split the model

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config
        self.backends = Backends()
        self.build_towers(config)
        self._watches = Watch([self.decoder_name]), Watch(list(self._modules))
        self.add_module(self.decoder_name, Decoder(config.describe_decoder()))

    # What a family supplies

    def build_towers(self, config: PreTrainedConfig) -> None:
        raise NotImplementedError

    def find_visuals(self, **pixel_arguments: Any) -> list[Visual]:
        """Split the processor's output into its pictures, then its videos."""
        raise NotImplementedError

    def encode(self, visuals: list[Visual], ops: Ops) -> Tensor:
        """[levels, tokens, H]. Level 0 replaces the placeholders' embeddings; level i is added after layer i - 1."""
        raise NotImplementedError

    def blank_visual(self) -> Visual:
        """The smallest picture that `encode` takes."""
        raise NotImplementedError

    def token_kinds(self, ids: np.ndarray) -> np.ndarray:
        """TEXT, IMAGE or VIDEO for each token."""
        return np.where(ids == self.config.image_token_id, IMAGE, TEXT)

    def takes_vision_experts(self, ids: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        return np.zeros_like(ids, dtype=bool)

    # Shared

    @property
    def decoder(self) -> Decoder:
        return getattr(self, self.decoder_name)

    @property
    def towers(self) -> list[nn.Module]:
        """The tower, then its projector if that is a module of its own."""
        return [module for module in self.children() if module is not self.decoder]

    @property
    def vocabulary(self) -> int:
        return self.config.text_config.vocab_size  # which follows `resize_token_embeddings`

    def get_input_embeddings(self) -> nn.Module:
        return self.decoder.embed_tokens

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        return self.towers[0] if modality in ("image", "video") else self

    def embed(self, ids: Tensor) -> Tensor:
        weight = self.decoder.embed_tokens.weight
        return self.decoder.embed_tokens(ids if weight.is_meta else ids.to(device_of(weight)))

    def probe(self) -> Tensor:
        """An empty tensor with the device and dtype that the model computes in, offloaded or not."""
        weight = self.decoder.embed_tokens.weight
        if weight.is_meta:
            return self.embed(torch.zeros(0, dtype=torch.int64))
        return torch.empty(0, dtype=weight.dtype, device=device_of(weight))

    def _recover_ids(self, embeddings: Tensor | None) -> np.ndarray:
        """The special tokens that `embeddings` were looked up from. Other tokens are UNKNOWN."""
        assert embeddings is not None
        fields = [name for name in vars(self.config) if name.startswith(("image_", "video_")) and name.endswith("_id")]
        ids = torch.full(embeddings.shape[:2], UNKNOWN, device=embeddings.device)
        for token in (getattr(self.config, name) for name in fields):
            if token < self.vocabulary:
                embedding = self.embed(torch.tensor([token])).to(embeddings)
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
    ) -> Layout:
        """Check a prompt and lay it out, without running anything. It follows the tokens that `after` holds."""
        ids = self._recover_ids(inputs_embeds) if input_ids is None else read_ids(input_ids, self.vocabulary)
        (rows, new), past = ids.shape, 0 if after is None else after.get_seq_length()
        first_positions = np.zeros(rows, dtype=np.int64)
        if after is not None and past:
            first_positions = ledger_of(after).tokens["next_position"][:, -1]
            if len(first_positions) != rows:
                raise ValueError(f"The cache holds {len(first_positions)} rows, and the input has {rows}.")
        real = real_columns(attention_mask, rows, past + new)
        check_context(real, position_ids, self.decoder.spec.context)
        real = real[:, past:]

        spatial = self.decoder.spec.has_spatial_positions
        media = {name: value for name, value in media.items() if value is not None}
        kinds = read_token_types("mm_token_type_ids", media.pop("mm_token_type_ids", None), rows, past, new)
        expert_types = media.pop("moe_mm_token_type_ids", None)
        if unread := sorted(media.keys() - set(self.pixel_arguments)):
            raise ValueError(f"This model does not take {', '.join(unread)}. Is the input from its own processor?")
        visuals = self.find_visuals(**media) if media else []
        if input_ids is not None and any(visual.pixels is None for visual in visuals):
            raise ValueError("A grid was given without its pixel values. Pass the processor's whole output.")

        # A lone token after a cache was generated, and embeddings may hold their pictures already.
        is_plain = not visuals and (input_ids is None or (past > 0 and new == 1))
        if is_plain:
            kinds = np.zeros_like(ids)
        elif kinds is None or not spatial:  # other families' processors mark more than the placeholders
            kinds = self.token_kinds(ids)
        is_visual = np.zeros_like(real) if is_plain else self.takes_vision_experts(ids, kinds)
        if self.decoder.spec.has_vision_experts:
            is_visual = read_expert_types(expert_types, is_visual, past)

        placed = place(visuals, np.where(real, kinds, TEXT), self.placeholder_advice)
        known = ids if input_ids is not None else np.full_like(ids, UNKNOWN)
        tokens = tabulate(known, real, is_visual & real, placed if spatial else (), first_positions)
        if position_ids is not None:
            override_positions(tokens, position_ids)
        return Layout(tokens, [item for item in placed if item.visual.pixels is not None], past)

    def version(self, max_age: float = 0, keeps_state: bool = True) -> Version:
        """The towers matter only to keys, values and features that outlive the call, and are passed by otherwise."""
        backends, (watch, towers), probe = self.backends, self._watches, self.probe()
        watch.look(self, backends.attention, backends.experts, backends.use_hub, max_age=max_age)
        if keeps_state:
            towers.look(self, max_age=max_age)
        on_kernels = backends.allows_triton_experts and backends.ops_for(probe, False).fuses and self.peers is None
        replays = on_kernels and watch.is_capturable and may_replay(probe)
        # A prompt fetches offloaded experts into stacks of its own, which a graph would hold for good.
        with_prompts = replays and not (self.decoder.spec.sparse_layers and backends.may_take_hub(probe.device))
        with_prompts &= not backends.offloads_experts
        weights = (watch.weights, towers.weights) if keeps_state else None
        return Version(watch.layout, weights, watch.is_observed, replays, with_prompts)

    def encode_prompt(self, prompt: Layout, from_column: int = 0) -> None:
        """Run the tower on the visuals that the cache, which ends at `from_column`, does not hold."""
        if self.peers is not None:
            self.peers.require_same(prompt)
        needed = [item for item in prompt.placed if prompt.first_column + item.columns[-1] >= from_column]
        offset, prompt.encode_from = 0, None
        for item in needed:
            prompt.feature[item.row, item.columns] = offset + np.arange(len(item.columns))
            offset += len(item.columns)
        if needed:
            prompt.features = self.encode_in_chunks([item.visual for item in needed])
        elif is_sharded(self.towers) or (shares_gradients(self) and self._trains_towers()):
            # Another rank may have pictures. No token takes these features, so their gradients are zero.
            prompt.features = self.encode_in_chunks([self.blank_visual()])

    def _trains_towers(self) -> bool:
        return any(weight.requires_grad for tower in self.towers for weight in tower.parameters())

    def encode_in_chunks(self, visuals: Sequence[Visual]) -> Tensor:
        if self.peers is not None:
            return self.peers.encode(visuals, self._encode_here, self.probe(), self.frames_per_token)
        return self._encode_here(visuals)

    def _encode_here(self, visuals: Sequence[Visual]) -> Tensor:
        probe = self.probe()
        differentiable = self._trains_towers() or any(pixels.requires_grad for pixels in pixels_of(visuals))
        ops = self.backends.ops_for(probe, torch.is_grad_enabled() and differentiable)
        weight = next(self.towers[0].parameters())
        device = probe.device if weight.is_meta else device_of(weight)
        # Every rank must call a sharded tower equally often, so it runs once, whatever the pictures' size.
        chunks = [visuals] if is_sharded(self.towers) else in_chunks(visuals, self.patch_budget, self.frames_per_token)
        return torch.cat([self.encode([visual.on(device) for visual in chunk], ops) for chunk in chunks], dim=1)

    def _decode(
        self,
        hidden: Tensor,
        deepstack: list[Tensor],
        positions: Tensor,
        is_visual: Tensor | None,
        attention: AttentionPlan | dict[int, PageTable],
        cache: list[KVLayer] | None = None,
        **outputs: bool,
    ) -> DecoderOutput:
        """The decoder on what `_with_features` gives. The other tensors describe those tokens, flattened."""
        gradients = torch.is_grad_enabled()
        context = Context(
            backends=self.backends,
            ops=self.backends.ops_for(hidden, gradients),
            gradients=gradients,
            rotations=[rotation_for(rope, positions) for rope in self.decoder.spec.ropes],
            attention=attention,
            cache=cache,
            is_visual=is_visual.bool() if is_visual is not None and self.decoder.spec.has_vision_experts else None,
        )
        return self.decoder(hidden, context, deepstack, **outputs)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        prompt: Layout | None = None,
        batch: DeviceBatch | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """`prompt` comes from `generate`, which lays it out once for all steps. The first encodes its pictures.

        `batch` comes from the runner, in place of all other arguments. Its tokens make one row.
        """
        if batch is not None:
            embedded = _with_features(self.embed(batch.ids[None]), batch.features, batch.feature)
            return self._decode(*embedded, batch.positions, batch.is_visual, batch.tables)
        media = {name: kwargs.pop(name) for name in MEDIA_ARGUMENTS if name in kwargs}
        cache = kwargs.pop("past_key_values", None) if cache is None else cache
        refuse_unread(kwargs)
        require_packing_positions(kwargs, position_ids)
        if isinstance(output_hidden_states, (list, tuple, set)):
            raise ValueError("output_hidden_states cannot choose layers: pass True, and index the result.")
        tokens = input_ids if inputs_embeds is None else inputs_embeds
        if tokens is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        cache, layers = self._open_cache(cache, use_cache)
        past = layers[0].length if layers else 0

        if prompt is None:
            prompt = self.read_prompt(input_ids, inputs_embeds, attention_mask, position_ids, media, cache)
            if cache is not None:
                prompt.identify_pictures()
                prompt.weights = None if past else self.version().weights
            self.encode_prompt(prompt)
        elif prompt.encode_from is not None:
            self.encode_prompt(prompt, prompt.encode_from)
        rows, new = tokens.shape[:2]
        described, feature = prompt.window(past, rows, new, input_ids)
        plan = plan_attention(attention_mask, position_ids, rows, past, new)

        hidden = self.embed(tokens) if inputs_embeds is None else inputs_embeds
        fields = np.dstack([described["position"], described["is_visual"], feature])
        positions, is_visual, feature_index = upload(fields, hidden.device).flatten(0, 1).split([3, 1, 1], dim=1)
        has_features = prompt.features is not None and (prompt.features.requires_grad or (feature >= 0).any())
        # The vision experts run on no tokens if another rank may be waiting for their gradients.
        has_visual = described["is_visual"].any() or shares_gradients(self)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if output_router_logits is None:
            configs = self.config, self.config.text_config
            output_router_logits = any(getattr(it, "output_router_logits", False) for it in configs)
        hidden, deepstack = _with_features(hidden, prompt.features if has_features else None, feature_index[:, 0])
        out = self._decode(
            hidden,
            deepstack,
            positions,
            is_visual[:, 0] if has_visual else None,
            plan,
            layers,
            output_hidden_states=bool(output_hidden_states),
            output_router_logits=bool(output_router_logits),
        )
        if cache is not None:
            if not past:
                ledger_of(cache).weights = prompt.weights
            commit(cache, described)
        return type(out)(cache=cache, **out)

    def _open_cache(self, cache: Cache | None, use_cache: bool | None) -> tuple[Cache | None, list[KVLayer] | None]:
        if self.training and torch.is_grad_enabled() and any(lay.gradient_checkpointing for lay in self.decoder.layers):
            if cache is not None:
                raise ValueError("A cache cannot be used with gradient checkpointing, which runs each layer twice.")
            return None, None
        if use_cache is None:
            use_cache = self.config.text_config.use_cache and not self.training
        if cache is None and use_cache:
            cache = DynamicCache()
        return cache, None if cache is None else adopt(cache, len(self.decoder.layers))
