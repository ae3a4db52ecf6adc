"""How `generate` runs: transformers' own loops, with the prompt laid out once and each pass on the runner."""

import copy
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from keenvl.engine.cache import ledger_of
from keenvl.engine.drawing import CheckedStreamer, Choosing, NotedCriteria
from keenvl.engine.graphs import current_device, generating
from keenvl.engine.model import Version
from keenvl.engine.params import room_in_context
from keenvl.engine.reuse import holds_pictures_of, keep_common_prefix, undoing_a_failed_turn, where_turns_part
from keenvl.kernels.operands import upload
from keenvl.modeling.batched import Batched
from keenvl.modeling.head_start import adds_to_the_prompt, head_start, is_wrapped
from keenvl.modeling.inputs.masks import real_columns
from keenvl.modeling.inputs.prompt import TEXT
from keenvl.modeling.lookup import engine_can_look_up, look_up
from keenvl.modeling.session import Session

_OF_ASSISTANTS = "assistant_model", "assistant_tokenizer", "tokenizer"


class _ContextEnd:
    """Ends each row where the model's context does."""

    def __init__(self, lengths: np.ndarray, can_pad: bool) -> None:
        self._lengths = lengths
        if can_pad:
            self.eos_token_id = None  # which makes transformers pad the rows that have ended

    def __call__(self, input_ids: Tensor, *unused: object, **also_unused: object) -> Tensor | bool:
        if input_ids.shape[1] < self._lengths.min():
            return False
        warnings.warn("An answer reached the end of the model's context, and was cut there.", stacklevel=2)
        is_full = input_ids.shape[1] >= self._lengths.repeat(len(input_ids) // len(self._lengths))
        return upload(is_full, input_ids.device)


def _session_of(model_kwargs: dict[str, Any]) -> Session | None:
    return getattr(model_kwargs.get("prompt"), "session", None)


def _first_weight(module: nn.Module) -> Tensor | None:
    for weight in module._parameters.values():
        if weight is not None:
            return weight
    for child in module._modules.values():
        if child is not None and (found := _first_weight(child)) is not None:
            return found
    return None


class Generating(Batched):
    @property
    def device(self) -> torch.device:
        """As transformers', but without `parameters()`, which is slow. The loop asks twice for each token."""
        weight = _first_weight(self)
        return super().device if weight is None else weight.device

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """See `transformers.GenerationMixin.generate`."""
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        with generating(), current_device(self.model.probe().device), undoing_a_failed_turn(cache):
            ids = [it for it in (*args, kwargs.get("inputs"), kwargs.get("input_ids")) if it is not None]
            if len(ids) == 1 and (prompt := head_start(self, ids[0], kwargs)) is not None:
                # On the host, transformers can look at the mask without waiting for the prefill.
                kwargs |= {"prompt": prompt, "attention_mask": torch.from_numpy(np.ones(prompt.tokens.shape, int))}
            return super().generate(*args, **kwargs)

    def adjust_generation_fn(self, given: Any, from_auto: Any, task: Any, source: Any, **options: Any) -> None:
        """transformers takes a damaged generation_config.json for a missing one, and so drops its stop tokens."""
        folder = Path(source or "", options.get("subfolder") or "")
        if given is None and source is not None and (folder / "generation_config.json").is_file():
            GenerationConfig.from_pretrained(folder)
        super().adjust_generation_fn(given, from_auto, task, source, **options)

    # Hooks of transformers' `generate`, in the order in which it calls them.

    def _prepare_special_tokens(
        self, settings: GenerationConfig, *args: Any, device: Any = None, **kwargs: Any
    ) -> None:
        """Made on the host, because making a tensor on a GPU waits for its work."""
        super()._prepare_special_tokens(settings, *args, device="cpu", **kwargs)
        for name in ("_bos_token_tensor", "_eos_token_tensor", "_pad_token_tensor"):
            if (tokens := getattr(settings, name)) is not None:
                setattr(settings, name, upload(tokens, torch.device(device or self.device)))

    def _prepare_position_ids_for_generation(self, inputs_tensor: Tensor, model_kwargs: dict[str, Any]) -> None:
        """None: the prompt's layout has the positions."""

    def _maybe_prepare_encoder_kwargs_for_generation(
        self, inputs: Tensor, model_kwargs: dict[str, Any], input_name: str, settings: GenerationConfig
    ) -> dict[str, Any]:
        """Replace the pictures and their descriptions with a `PromptLayout`, and cut a cache to what it shares."""
        media = {name: model_kwargs.pop(name, None) for name in self.model.media_arguments}
        ids, embeds = (None, inputs) if input_name == "inputs_embeds" else (inputs, None)
        if settings.is_assistant and (types := media.get(self.model.types_argument)) is not None:
            media[self.model.types_argument] = F.pad(types, (0, inputs.shape[1] - types.shape[1]))
        mask, cache = model_kwargs.get("attention_mask"), model_kwargs.get("cache")
        if cache is not None:
            self.model.decoder.adopt(cache)
        if (kind := settings.cache_implementation or "").startswith(("offloaded", "quantized")):
            warnings.warn(f"keenvl keeps a plain cache on the model's device, in place of {kind!r}.", stacklevel=2)
        settings.cache_implementation = None  # the others are requests for speed, which our cache already gives
        settings.use_cache = True  # some published configs say False, which costs a prefill a token and changes none
        if adds_to_the_prompt(self):  # then `forward` reads each pass's arguments itself
            settings._room = np.full(len(inputs), room_in_context(inputs.shape[1], self.model.decoder.spec.context))
            described = {name: media[name] for name in (*self.model.pixel_arguments, "mm_encoder_outputs")}
            return model_kwargs | self.model.with_encoded_pictures(described, output_hidden_states=False)
        if (started := model_kwargs.get("prompt")) is not None:
            settings._room = np.full(len(inputs), self.model.decoder.spec.context - started.end_column)
            return model_kwargs

        # With a cache, the input is the whole conversation, unless a longer mask shows it to be the new part alone.
        length = settings._mask_length if mask is None else mask.shape[1]
        follows_cache = cache is not None and length > inputs.shape[1]
        real = real_columns(mask, len(inputs), length)
        if not real[:, -1].all():
            raise ValueError("A row ends in padding, which generate would continue. Pad on the left.")
        needs_forward = settings.output_hidden_states or settings.output_attentions or settings.token_healing
        version = (runner := self._runner(bool(needs_forward))).version
        # Where the engine cannot look up, transformers does. That is slower than plain decoding on graphs.
        is_elsewhere = inputs.device != self.model.probe().device
        needs_loop = cache is not None or settings.return_dict_in_generate or not real.all() or is_elsewhere
        if embeds is not None or (needs_loop and version.replays_decoding):
            settings.prompt_lookup_num_tokens = None
        if cache is not None:
            self._drop_if_unusable(cache, version, settings, follows_cache)
            if not follows_cache and ids is not None and self._leaves_out_cached_pictures(cache, ids, real, media):
                ids, follows_cache = ids[:, cache.get_seq_length() :], True
        positions = model_kwargs.pop("position_ids", None)
        given_mask = torch.from_numpy(real)
        prompt = self.model.read_prompt(ids, embeds, given_mask, positions, media, cache if follows_cache else None)
        settings._room = np.array([room_in_context(count, self.model.decoder.spec.context) for count in real.sum(1)])

        if prompt.tokens["ahead"].any():  # a chunk must not end inside such a picture
            settings.prefill_chunk_size = None

        if cache is not None or settings.return_dict_in_generate:
            prompt.weights = version.weights
            prompt.identify_pictures()
        cached = prompt.first_column
        if cache is not None:
            if not follows_cache:
                cached = keep_common_prefix(cache, prompt.tokens)
            ledger_of(cache).turn = cached, len(inputs)
            if (copies := max(settings.num_beams, settings.num_return_sequences)) > 1:
                cache.batch_repeat_interleave(copies)

        starts = real.argmax(axis=1)
        only_left_padded = (starts + real.sum(axis=1) == length).all()
        if only_left_padded and not needs_forward:
            prompt.session = Session.start(runner, prompt, starts, not is_wrapped(self))
        prompt.media = media
        prompt.encode_from = cached  # not now: `generate` is about to wait for the GPU as it sets up its processors
        return model_kwargs | {"prompt": prompt}

    def _prepare_generated_length(self, generation_config: GenerationConfig, **kwargs: Any) -> GenerationConfig:
        """An answer ends where the context does, as in the engine."""
        settings = super()._prepare_generated_length(generation_config=generation_config, **kwargs)
        lengths, can_pad = kwargs["input_ids_length"] + settings._room, settings._pad_token_tensor is not None
        settings._context_end = _ContextEnd(lengths, can_pad) if settings.max_length > lengths.min() else None
        settings.max_length = min(settings.max_length, int(lengths.max() if can_pad else lengths.min()))
        return settings

    def _supports_logits_to_keep(self) -> bool:
        return True

    def _prepare_cache_for_generation(self, settings: GenerationConfig, inputs: dict[str, Any], *args: Any) -> None:
        """transformers would spend half a millisecond on layers that ours replace."""
        if (session := _session_of(inputs)) is not None and session.queued is not None:
            inputs["cache"] = session.queued.cache
        elif inputs.get("cache") is None:
            inputs["cache"] = DynamicCache()
        else:
            super()._prepare_cache_for_generation(settings, inputs, *args)

    def _get_candidate_generator(self, *args: Any, model_kwargs: dict[str, Any], **kwargs: Any) -> Any:
        """An assistant lays the prompt out for itself, from those of the caller's arguments that it takes."""
        if (assistant := kwargs.get("assistant_model")) is not None and "prompt" in model_kwargs:
            model_kwargs = dict(model_kwargs)
            media, taken = model_kwargs.pop("prompt").media, set(inspect.signature(assistant.forward).parameters)
            # One of ours would refuse token types that fall behind, so it gets them only if it needs them.
            if "prompt" in taken and not assistant.model.decoder.spec.attends_both_ways:
                taken -= {"mm_token_type_ids", "moe_mm_token_type_ids"}
            model_kwargs |= {name: value for name, value in media.items() if value is not None and name in taken}
        return super()._get_candidate_generator(*args, model_kwargs=model_kwargs, **kwargs)

    def _get_logits_processor(
        self,
        generation_config: GenerationConfig,
        input_ids_seq_length: int | None = None,
        encoder_input_ids: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> LogitsProcessorList:
        """transformers checks the prompt on its device, which waits, though only these two settings read it."""
        settings, device = generation_config, kwargs.get("device")
        is_read = settings.encoder_repetition_penalty not in (None, 1) or settings.encoder_no_repeat_ngram_size
        prompt = encoder_input_ids.to(device) if is_read and encoder_input_ids is not None else None
        return super()._get_logits_processor(settings, input_ids_seq_length, prompt, *args, **kwargs)

    def _get_stopping_criteria(self, generation_config: GenerationConfig, **kwargs: Any) -> StoppingCriteriaList:
        criteria = super()._get_stopping_criteria(generation_config=generation_config, **kwargs)
        context_end = getattr(generation_config, "_context_end", None)
        return criteria if context_end is None else StoppingCriteriaList([*criteria, context_end])

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **kwargs: Any,
    ) -> Any:
        """transformers' loop for greedy decoding and sampling. Unless the scores are wanted, one kernel samples."""
        settings, probe, streamer = generation_config, self.model.probe(), kwargs.get("streamer")
        samples, ops = bool(settings.do_sample), self.model.backends.ops_for(probe, False)
        on_kernel = samples and ops.fuses and input_ids.device == probe.device and not settings.output_scores
        choosing = Choosing(logits_processor, samples, ops if on_kernel else None, streamer is not None)
        if on_kernel:
            (settings := copy.copy(settings)).do_sample = False
        if streamer is not None:
            kwargs["streamer"] = CheckedStreamer(streamer, choosing)
        out = super()._sample(input_ids, choosing, NotedCriteria(stopping_criteria, choosing), settings, **kwargs)
        choosing.check(getattr(out, "sequences", out).shape[1] - input_ids.shape[1])
        return out

    def _prefill(
        self, input_ids: Tensor, generation_config: GenerationConfig, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        """A recurrent state exists only where a pass has ended, so one ends wherever a later turn may resume."""
        settings, prompt, mask = generation_config, model_kwargs.get("prompt"), model_kwargs.get("attention_mask")
        is_recorded = settings.output_hidden_states or settings.output_attentions  # from the last pass alone
        has_ids = model_kwargs.get("inputs_embeds") is None  # by which alone a later turn is matched
        may_stop = self.model.decoder.spec.is_recurrent and has_ids and not is_recorded
        if prompt is None or prompt.weights is None or not may_stop:
            return super()._prefill(input_ids, settings, model_kwargs, **kwargs)
        if prompt.tokens.shape[1] == input_ids.shape[1] == prompt.end_column:
            self.model.decoder.adopt(cache := model_kwargs["cache"])
            ledger = ledger_of(cache)
            ledger.snapshots = where_turns_part(prompt.tokens)  # those that an earlier turn left stay, too
            for stop in [stop for stop in ledger.snapshots if stop > len(ledger)]:
                part = model_kwargs | {"attention_mask": None if mask is None else mask[:, :stop]}
                super()._prefill(input_ids[:, len(ledger) : stop], settings, part, **kwargs)
        return super()._prefill(input_ids, settings, model_kwargs, **kwargs)

    def _assisted_decoding(
        self,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        inputs_tensor: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """transformers' loop for an assistant. Prompt lookup takes the engine's drafts where it can."""
        given = input_ids, logits_processor, stopping_criteria, generation_config
        if obstacle := self._obstacle_to_drafts(kwargs.get("assistant_model")):
            warnings.warn(f"{obstacle}, so it decodes without drafts, which changes no answer.", stacklevel=2)
        if obstacle or generation_config.get_generation_mode(kwargs.get("assistant_model")) != "assisted_generation":
            return self._sample(*given, **{name: it for name, it in kwargs.items() if name not in _OF_ASSISTANTS})
        is_alone = kwargs.get("assistant_model") is None and not kwargs.get("synced_gpus")
        is_alone &= self.model.peers is None
        if is_alone and engine_can_look_up(self, kwargs.get("prompt"), input_ids, generation_config):
            return look_up(self, kwargs["prompt"], *given, kwargs.get("streamer"))
        return super()._assisted_decoding(*given, inputs_tensor=inputs_tensor, **kwargs)

    def _obstacle_to_drafts(self, assistant: Any) -> str | None:
        return "This model's recurrent state cannot take tokens back" if self.model.decoder.spec.is_recurrent else None

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], settings: GenerationConfig) -> bool:
        """True makes the loop check for the end a step late, so the host queues a token while the GPU runs one."""
        return _session_of(model_kwargs) is not None

    def get_compiled_call(self, compile_config: object = None) -> Callable[..., Any]:
        """The model itself: `forward` replays the graphs."""
        return self.__call__

    @staticmethod
    def _drop_if_unusable(cache: Cache, version: Version, settings: GenerationConfig, follows_cache: bool) -> None:
        # transformers' loop for prompt lookup runs the whole input, whatever the cache holds.
        looks_up = settings.prompt_lookup_num_tokens is not None
        if follows_cache and looks_up:
            raise ValueError("prompt_lookup_num_tokens needs the whole conversation, and not only its new tokens.")
        if not follows_cache and (looks_up or ledger_of(cache).weights != version.weights):
            cache.reset()

    def _leaves_out_cached_pictures(self, cache: Cache, ids: Tensor, real: np.ndarray, media: dict[str, Any]) -> bool:
        """As `generate(out.sequences, cache=out.cache)` does."""
        if any(media[name] is not None for name in self.model.pixel_arguments):
            return False
        on_host = ids.cpu().numpy()
        return holds_pictures_of(cache, on_host, real, self.model.token_kinds(on_host) != TEXT)
