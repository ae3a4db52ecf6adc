"""From transformers' generation settings to one request's sampling parameters."""

import copy
import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
import transformers
from transformers import GenerationConfig, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from keenvl.engine.grammar import Form
from keenvl.kernels.operands import DRAFT_SPAN, DrawParams, upload

# Every field of `GenerationConfig` that is in neither set is refused unless it is off, new ones included.
_FOLLOWED = {
    "max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings", "eos_token_id", "do_sample",
    "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff",
    "repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size",
    "bad_words_ids", "renormalize_logits", "forced_bos_token_id", "forced_eos_token_id", "remove_invalid_values",
    "exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens", "sequence_bias",
    "watermarking_config", "prefill_chunk_size", "continuous_batching_config", "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
}  # fmt: skip
# These change no token in `generate` either, or only in a mode that is refused.
_WITHOUT_EFFECT = {
    "bos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache", "max_cache_len", "compile_config",
    "disable_compile", "low_memory", "return_dict_in_generate", "transformers_version", "_from_model_config",
    "early_stopping", "length_penalty", "diversity_penalty", "num_assistant_tokens", "num_assistant_tokens_schedule",
    "assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind",
}  # fmt: skip
_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), (1,)),
    "cache_implementation": ("dynamic", "static", "paged"),
}
CONFIG_FIELDS = frozenset(vars(GenerationConfig()))
_PENALTIES = "frequency_penalty", "presence_penalty"
_OWN_DEFAULTS = {
    **dict.fromkeys(("seed", "adapter", "logprobs", "schema", "logit_bias", "stop_when", "draft", *_PENALTIES)),
    "logits_processor": (),
    "skip_special_tokens": True,
    "embed": False,
}
SETTING_NAMES = CONFIG_FIELDS | _OWN_DEFAULTS.keys()
_LEAVE_PROCESSORS_ALONE = {"max_new_tokens", *_OWN_DEFAULTS} - {"logits_processor"}
_COUNTS = {  # and the least of each
    **dict.fromkeys(("max_new_tokens", "prefill_chunk_size", "max_matching_ngram_size"), 1),
    **dict.fromkeys(("seed", "logprobs", "prompt_lookup_num_tokens", "max_length"), 0),
}
_LARGEST_OFFSET = 1e30  # sums of these stay within float32

