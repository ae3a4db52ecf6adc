"""Gemma 4: dense, the E sizes and the mixture of experts. Sound goes through transformers' own tower."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig
from transformers import initialization as init
from transformers.utils import can_return_tuple

from keenvl.configuration.gemma import Gemma4Config
from keenvl.kernels.ops import Ops
from keenvl.modeling.backbone import MEDIA_ARGUMENTS, Backbone
from keenvl.modeling.base_model import BaseModel
from keenvl.modeling.inputs.prompt import AUDIO, IMAGE, TEXT, VIDEO, Visual, pixels_of
from keenvl.modeling.model import VisionLanguageModel, forward_taking
from keenvl.modeling.vision.gemma4 import BOUNDS, ClippedLinear, Embedder, Gemma4Tower, PatchEmbedder, shapes_of
from keenvl.modeling.vision.tower import TowerOutput

_OWN_ARGUMENTS = (
    "image_position_ids",
    "video_position_ids",
    "num_frames_per_video",
    "input_features",
    "input_features_mask",
)
_IN_PYTORCH = {"attn_implementation": "eager", "experts_implementation": "eager"}  # whatever the rest runs on
_SPECTRA_A_TOKEN = 4
_FIRST_VALUES = BOUNDS | {"std_bias": 0.0, "std_scale": 1.0, "position_embedding_table": 1.0}


class Gemma4Backbone(Backbone):
    arguments_by_kind: ClassVar = {
        IMAGE: ("pixel_values", "image_position_ids"),
        VIDEO: ("pixel_values_videos", "video_position_ids", "num_frames_per_video"),
        AUDIO: ("input_features", "input_features_mask"),
    }
    media_arguments = (*MEDIA_ARGUMENTS, *_OWN_ARGUMENTS)

    def build_towers(self, config: PreTrainedConfig) -> None:
        vision, audio, hidden = config.vision_config, config.audio_config, config.text_config.hidden_size
        self.vision_tower = Gemma4Tower(vision)
        self.embed_vision = Embedder(vision.hidden_size, hidden, vision.rms_norm_eps)
        self.audio_tower: Any = None if audio is None else AutoModel.from_config(audio, **_IN_PYTORCH)
        self.embed_audio: Any = None if audio is None else Embedder(audio.output_proj_dims, hidden, audio.rms_norm_eps)

    def token_kinds(self, ids: np.ndarray) -> np.ndarray:
        placeholders = self.config.image_token_id, self.config.video_token_id, self.config.audio_token_id
        return np.select([ids == token for token in placeholders], [IMAGE, VIDEO, AUDIO], TEXT)

    def ids_to_embed(self, ids: Tensor) -> Tensor:
        """A placeholder is looked up as padding."""
        for token in (self.config.image_token_id, self.config.video_token_id, self.config.audio_token_id):
            ids = ids.masked_fill(ids == token, self.config.text_config.pad_token_id or 0)
        return ids

    def find_visuals(self, **given: Any) -> list[Visual]:
        pictures, videos, sounds = ([given.get(name) for name in names] for names in self.arguments_by_kind.values())
        return [*self._frames(IMAGE, *pictures), *self._frames(VIDEO, *videos), *self._sounds(*sounds)]

    def _frames(self, kind: int, pixels: Any, positions: Any, counts: Any = None) -> Iterator[Visual]:
        if pixels is None:
            return
        side = self.config.vision_config.pooling_kernel_size
        shapes = shapes_of(pixels, positions, side)
        counts = [1] * len(shapes) if kind == IMAGE else [] if counts is None else torch.as_tensor(counts).tolist()
        if sum(counts) != len(shapes) or min(counts, default=1) < 1:
            raise ValueError(f"num_frames_per_video must share out the {len(shapes)} frames, and it is {counts}.")
        for start, stop in pairwise(accumulate(counts, initial=0)):
            if len(set(shapes[start:stop])) > 1:
                raise ValueError("A video's frames must all have one size.")
            (rows, columns), frames = shapes[start], stop - start
            patches = pixels[start:stop, : rows * columns].flatten(0, 1)
            yield Visual(kind, patches, (frames, rows, columns), ((1, rows // side, columns // side),) * frames)

    def _sounds(self, spectra: Any, mask: Any) -> Iterator[Visual]:
        if spectra is None:
            return
        if self.audio_tower is None:
            raise ValueError("This model has no audio tower. Of Gemma 4's sizes, E2B and E4B take sound.")
        if mask is None or spectra.ndim != 3 or mask.shape != spectra.shape[:2]:
            raise ValueError("input_features must come with input_features_mask. Pass the processor's whole output.")
        for sound, real in zip(spectra, mask.bool().cpu(), strict=True):
            if not real[: (length := int(real.sum()))].all():
                raise ValueError("input_features must be padded on the right.")
            if length:
                yield Visual(AUDIO, sound[:length], (1, 1, length), ((1, 1, -(-length // _SPECTRA_A_TOKEN)),))

    def blank_visual(self) -> Visual:
        vision = self.config.vision_config
        return Visual.blank(vision.pooling_kernel_size, vision.pooling_kernel_size**2, 3 * vision.patch_size**2)

    def encode(self, visuals: list[Visual], ops: Ops, **outputs: Any) -> TowerOutput:
        out, seen = TowerOutput(), [visual for visual in visuals if visual.kind != AUDIO]
        if seen:
            out = self.vision_tower(torch.cat(pixels_of(seen)), [visual.grid for visual in seen], ops=ops, **outputs)
            out.pooler_output = self.embed_vision(out.last_hidden_state, ops)
        if len(seen) < len(visuals):
            parts = iter(out.pooler_output.split(list(map(self._tokens_in, seen))) if seen else ())
            features = [self._hear(visual, ops) if visual.kind == AUDIO else next(parts) for visual in visuals]
            out.pooler_output = torch.cat([part.to(features[0].device) for part in features])
            out.last_hidden_state = out.last_hidden_state if seen else out.pooler_output
        return out

    def _tokens_in(self, visual: Visual) -> int:
        """By its grid, since it may be a piece of a video."""
        return int(np.prod(visual.grid)) // self.config.vision_config.pooling_kernel_size**2

    def _hear(self, sound: Visual, ops: Ops) -> Tensor:
        spectra = pixels_of([sound])[0][None]
        mask = torch.ones(spectra.shape[:2], dtype=torch.bool, device=spectra.device)
        return self.embed_audio(self.audio_tower(spectra, mask, return_dict=True).last_hidden_state[0], ops)

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        return self.audio_tower if modality == "audio" and self.audio_tower else super().get_encoder(modality)

    @can_return_tuple
    def get_video_features(self, *args: Any, **kwargs: Any) -> TowerOutput:
        """Takes `pixel_values_videos`, `video_position_ids` and `num_frames_per_video`."""
        return self._features(self.arguments_by_kind[VIDEO], args, kwargs)

    @can_return_tuple
    def get_audio_features(self, input_features: Tensor, input_features_mask: Tensor, **kwargs: Any) -> Any:
        """Padded, with the output's own `attention_mask`."""
        if not list(self._sounds(input_features, input_features_mask)):
            raise ValueError("There is nothing that this model can encode. Pass the processor's output.")
        out = self.audio_tower(input_features, input_features_mask, return_dict=True, **kwargs)
        out.pooler_output = self.embed_audio(out.last_hidden_state)
        return out

    def get_per_layer_input_embeddings(self) -> nn.Module:
        return self.decoder.embed_tokens_per_layer

    def set_per_layer_input_embeddings(self, value: Any) -> None:
        self.decoder.embed_tokens_per_layer = value


