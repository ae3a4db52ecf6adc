"""`generate_batch` and `stream_batch`: transformers' interface to the engine."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from torch import nn
from tqdm.auto import tqdm
from transformers import ContinuousBatchingConfig, GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation.continuous_batching.requests import GenerationOutput

from keenvl.engine.graphs import Graphs
from keenvl.engine.offline import OfflineEngine
from keenvl.engine.runner import Runner
from keenvl.modeling.backbone import Backbone
from keenvl.modeling.runnable import Runnable

# Nobody watches a stream here, so steps are long. Every step of a mixture reads all its experts.
DENSE_STEP_TOKENS, SPARSE_STEP_TOKENS = 4096, 8192
_BATCHING_OPTIONS = ("max_batch_tokens", "max_memory_percent", "max_requests_per_batch", "seed")


def _engine_options(config: ContinuousBatchingConfig) -> dict[str, Any]:
    for field in dataclasses.fields(config):
        if field.name not in _BATCHING_OPTIONS and getattr(config, field.name) != field.default:
            raise ValueError(f"ContinuousBatchingConfig.{field.name} is not supported: {_BATCHING_OPTIONS} are.")
    return {name: getattr(config, name) for name in _BATCHING_OPTIONS if getattr(config, name) is not None}


class Batched(PreTrainedModel, GenerationMixin):
    model: Backbone
    lm_head: nn.Module
    _graphs: Graphs

    def _runner(self, needs_forward: bool = False) -> Runner:
        """If one rank of a split model `needs_forward`, no rank's passes go through its runner."""
        model = Runnable(self)
        return Runner(model, self._graphs, model.version())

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
                settings of its own. Another thread reads this, a little ahead of the model.
            continuous_batching_config: Its `max_requests_per_batch`, `max_memory_percent`, `max_batch_tokens` and
                `seed` are read, and the other fields must keep their defaults.
            **kwargs: The settings that `keenvl.Engine.submit` takes, and the `tokenizer` that some of them need.
        """
        if isinstance(inputs, Mapping | str):
            raise TypeError("inputs must hold one request for each conversation. Run the processor on each alone.")
        sources = generation_config, self.generation_config
        named = filter(None, (getattr(source, "continuous_batching_config", None) for source in sources))
        config = continuous_batching_config or next(named, ContinuousBatchingConfig())
        defaults: dict[str, Any] = {
            "max_batch_tokens": SPARSE_STEP_TOKENS if self.model.decoder.spec.has_experts else DENSE_STEP_TOKENS
        }
        engine = OfflineEngine(self, kwargs.pop("tokenizer", None), **defaults | _engine_options(config))
        return engine.stream(inputs, generation_config, kwargs, record_timestamps)
