"""How `generate` runs: transformers' own loops, with the prompt laid out once and each step replayed from a graph."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from keenvl.generation.cache import CONTENT, NEXT_POSITION, adopt
from keenvl.generation.graphs import DecodeSession, GraphPool, generating
from keenvl.generation.reuse import keep_common_prefix
from keenvl.kernels.backends import triton_ops
from keenvl.kernels.operands import CacheTable
from keenvl.modeling.backbone import MEDIA_ARGUMENTS, Backbone
from keenvl.modeling.layers.context import is_bare, is_observed
from keenvl.modeling.layers.norm import RMSNorm
from keenvl.modeling.masks import real_columns
from keenvl.modeling.prompt import Prompt

_CAPTURABLE = (nn.Linear, nn.Embedding, nn.ModuleList)
_OWN_PACKAGE = __name__.rpartition(".")[0]


class Generating(PreTrainedModel, GenerationMixin):
    model: Backbone
    lm_head: nn.Module
    _graphs: GraphPool

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """See `transformers.GenerationMixin.generate`."""
        if kwargs.get("assistant_model") is not None:
            raise ValueError("assistant_model is not supported. prompt_lookup_num_tokens is.")
        with generating():
            return super().generate(*args, **kwargs)

    # The three methods below are hooks of transformers' `generate`, in the order in which it calls them.

    def _prepare_position_ids_for_generation(self, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> None:
        """None: the prompt's table has the positions."""

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, inputs: Tensor, model_kwargs: dict[str, Any], input_name: str, settings: GenerationConfig
    ) -> dict[str, Any]:
        """Replace the pictures and their descriptions with a `Prompt`, and cut a given cache down to what it shares."""
        media = {name: model_kwargs.pop(name, None) for name in MEDIA_ARGUMENTS}
        ids, embeds = (None, inputs) if input_name == "inputs_embeds" else (inputs, None)
        mask, cache = model_kwargs.get("attention_mask"), model_kwargs.get("cache")
        if cache is not None:
            adopt(cache, len(self.model.decoder.layers))
        if settings.cache_implementation == "static":  # a request for speed, which our cache already gives
            settings.cache_implementation = None

        # With a cache, the input is the whole conversation, unless a longer mask shows it to be the new part alone.
        length = settings._mask_length if mask is None else mask.shape[1]
        follows_cache = cache is not None and length > inputs.shape[1]
        real = real_columns(mask, len(inputs), length)
        if not real[:, -1].all():
            raise ValueError("A row ends in padding, which generate would continue. Pad on the left.")
        positions = model_kwargs.pop("position_ids", None)
        given_mask = torch.from_numpy(real)
        prompt = self.model.read_prompt(ids, embeds, given_mask, positions, media, cache if follows_cache else None)

        if cache is not None or settings.return_dict_in_generate:
            self.model.identify_visuals(prompt)
        cached = prompt.first_column
        if cache is not None:
            if not settings.use_cache:
                raise ValueError("A cache was passed together with use_cache=False.")
            if not follows_cache:
                cached = keep_common_prefix(cache, torch.from_numpy(prompt.table[..., CONTENT]))
            if (copies := max(settings.num_beams, settings.num_return_sequences)) > 1:
                cache.batch_repeat_interleave(copies)
        self.model.encode_prompt(prompt, cached)

        starts = real.argmax(axis=1)
        only_left_padded = (starts + real.sum(axis=1) == length).all()
        if settings.use_cache and only_left_padded and not settings.output_hidden_states:
            prompt.session = self._start_session(prompt, starts.tolist())
        return model_kwargs | {"prompt": prompt}

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], settings: GenerationConfig) -> bool:
        """True makes the loop check for the end a step late, so the host queues a token while the GPU runs one."""
        return model_kwargs["prompt"].session is not None

    def get_compiled_call(self, compile_config: object = None) -> Callable[..., Any]:
        """The model itself: `forward` replays the graphs."""
        return self.__call__

    def _start_session(self, prompt: Prompt, starts: list[int]) -> DecodeSession | None:
        probe = self.model.embed(torch.zeros(1, dtype=torch.int64, device="cpu"))
        devices = {layer.input_layernorm.weight.device for layer in self.model.decoder.layers}
        if self.model.backends.ops_for(probe, False).name != "triton" or devices != {probe.device}:
            return None
        offsets = (prompt.table[:, -1, NEXT_POSITION] - prompt.end_column).tolist()
        return DecodeSession(self._step, self._graphs, self._graph_signature, starts, offsets)

    def _step(self, tokens: Tensor, positions: Tensor, table: CacheTable) -> Tensor:
        hidden = self.model.step(tokens, positions, table)
        if len(tokens) == 1 and is_bare(self.lm_head, nn.Linear) and hidden.device == self.lm_head.weight.device:
            return triton_ops().project(hidden[0], [self.lm_head.weight])[None]
        return self.lm_head(hidden)

    def _graph_signature(self) -> Hashable:
        """Every module and weight address that a graph bakes in; None if replaying would skip or break something."""
        backends, decoder = self.model.backends, self.model.decoder
        if not (decoder.norm.weight.is_cuda and backends.allows_triton_experts) or torch.is_autocast_enabled("cuda"):
            return None
        signature: list[Hashable] = []
        for module in (*decoder.modules(), *self.lm_head.modules()):
            if is_observed(module) or not (type(module) in _CAPTURABLE or module.__module__.startswith(_OWN_PACKAGE)):
                return None
            signature.append(module.eps if isinstance(module, RMSNorm) else type(module))
            signature.extend((w.data_ptr(), w.dtype, w.shape) for w in module._parameters.values() if w is not None)
        return tuple(signature)
