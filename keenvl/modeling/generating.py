"""How `generate` runs: transformers' own loops, with the prompt laid out once and each step replayed from a graph."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from keenvl.engine.cache import CONTENT, NEXT_POSITION, adopt
from keenvl.engine.drawing import CheckedStreamer, Drawing
from keenvl.engine.graphs import DecodeSession, generating
from keenvl.engine.reuse import holds_pictures_of, keep_common_prefix, weights_stamp
from keenvl.modeling.backbone import MEDIA_ARGUMENTS
from keenvl.modeling.batched import Batched
from keenvl.modeling.inputs.masks import real_columns
from keenvl.modeling.inputs.prompt import TEXT, Prompt
from keenvl.modeling.step import DecodeStep


class Generating(Batched):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """See `transformers.GenerationMixin.generate`."""
        if kwargs.get("assistant_model") is not None:
            raise ValueError("assistant_model is not supported. prompt_lookup_num_tokens is.")
        with generating():
            return super().generate(*args, **kwargs)

    def adjust_generation_fn(self, given: Any, from_auto: Any, task: Any, source: Any, **options: Any) -> None:
        """transformers takes a damaged generation_config.json for a missing one, and so drops its stop tokens."""
        folder = Path(source or "", options.get("subfolder") or "")
        if given is None and source is not None and (folder / "generation_config.json").is_file():
            GenerationConfig.from_pretrained(folder)
        super().adjust_generation_fn(given, from_auto, task, source, **options)

    # The next five methods are hooks of transformers' `generate`, in the order in which it calls them.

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
        weights = weights_stamp(self.model) if cache is not None or settings.return_dict_in_generate else None
        if cache is not None:
            self._drop_if_unusable(cache, weights, settings, follows_cache)
            if not follows_cache and ids is not None and self._leaves_out_cached_pictures(cache, ids, real, media):
                ids, follows_cache = ids[:, cache.get_seq_length() :], True
        positions = model_kwargs.pop("position_ids", None)
        given_mask = torch.from_numpy(real)
        prompt = self.model.read_prompt(ids, embeds, given_mask, positions, media, cache if follows_cache else None)

        if weights is not None:
            prompt.weights = weights
            self.model.identify_visuals(prompt)
        cached = prompt.first_column
        if cache is not None:
            if not follows_cache:
                cached = keep_common_prefix(cache, torch.from_numpy(prompt.table[..., CONTENT]))
            if (copies := max(settings.num_beams, settings.num_return_sequences)) > 1:
                cache.batch_repeat_interleave(copies)

        starts = real.argmax(axis=1)
        only_left_padded = (starts + real.sum(axis=1) == length).all()
        if settings.use_cache and only_left_padded and not settings.output_hidden_states:
            prompt.session = self._start_session(prompt, starts.tolist())
        prompt.encode_from = cached  # not now: `generate` is about to wait for the GPU as it sets up its processors
        return model_kwargs | {"prompt": prompt}

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **kwargs: Any,
    ) -> Any:
        """transformers' loop for greedy decoding and sampling. Unless the scores are wanted, one kernel samples."""
        on_triton = kwargs["prompt"].session is not None and input_ids.device == self.model.probe().device
        if not (on_triton and generation_config.do_sample) or generation_config.output_scores:
            return super()._sample(input_ids, logits_processor, stopping_criteria, generation_config, **kwargs)

        drawing, greedy = Drawing(logits_processor), copy.copy(generation_config)
        greedy.do_sample = False
        criteria = StoppingCriteriaList([*stopping_criteria, drawing.has_failed])
        if kwargs.get("streamer") is not None:
            kwargs["streamer"] = CheckedStreamer(kwargs["streamer"], drawing)
        out = super()._sample(input_ids, drawing, criteria, greedy, **kwargs)
        drawing.check(getattr(out, "sequences", out).shape[1] - input_ids.shape[1])
        return out

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], settings: GenerationConfig) -> bool:
        """True makes the loop check for the end a step late, so the host queues a token while the GPU runs one."""
        return model_kwargs["prompt"].session is not None

    def get_compiled_call(self, compile_config: object = None) -> Callable[..., Any]:
        """The model itself: `forward` replays the graphs."""
        return self.__call__

    @staticmethod
    def _drop_if_unusable(cache: Cache, weights: int | None, settings: GenerationConfig, follows_cache: bool) -> None:
        if not settings.use_cache:
            raise ValueError("A cache was passed together with use_cache=False.")
        # transformers' loop for prompt lookup runs the whole input, whatever the cache holds.
        looks_up = settings.prompt_lookup_num_tokens is not None
        if follows_cache and looks_up:
            raise ValueError("prompt_lookup_num_tokens needs the whole conversation, and not only its new tokens.")
        if not follows_cache and (looks_up or cache.layers[0].weights != weights):
            cache.reset()

    def _leaves_out_cached_pictures(self, cache: Cache, ids: Tensor, real: np.ndarray, media: dict[str, Any]) -> bool:
        """As `generate(out.sequences, cache=out.cache)` does."""
        if any(media[name] is not None for name in self.model.pixel_arguments):
            return False
        ids = ids.cpu()
        is_placeholder = torch.from_numpy(self.model.token_kinds(ids.numpy()) != TEXT)
        return holds_pictures_of(cache, ids, torch.from_numpy(real), is_placeholder)

    def _start_session(self, prompt: Prompt, starts: list[int]) -> DecodeSession | None:
        step = DecodeStep(self.model, self.lm_head)
        if not step.prepare(self._graphs, prompt):
            return None
        offsets = (prompt.table[:, -1, NEXT_POSITION] - prompt.end_column).tolist()
        return DecodeSession(step, self._graphs, step.signature, starts, offsets)
