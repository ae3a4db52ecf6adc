"""The fields that the endpoints share, and the engine's settings that they stand for."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from transformers import GenerationConfig, WatermarkingConfig

from keenvl.server.limits import MAX_CHOICES, parse_object

Count = Annotated[int, Field(ge=0, lt=2**31)]
CountOrOff = Annotated[int, Field(ge=-1, lt=2**31)]
Length = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(gt=0, le=1e6)]
Offset = Annotated[float, Field(ge=-1e9, le=1e9)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Tokens = Annotated[list[Count], Field(max_length=4096)]
Phrase = Annotated[list[Count], Field(min_length=1, max_length=256)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    Field(max_length=64),
]
_ONLY_FOR_SAMPLING = "temperature", "top_p", "top_k", "min_p"
_ABSENT_IF_EMPTY = (
    "chat_template_kwargs",
    "instructions",
    "logit_bias",
    "metadata",
    "prediction",
    "stream_options",
    "tools",
)


class Fields(BaseModel):
    """A null is an absent field. An unknown field is an error, so that none is ignored by accident."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    without_effect: ClassVar[frozenset[str]] = frozenset()  # they change no answer, whatever their value
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}  # not supported, but for these values

    @model_validator(mode="before")
    @classmethod
    def _drop_inert(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, values in cls.neutral.items():
            if given.get(name) not in (None, *values):
                raise ValueError(f"keenvl serve does not support {name}={json.dumps(given[name]):.100}.")
        inert = cls.without_effect | cls.neutral.keys()
        return {name: value for name, value in given.items() if value is not None and name not in inert}


class Watermark(Fields):
    greenlist_ratio: Share | None = None
    bias: Offset | None = None
    hashing_key: Count | None = None
    seeding_scheme: Literal["lefthash", "selfhash"] | None = None
    context_width: Annotated[int, Field(ge=1, le=256)] | None = None


class Generating(Fields):
    """What `generation_config` may set. It goes to code that trusts its caller, so each field is named and bounded."""

    without_effect = frozenset({
        "_from_model_config", "assistant_confidence_threshold", "assistant_ensemble_weight", "assistant_lookbehind",
        "bos_token_id", "cache_config", "cache_implementation", "compile_config", "continuous_batching_config",
        "decoder_start_token_id", "disable_compile", "diversity_penalty", "logits_to_keep", "low_memory",
        "max_cache_len", "max_length", "max_matching_ngram_size", "num_assistant_tokens",
        "num_assistant_tokens_schedule", "output_attentions", "output_hidden_states", "output_logits", "output_scores",
        "pad_token_id", "prefill_chunk_size", "return_dict_in_generate",
        "speculation_type", "synced_gpus", "target_lookbehind", "transformers_version", "use_cache",
    })  # fmt: skip
    neutral: ClassVar = {
        "num_beam_groups": (1,),
        **dict.fromkeys(("is_assistant", "penalty_alpha", "token_healing", "use_mtp"), (0,)),
    }

    max_new_tokens: Length | None = None
    min_new_tokens: Count | None = None
    min_length: Count | None = None
    prompt_lookup_num_tokens: Count | None = None
    max_time: Factor | None = None
    eos_token_id: CountOrOff | Tokens | None = None
    stop_strings: Stops | None = None
    seed: int | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: CountOrOff | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    top_h: Share | None = None
    typical_p: Share | None = None
    epsilon_cutoff: Share | None = None
    eta_cutoff: Share | None = None
    repetition_penalty: Factor | None = None
    encoder_repetition_penalty: Factor | None = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=256)] | None = None
    encoder_no_repeat_ngram_size: Annotated[int, Field(ge=0, le=256)] | None = None
    exponential_decay_length_penalty: tuple[Count, Annotated[float, Field(gt=0, le=2)]] | None = None
    bad_words_ids: Annotated[list[Phrase], Field(max_length=1024)] | None = None
    sequence_bias: Annotated[list[tuple[Phrase, Offset]], Field(max_length=1024)] | None = None
    suppress_tokens: Tokens | None = None
    begin_suppress_tokens: Tokens | None = None
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: Count | Tokens | None = None
    renormalize_logits: bool | None = None
    remove_invalid_values: bool | None = None
    watermarking_config: Watermark | None = None
    num_return_sequences: Choices | None = None
    num_beams: Annotated[int, Field(ge=1, le=8)] | None = None
    guidance_scale: Offset | None = None
    length_penalty: Annotated[float, Field(ge=-10, le=10)] | None = None
    early_stopping: bool | Literal["never"] | None = None


def _decode_settings(given: Any) -> dict[str, Any]:
    if not (isinstance(given, str) and given.lstrip().startswith("{")):
        raise ValueError("generation_config must be a string that holds a JSON object.")
    return parse_object(given, "It")


class StreamOptions(Fields):
    model_config = ConfigDict(extra="ignore")  # none changes an answer
    include_usage: bool = False


class PredictedText(Fields):
    type: Literal["text"] = "text"
    text: str


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: str | list[PredictedText]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Sampling(Fields):
    """The part of a request that says how to answer."""

    without_effect = frozenset({
        "metadata", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
        "safety_identifier", "service_tier", "store", "user",
    })  # fmt: skip

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Share | None = None
    seed: int | None = None
    stop: Stops | None = None
    frequency_penalty: Offset = 0
    presence_penalty: Offset = 0
    logit_bias: dict[Count, Offset] = Field(default_factory=dict)
    prediction: Prediction | None = None
    # vLLM's
    top_k: CountOrOff | None = None
    min_p: Share | None = None
    repetition_penalty: Factor | None = None
    skip_special_tokens: bool = True
    # transformers'
    generation_config: Annotated[Generating, BeforeValidator(_decode_settings)] = Generating()

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, given: Any) -> Any:
        """Some languages cannot tell an empty list from an empty object."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value or name not in _ABSENT_IF_EMPTY}

    def settings(self, defaults: GenerationConfig, max_tokens: int | None, logprobs: int | None) -> dict[str, Any]:
        """For `Engine.submit`: the request's fields, over its `generation_config`, over the model's `defaults`."""
        # `n` sets the number of answers.
        settings = self.generation_config.model_dump(exclude_none=True, exclude={"num_return_sequences"})
        own = {name: getattr(self, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
        own |= {"seed": self.seed, "max_new_tokens": max_tokens, "stop_strings": self.stop, "logprobs": logprobs}
        settings |= {name: value for name, value in own.items() if value is not None}
        for name in ("frequency_penalty", "presence_penalty", "logit_bias", "skip_special_tokens"):
            settings[name] = getattr(self, name)
        if "stop_strings" in settings:
            settings["stop_strings"] = list(filter(None, settings["stop_strings"])) or None
        if "sequence_bias" in settings:
            settings["sequence_bias"] = {tuple(ids): bias for ids, bias in settings["sequence_bias"]} or None
        if "watermarking_config" in settings:
            settings["watermarking_config"] = WatermarkingConfig(**settings["watermarking_config"])

        narrows = self.top_p not in (None, 1) or (self.top_k or 0) > 0 or bool(self.min_p)
        samples = settings.get("do_sample", self.temperature is not None or narrows or defaults.do_sample)
        settings["do_sample"] = bool(samples) and settings.get("temperature") != 0
        if not settings["do_sample"]:
            return {name: value for name, value in settings.items() if name not in _ONLY_FOR_SAMPLING}
        settings["top_k"] = max(0, settings.get("top_k", defaults.top_k or 0))  # transformers' default is 50
        if settings.get("min_p") == 0:  # it would keep the draw off its kernel
            settings["min_p"] = None
        return settings
