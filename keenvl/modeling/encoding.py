"""A backbone's towers: what a family supplies, and the calls that encode pictures."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import can_return_tuple

from keenvl.engine.peers import Peers
from keenvl.kernels.backends import ATTENTION_NAMES, Backends
from keenvl.kernels.ops import Ops
from keenvl.kernels.reference import REFERENCE
from keenvl.modeling.decoder import Decoder
from keenvl.modeling.inputs.prompt import IMAGE, KIND_NAMES, PromptLayout, Visual, in_chunks, levels_of, pixels_of
from keenvl.modeling.layers.recording import asked_for
from keenvl.modeling.parallel.together import encode_together, require_same
from keenvl.modeling.part import Part
from keenvl.modeling.ranks import device_of, is_sharded, shares_gradients
from keenvl.modeling.vision.tower import TowerOutput

_NOTHING_RECORDED = {"output_hidden_states": False, "output_attentions": False}


class Encoding(Part):
    decoder_name: ClassVar[str] = "language_model"
    arguments_by_kind: ClassVar[Mapping[int, tuple[str, ...]]]  # of `find_visuals`: the pixels, then their description
    former_names: ClassVar[Mapping[str, str]] = {}  # parts of the first release's names, and today's, replaced in turn
    frames_per_token: ClassVar[int] = 1  # a long video is encoded in pieces of a multiple of this
    patch_axis: ClassVar[int] = 0  # along which one picture follows another in the tower's states
    patch_budget = 32_768  # patches in one pass of the tower, which bounds its activations
    peers: Peers | None = None  # when `distributed_config` has split the model

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config
        self.backends = Backends()
        spec = config.describe_decoder()
        self.build_towers(config)
        self.add_module(self.decoder_name, Decoder(spec, config.text_config, self.backends))

    # What a family supplies

    def build_towers(self, config: PreTrainedConfig) -> None:
        raise NotImplementedError

    def find_visuals(self, **pixel_arguments: Any) -> list[Visual]:
        """Split the processor's output into its pictures, then its videos."""
        raise NotImplementedError

    def encode(self, visuals: list[Visual], ops: Ops, **outputs: Any) -> TowerOutput:
        """`pooler_output` is [tokens, H], and replaces the placeholders' embeddings."""
        raise NotImplementedError

    def blank_visual(self) -> Visual:
        """The smallest picture that `encode` takes."""
        raise NotImplementedError

    @property
    def feature_levels(self) -> int:
        """The embeddings, and one more for each decoder layer that adds features."""
        return 1

    def feature_counts(self, visuals: Sequence[Visual]) -> list[int]:
        """How transformers' class divides the features that it returns."""
        return [visual.tokens for visual in visuals]

    # Parts

    @property
    def decoder(self) -> Decoder:
        return getattr(self, self.decoder_name)

    @property
    def pixel_arguments(self) -> tuple[str, ...]:
        return tuple(name for names in self.arguments_by_kind.values() for name in names)

    @property
    def towers(self) -> list[nn.Module]:
        """The tower, then its projector if that is a module of its own."""
        return [module for module in self.children() if module is not self.decoder]

    def probe(self) -> Tensor:
        """An empty tensor with the device and dtype that the model computes in, offloaded or not."""
        weight = self.decoder.embed_tokens.weight
        if weight.is_meta:
            return self.decoder.embed(torch.zeros(0, dtype=torch.int64))
        return torch.empty(0, dtype=weight.dtype, device=device_of(weight))

    # For a prompt

    def encode_prompt(self, prompt: PromptLayout, from_column: int = 0) -> None:
        """Run the tower on the visuals that the cache, which ends at `from_column`, does not hold."""
        if self.peers is not None:
            require_same(self.peers, prompt)
        visuals = prompt.number_features(from_column)
        if visuals and self.peers is not None and visuals[0].features is None:
            prompt.features = encode_together(
                self.peers, visuals, self.encode_in_chunks, self.probe(), self.frames_per_token
            )
        elif visuals:
            prompt.features = self.encode_in_chunks(visuals)
        elif is_sharded(self.towers) or (shares_gradients(self) and self._trains_towers()):
            # Another rank may have pictures. No token takes these features, so their gradients are zero.
            prompt.features = self.encode_in_chunks([self.blank_visual()])

    def encode_in_chunks(self, visuals: Sequence[Visual]) -> Tensor:
        """[levels, tokens, H]. Level 0 replaces the placeholders' embeddings; level i is added after layer i - 1."""
        if visuals[0].features is not None:  # they came encoded
            return torch.cat([visual.features for visual in visuals if visual.features is not None], dim=1)
        levels = [levels_of(self._run_towers(chunk, **_NOTHING_RECORDED)) for chunk in self._chunks(visuals)]
        return levels[0] if len(levels) == 1 else torch.cat(levels, dim=1)

    def _chunks(self, visuals: Sequence[Visual]) -> Sequence[Sequence[Visual]]:
        # Every rank must call a sharded tower equally often, so it runs once, whatever the pictures' size.
        return [visuals] if is_sharded(self.towers) else in_chunks(visuals, self.patch_budget, self.frames_per_token)

    def _run_towers(self, visuals: Sequence[Visual], **outputs: Any) -> TowerOutput:
        probe, weight = self.probe(), next(self.towers[0].parameters())
        needs_gradients = torch.is_grad_enabled() and (
            self._trains_towers() or any(pixels.requires_grad for pixels in pixels_of(visuals))
        )
        device = probe.device if weight.is_meta else device_of(weight)
        in_torch = ATTENTION_NAMES.get(self.config.vision_config._attn_implementation) == "torch"
        ops = REFERENCE if in_torch else self.backends.ops_for(probe, needs_gradients)
        return self.encode([visual.on(device) for visual in visuals], ops, return_dict=True, **outputs)

    def _trains_towers(self) -> bool:
        return any(weight.requires_grad for tower in self.towers for weight in tower.parameters())

    # transformers' interface

    @torch.compiler.disable
    def _features(self, names: Sequence[str], args: Sequence[Any], options: Mapping[str, Any]) -> TowerOutput:
        given = {name: options.get(name) for name in names} | dict(zip(names, args, strict=False))
        if not (visuals := self.find_visuals(**given)):
            raise ValueError("There is nothing that this model can encode. Pass the processor's output.")
        outputs = {name: asked_for(name, options, self.config, self.config.vision_config) for name in _NOTHING_RECORDED}
        chunks = [visuals] if any(outputs.values()) else self._chunks(visuals)
        out, *others = parts = [self._run_towers(chunk, **outputs) for chunk in chunks]
        if others:
            out.last_hidden_state = torch.cat([part.last_hidden_state for part in parts], dim=self.patch_axis)
        return self._divided(out, torch.cat(list(map(levels_of, parts)), dim=1), visuals)

    def _divided(self, out: TowerOutput, levels: Tensor, visuals: Sequence[Visual]) -> TowerOutput:
        embeddings, *added = (level.split(self.feature_counts(visuals)) for level in levels)
        out.pooler_output, out.deepstack_features = embeddings, added or None
        return out

    def with_encoded_pictures(self, media: Mapping[str, Any], output_hidden_states: bool) -> dict[str, Any]:
        """A call's `media` arguments, with `mm_encoder_outputs` in place of the pixel values."""
        rest, encoded = {name: value for name, value in media.items() if value is not None}, {}
        options = rest | _NOTHING_RECORDED | {"output_hidden_states": output_hidden_states}
        for kind, names in self.arguments_by_kind.items():
            if names[0] in rest and "mm_encoder_outputs" not in rest:
                encoded[KIND_NAMES[kind]] = self._features(names, (), options)
                del rest[names[0]]
        return rest | {"mm_encoder_outputs": encoded} if encoded else rest

    def features_by_kind(self, prompt: PromptLayout) -> dict[str, TowerOutput]:
        """Those of a prompt that was encoded whole, as `mm_encoder_outputs` has them."""
        features, start = {}, 0
        for kind, name in KIND_NAMES.items():
            visuals = [item.visual for item in prompt.placed if item.visual.kind == kind]
            if visuals and prompt.features is not None:
                count = sum(visual.tokens for visual in visuals)
                features[name] = self._divided(TowerOutput(), prompt.features[:, start : start + count], visuals)
                start += count
        return features

    @can_return_tuple
    def get_image_features(self, *args: Any, **kwargs: Any) -> TowerOutput:
        """Takes `pixel_values` and what describes them. `pooler_output` has the embeddings of each picture."""
        return self._features(self.arguments_by_kind[IMAGE], args, kwargs)