# These never look at earlier tokens, so one call serves all rows that have the same settings.
_IGNORE_HISTORY = (
    transformers.EpsilonLogitsWarper,
    transformers.EtaLogitsWarper,
    transformers.InfNanRemoveLogitsProcessor,
    transformers.LogitNormalization,
    transformers.MinPLogitsWarper,
    transformers.SuppressTokensLogitsProcessor,
    transformers.TypicalLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
_THEIR_FIELDS = "epsilon_cutoff", "eta_cutoff", "min_p", "suppress_tokens", "typical_p", "temperature", "top_k", "top_p"
_WARPERS = {TemperatureLogitsWarper: "temperature", TopKLogitsWarper: "top_k", TopPLogitsWarper: "top_p"}


def whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def room_in_context(prompt_length: int, context: int) -> int:
    """How many tokens an answer may have."""
    if prompt_length >= context:
        raise ValueError(
            f"The prompt has {prompt_length} tokens, which leaves no room within this model's context of {context}."
        )
    return context - prompt_length


def _token_list(name: str, tokens: Any) -> list[int]:
    ids = np.ravel(() if tokens is None else _plain(tokens))
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{name} must be token ids, not {tokens!r:.60}.")
    return ids.tolist()


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _check_offset(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and -_LARGEST_OFFSET <= _plain(value) <= _LARGEST_OFFSET):
        raise ValueError(f"{name} must be a finite number, not {value!r:.60}.")


def _has_defaults(warper: Any) -> bool:
    return getattr(warper, "filter_value", -math.inf) == -math.inf and getattr(warper, "min_tokens_to_keep", 1) == 1


def split_off_draw(processors: Sequence[Any]) -> tuple[list[Any], DrawParams]:
    """The processors that must still run, and the settings of the last ones, which the draw applies."""
    rest, found = list(processors), {}
    for kind, name in reversed(_WARPERS.items()):
        if rest and type(rest[-1]) is kind and _has_defaults(rest[-1]):
            found[name] = getattr(rest.pop(), name)
    return rest, DrawParams(**found)


def split_processors(processors: Sequence[Any], samples: bool) -> tuple[list[Any], list[Any], DrawParams | None]:
    """Those that must run for one request, the ones after them that may run for many, and the draw's settings."""
    needs_history = [at for at, processor in enumerate(processors) if type(processor) not in _IGNORE_HISTORY]
    own = list(processors[: max(needs_history, default=-1) + 1])
    shared = list(processors[len(own) :])
    return (own, *split_off_draw(shared)) if samples else (own, shared, None)


def draft_length(wanted: int) -> int:
    return min(whole("prompt_lookup_num_tokens", _plain(wanted), 0), DRAFT_SPAN - 1)


class _Shared(list[Any]):
    """Requests that were submitted one by one with equal settings get the same list, and so share its calls."""


_shared_in_use: weakref.WeakValueDictionary[object, _Shared] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class SamplingParams:
    max_new_tokens: int
    own_processors: Sequence[Any]  # which read this request's tokens
    shared_processors: Sequence[Any]  # after those; one object for all requests with the same settings
    draw: DrawParams | None  # None is greedy
    seed: int | None = None
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    stop_when: Callable[[list[int]], bool] | None = None
    logprobs: int | None = None  # how many alternatives to report
    adapter: str | None = None
    skip_special_tokens: bool = True
    chunk: int | None = None  # the most prompt tokens in a step
    form: Form | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0
    presence_penalty: float = 0
    draft_tokens: int = 0  # the most in a step
    draft: Sequence[int] = ()  # a text that the answer may follow
    longest_match: int | None = None  # of the answer's last tokens that a draft is looked up by
    embeds: bool = False  # the result gets the prompt's last hidden state


class Settings:
    """A model's generation config with a caller's changes, checked once for any number of requests."""

    def __init__(self, model: Any, given: GenerationConfig | None, changes: Mapping[str, Any], device: torch.device):
        if not isinstance(given, GenerationConfig | None):
            raise TypeError(f"generation_config must be a GenerationConfig, not {given!r:.60}. Settings are keywords.")
        self._model, self._given, self._changes, self._device = model, given, dict(changes), device
        self._vocabulary = model.config.get_text_config().vocab_size
        self.own: dict[str, Any] = {
            name: changes.get(name, getattr(given, name, default)) for name, default in _OWN_DEFAULTS.items()
        }
        fields = {name: value for name, value in changes.items() if name not in _OWN_DEFAULTS}
        config, unread = model._prepare_generation_config(given, **fields)
        self.config = config
        for name in sorted(CONFIG_FIELDS - _FOLLOWED - _WITHOUT_EFFECT):
            value = getattr(config, name, None)
            if value is not None and value not in _OFF.get(name, (False,)):
                raise ValueError(f"Continuous batching does not support {name}={value!r}. Use generate for that.")
        if unread:
            raise TypeError(f"{', '.join(sorted(unread))}: not a field of GenerationConfig.")

        lengths = changes.get("max_length"), getattr(given, "max_length", None), model.generation_config.max_length
        self.has_length = config.max_new_tokens is not None or any(lengths)
        if self.own["schema"] is not None:
            self.own["schema"] = Form.of(self.own["schema"])
        self.own["draft"] = self._read_draft(self.own["draft"])
        self._check(self.own | {name: getattr(config, name, None) for name in _COUNTS if name in CONFIG_FIELDS})
        strings = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or ()
        if not (isinstance(strings, Collection) and all(isinstance(string, str) and string for string in strings)):
            raise ValueError(f"stop_strings must be text, and none of them empty, not {config.stop_strings!r}.")
        self.stop_strings = tuple(strings)
        ends = _token_list("eos_token_id", config.eos_token_id)
        self._stop_tokens = frozenset(ends)
        config._eos_token_tensor = upload(ends, device) if ends else None

        if config.exponential_decay_length_penalty and not ends:
            raise ValueError("exponential_decay_length_penalty needs an eos_token_id, whose score it raises.")

        custom = self.own["logits_processor"] or ()
        if not isinstance(custom, Sequence) or not all(map(callable, custom)):
            raise TypeError(f"logits_processor must be a list of callables, not {custom!r:.60}.")
        own, self._shared, self._draw = split_processors(self._processors([0], limit=1), bool(config.do_sample))
        self._own_count = len(own)
        self._check_indices(ends)
        if self._shared and not custom:
            key = device, *map(type, self._shared), repr([_plain(getattr(config, name)) for name in _THEIR_FIELDS])
            self._shared = _shared_in_use.setdefault(key, _Shared(self._shared))

    def _check_indices(self, ends: list[int]) -> None:
        """Out of range, these would fail only in a step, and some be fatal to a CUDA device."""
        config, biased = self.config, self.config.sequence_bias or {}
        sequences = biased if isinstance(biased, dict) else [tokens for tokens, _ in biased]
        given = {name: getattr(config, name) for name in ("forced_bos_token_id", "forced_eos_token_id")}
        given["eos_token_id"] = ends if config.exponential_decay_length_penalty else None
        given["bad_words_ids"] = [*chain.from_iterable(config.bad_words_ids or ())]
        given["sequence_bias"] = [*chain.from_iterable(sequences)]
        for name, tokens in given.items():
            if not all(0 <= token < self._vocabulary for token in _token_list(name, tokens)):
                raise ValueError(f"{name}={getattr(config, name)} is outside the vocabulary of {self._vocabulary}.")

    def _check(self, values: Mapping[str, Any]) -> None:
        for name, least in _COUNTS.items():
            if values.get(name) is not None:
                whole(name, values[name], least)
        if (values.get("logprobs") or 0) > self._vocabulary:
            raise ValueError(f"logprobs={values['logprobs']} is more than this model's {self._vocabulary} tokens.")
        if (rule := values.get("stop_when")) is not None and not callable(rule):
            raise TypeError(f"stop_when must be a function of the answer's token ids, not {rule!r:.60}.")
        for name in _PENALTIES:
            _check_offset(name, values.get(name) or 0)
        if not isinstance(bias := values.get("logit_bias") or {}, Mapping):
            raise TypeError(f"logit_bias must map token ids to numbers, not {bias!r:.60}.")
        for token, value in bias.items():
            if whole("A token in logit_bias", token, 0) >= self._vocabulary:
                raise ValueError(f"logit_bias names token {token}, outside the vocabulary of {self._vocabulary}.")
            _check_offset(f"logit_bias[{token}]", value)

    def _read_draft(self, draft: Any) -> list[int] | None:
        if draft is None:
            return None
        try:
            ids = np.asarray(_plain(draft))
        except ValueError:
            ids = None
        if ids is None or ids.shape[:-1] not in ((), (1,)) or not ids.ndim or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(f"draft must be one row of token ids, not {draft!r:.60}.")
        if (outside := ids[(ids < 0) | (ids >= self._vocabulary)]).size:
            raise ValueError(f"draft has token {outside[0]}, outside the vocabulary of {self._vocabulary}.")
        return ids.ravel().tolist()

    def _processors(self, prompt: list[int], limit: int) -> list[Any]:
        """Those that `generate` would apply, in its order."""
        config, ids = copy.copy(self.config), torch.tensor([prompt], device="cpu")
        config.max_length = len(prompt) + limit
        if config.min_new_tokens is not None:
            config.min_length = None
        custom = list(self.own["logits_processor"] or ())
        build = self._model._get_logits_processor
        return list(build(config, len(prompt), ids, logits_processor=custom, device=self._device))

    def for_request(self, prompt: list[int], changes: Mapping[str, Any], context: int, fills: bool) -> SamplingParams:
        """With no length set, an answer `fills` the context, or else has the default length of `generate`."""
        if "continuous_batching_config" in changes:
            raise TypeError("continuous_batching_config is the whole batch's, and not one request's.")
        changes = {name: it for name, it in changes.items() if name != "max_new_tokens" or it is not None}
        if changes.keys() - _LEAVE_PROCESSORS_ALONE:
            merged = self._changes | dict(changes)
            if "max_length" in changes and "max_new_tokens" not in changes:
                merged["max_new_tokens"] = None
            return Settings(self._model, self._given, merged, self._device).for_request(prompt, {}, context, fills)
        self._check(changes)
        own, config = self.own | dict(changes), self.config
        limit = 1 if own["embed"] else changes.get("max_new_tokens") or config.max_new_tokens
        if limit is None and not self.has_length:
            limit = context if fills else config.max_length
        elif limit is None and (limit := config.max_length - len(prompt)) < 1:
            raise ValueError(
                f"The prompt has {len(prompt)} tokens, which leaves no room within max_length={config.max_length}."
            )
        limit = min(int(limit), room_in_context(len(prompt), context))
        draft = self._read_draft(changes["draft"]) if "draft" in changes else own["draft"]
        if (drafted := config.prompt_lookup_num_tokens) is None:
            drafted = 0 if draft is None else DRAFT_SPAN
        return SamplingParams(
            max_new_tokens=limit,
            own_processors=self._processors(prompt, limit)[: self._own_count] if self._own_count else (),
            shared_processors=self._shared,
            draw=self._draw,
            seed=None if own["seed"] is None else int(own["seed"]),
            stop_tokens=self._stop_tokens,
            stop_strings=self.stop_strings,
            stop_when=own["stop_when"],
            logprobs=None if own["logprobs"] is None else int(own["logprobs"]),
            adapter=own["adapter"],
            skip_special_tokens=bool(own["skip_special_tokens"]),
            chunk=config.prefill_chunk_size,
            form=None if own["schema"] is None else Form.of(own["schema"]),
            logit_bias=own["logit_bias"] or {},
            frequency_penalty=float(own["frequency_penalty"] or 0),
            presence_penalty=float(own["presence_penalty"] or 0),
            draft_tokens=draft_length(drafted),
            draft=(draft or [])[:context],  # no answer is longer
            longest_match=config.max_matching_ngram_size,
            embeds=bool(own["embed"]),
        )