class Gemma4ForConditionalGeneration(VisionLanguageModel):
    config_class = Gemma4Config
    backbone_class = Gemma4Backbone
    model: Gemma4Backbone
    input_modalities = ("image", "text", "video", "audio")
    forward = forward_taking(*_OWN_ARGUMENTS, "per_layer_inputs")
    _no_split_modules = ("DecoderLayer", "NormedBlock")

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ClippedLinear | Gemma4Tower | PatchEmbedder):
            for name, tensor in (*module.named_buffers(recurse=False), *module.named_parameters(recurse=False)):
                init.constant_(tensor, _FIRST_VALUES[name])
        super()._init_weights(module)

    def _obstacle_to_drafts(self, assistant: Any) -> str | None:
        reads_our_keys = hasattr(getattr(assistant, "config", None), "backbone_hidden_size")
        return "keenvl's Gemma 4 does not lend its keys and values to an assistant" if reads_our_keys else None

    def is_carried(self, name: str) -> bool:
        """The E sizes were first published with keys and values for the layers that read another's."""
        found = re.search(r"language_model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.weight$", name)
        spec = self.model.decoder.spec
        return found is not None and 0 < len(spec.layers) - int(found[1]) <= spec.borrowers

    def get_per_layer_input_embeddings(self) -> nn.Module:
        return self.model.get_per_layer_input_embeddings()

    def set_per_layer_input_embeddings(self, value: nn.Embedding) -> None:
        self.model.set_per_layer_input_embeddings(value)

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Embedding:
        embeddings = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        if self.model.decoder.spec.per_layer_input is not None and (new_num_tokens or pad_to_multiple_of):
            size, table = len(embeddings.weight), self.get_per_layer_input_embeddings()
            trains = table.weight.requires_grad
            resized = self._get_resized_embeddings(table, size, mean_resizing=mean_resizing)
            self.set_per_layer_input_embeddings(resized.requires_grad_(trains))
            self.config.text_config.vocab_size_per_layer_input = size
        return embeddings


class Gemma4Model(BaseModel, Gemma4Backbone):
    with_head = Gemma4ForConditionalGeneration
