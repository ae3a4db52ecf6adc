"""`generate_batch` and `stream_batch`: continuous batching that takes pictures and videos."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Integral
from random import Random
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation.continuous_batching.requests import GenerationOutput

from keenvl.engine.cache import NEXT_POSITION
from keenvl.engine.graphs import GraphPool
from keenvl.engine.request import Request
from keenvl.engine.sampling import Sampler
from keenvl.engine.scheduler import Room, Scheduler, fail
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.batch_runner import BatchRunner

GPU_ROWS, CPU_ROWS = 256, 8  # a CPU is bound by arithmetic early, and more rows only delay the first result
PREFILL_TOKENS = 8192  # a few pages: one alone leaves a GPU waiting for the host
MEMORY_SHARE = 0.8  # the rest is for activations

_BATCHING_OPTIONS = ("max_batch_tokens", "max_memory_percent", "max_requests_per_batch", "seed")
# Settings that one token a step for each request cannot honour, and the value that switches each off.
_UNSUPPORTED = {
    "num_beams": 1, "num_return_sequences": 1, "guidance_scale": 1, "penalty_alpha": 0, "dola_layers": None,
    "constraints": None, "force_words_ids": None, "prompt_lookup_num_tokens": None, "assistant_early_exit": None,
    "stop_strings": None, "max_time": None, "token_healing": False, "output_scores": False, "output_logits": False,
    "output_attentions": False, "output_hidden_states": False,
}  # fmt: skip


def _whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _room(runner: BatchRunner, options: ContinuousBatchingConfig) -> Room:
    for field in dataclasses.fields(options):
        if field.name not in _BATCHING_OPTIONS and getattr(options, field.name) != field.default:
            raise ValueError(f"ContinuousBatchingConfig.{field.name} is not supported: {_BATCHING_OPTIONS} are.")

    def option(name: str, default: float) -> Any:
        return default if getattr(options, name) is None else getattr(options, name)

    if not 0 < (share := option("max_memory_percent", MEMORY_SHARE)) <= 1:
        raise ValueError(f"max_memory_percent is a share of the free memory, above 0 and up to 1, not {share}.")
    most_rows = CPU_ROWS if runner.device.type == "cpu" else GPU_ROWS
    rows = option("max_requests_per_batch", max(1, min(most_rows, runner.sampling_rows(1 - MEMORY_SHARE))))
    return Room(
        rows=_whole("max_requests_per_batch", rows, 1),
        cache_columns=runner.cache_columns(share),
        prefill_tokens=_whole("max_batch_tokens", option("max_batch_tokens", PREFILL_TOKENS), 1),
    )


def _read_request(request: Request, item: Any, runner: BatchRunner, settings: GenerationConfig) -> None:
    inputs = dict(item) if isinstance(item, Mapping) else {"input_ids": item}
    limit, seed = inputs.pop("max_new_tokens", settings.max_new_tokens), inputs.pop("seed", None)
    request.output.prompt_ids, request.prompt = runner.read(inputs)
    request.first_position = int(request.prompt.table[0, -1, NEXT_POSITION])
    if seed is not None:
        request.random = Random(_whole("seed", seed, 0))

    longest = settings.max_length if limit is None else request.prompt_length + _whole("max_new_tokens", limit, 1)
    context = runner.backbone.decoder.spec.context
    request.limit = min(longest, context) - request.prompt_length
    if request.limit < 1:
        bound = f"max_length={longest}" if longest < context else f"this model's context of {context}"
        raise ValueError(f"The prompt has {request.prompt_length} tokens, which leaves no room within {bound}.")


class Batched(PreTrainedModel, GenerationMixin):
    model: Backbone
    lm_head: nn.Module
    _graphs: GraphPool

    def generate_batch(
        self,
        inputs: Iterable[Any],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        **kwargs: Any,
    ) -> dict[str, GenerationOutput]:
        """`stream_batch`'s results by request id, in the order of `inputs`.

        `persistent_manager` and `warmup` change nothing: CUDA graphs are captured when first needed, and kept.
        """
        stream = self.stream_batch(inputs, generation_config, continuous_batching_config, record_timestamps, **kwargs)
        total = len(inputs) if isinstance(inputs, Sized) else None
        ended = {out.request_id: out for out in tqdm(stream, total=total, unit="request", disable=not progress_bar)}
        return {f"req_{index}": ended[f"req_{index}"] for index in range(len(ended))}

    def stream_batch(
        self,
        inputs: Iterable[Any],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        record_timestamps: bool = False,
        **kwargs: Any,
    ) -> Iterator[GenerationOutput]:
        """Generate for many prompts with continuous batching, and yield each result as it ends.

        The result for the input at index i has the id `f"req_{i}"`. A bad request has an `error`, and the others go on.

        Args:
            inputs: Each is a processor's output for one conversation, or a list of token ids. A mapping may also have
                its own `max_new_tokens` and `seed`. Another thread reads this, a little ahead of the model.
            continuous_batching_config: Its `max_requests_per_batch`, `max_memory_percent`, `max_batch_tokens` and
                `seed` are read, and the other fields must keep their defaults.
            **kwargs: Fields of `GenerationConfig`, as for `generate`.
        """
        if isinstance(inputs, Mapping | str):
            raise TypeError("inputs must hold one request for each conversation. Run the processor on each alone.")
        runner, items = BatchRunner(self.model, self.lm_head, self._graphs), iter(inputs)
        settings = self._batch_settings(generation_config, kwargs, runner.device)
        options = continuous_batching_config or ContinuousBatchingConfig()
        seed = 0 if options.seed is None else _whole("seed", options.seed, 0)
        if options.seed is None and settings.do_sample:  # so that `torch.manual_seed` decides, as it does in `generate`
            seed = int(torch.randint(2**62, (), device="cpu"))

        def requests() -> Iterator[Request]:
            for index, item in enumerate(items):
                output = GenerationOutput(f"req_{index}", timestamps=[] if record_timestamps else None)
                request = Request(output, random=Random(seed << 64 | index))
                try:
                    _read_request(request, item, runner, settings)
                except Exception as error:
                    fail(output, error)
                yield request

        end_tokens = () if settings._eos_token_tensor is None else set(settings._eos_token_tensor.tolist())
        sampler = Sampler(settings, self._get_logits_processor, runner.device, runner.uses_triton)
        return Scheduler(runner, sampler, end_tokens, _room(runner, options)).run(requests())

    def _batch_settings(
        self, given: GenerationConfig | None, overrides: dict[str, Any], device: torch.device
    ) -> GenerationConfig:
        settings, unread = self._prepare_generation_config(given, **overrides)
        for name, off in _UNSUPPORTED.items():
            if getattr(settings, name, None) not in (None, off):
                raise ValueError(f"Continuous batching does not support {name}. Use generate for that.")
        if unread:
            raise TypeError(f"{', '.join(sorted(unread))}: not a field of GenerationConfig.")

        lengths = overrides.get("max_length"), getattr(given, "max_length", None), self.generation_config.max_length
        if settings.max_new_tokens is not None:
            _whole("max_new_tokens", settings.max_new_tokens, 1)
        elif not any(lengths):  # `generate` counts the default length from the prompt's end
            settings.max_new_tokens = settings.max_length
        self._prepare_special_tokens(settings, device=device)
        return settings
