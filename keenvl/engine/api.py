"""`keenvl.Engine`."""

import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple, Self

import torch
from transformers import GenerationConfig

from keenvl.engine.answer import Answer
from keenvl.engine.budget import Budget
from keenvl.engine.dialects import dialect_of
from keenvl.engine.drafter import Drafter
from keenvl.engine.grammar import vocabulary_of
from keenvl.engine.graphs import current_device
from keenvl.engine.lockstep import Follower
from keenvl.engine.loop import Loop
from keenvl.engine.model import Prompt
from keenvl.engine.params import SETTING_NAMES, SamplingParams, Settings, whole
from keenvl.engine.pulse import with_pulse
from keenvl.engine.request import Request, Result
from keenvl.engine.runner import Runner
from keenvl.engine.steering import Constraint, Offsets, Steering, thought_after
from keenvl.engine.text import Detokenizer
from keenvl.engine.worker import Worker
from keenvl.kernels.byte_cache import means_bytes

STEP_TOKENS = 2048  # ERNIE 28B runs this many in about 50 ms on an H100, which is how long a stream then pauses


class Stats(NamedTuple):
    waiting: int
    running: int
    cache_tokens_in_use: int
    preemptions: int


class Engine:
    """Runs many callers' requests on one model, batched, on a thread of its own.

    For a split model, every rank makes one. Rank 0's takes the requests, and closing another waits for it to close.

    Args:
        model: One of keenvl's models, or a PEFT model around one.
        tokenizer: Or a processor. With it, tokens come with their text, and `stop_strings` and `schema` work.
        max_requests_per_batch: Requests that run at once; the others wait.
        max_batch_tokens: Tokens in a step. A longer prompt runs in chunks, and streams pause for one chunk at a time.
        max_memory_percent: The share of the memory that is free now which the KV cache may grow to.
        max_cache_tokens: A lower limit for it, in tokens.
        kv_cache_dtype: "int8", or "auto" for the model's dtype. By default it is `model.kv_cache_dtype` as it is now.
        seed: For the requests that have none. By default it follows from `torch.manual_seed`.
    """

    _lasts = True

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        max_requests_per_batch: int | None = None,
        max_batch_tokens: int = STEP_TOKENS,
        max_memory_percent: float | None = None,
        max_cache_tokens: int | None = None,
        kv_cache_dtype: str | None = None,
        seed: int | None = None,
    ) -> None:
        if not hasattr(model, "_runner"):
            raise TypeError(f"Engine runs keenvl's models, and this is a {type(model).__name__}. See keenvl.register.")
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("Engine runs LoRA and other adapters of weights, but not prompt or prefix tuning.")
        self._model, self._tokenizer = model, getattr(tokenizer, "tokenizer", tokenizer)
        if tokenizer is not None and not hasattr(self._tokenizer, "backend_tokenizer"):
            raise TypeError(f"tokenizer must be a processor or its tokenizer, not {type(tokenizer).__name__}.")
        self._runner: Runner = model._runner()
        caches_bytes = means_bytes(model.kv_cache_dtype if kv_cache_dtype is None else kv_cache_dtype)
        [self._runner.caches_bytes] = map(bool, self._of_rank_0(caches_bytes))
        limits = max_requests_per_batch, max_batch_tokens, max_memory_percent, max_cache_tokens
        self._loop = Loop(self._runner, Budget(self._runner, *limits, self._lasts), self._lasts)
        self._seed = None if seed is None else whole("seed", seed, 0)
        self._numbers, self._seeding = itertools.count(), threading.Lock()
        if self._lasts:
            lockstep = self._loop.lockstep
            with with_pulse(self._runner.model.peers):  # only now can the ranks capture together, so for drafts too
                self._warm_up(adapter=None, drafts=lockstep is not None)
            self._worker = Worker(self._loop) if not lockstep or lockstep.leads else Follower(lockstep, self._runner)
            self._close = weakref.finalize(self, self._worker.close)  # at exit too, where a thread in C would crash

    def submit(self, inputs: Any, generation_config: GenerationConfig | None = None, **settings: Any) -> Answer:
        """Queue a request. Wrong inputs or settings raise here.

        Args:
            inputs: The processor's output for one conversation, or a list of token ids.
            **settings: Fields of `GenerationConfig`, as for `generate`; and `seed`, `logprobs`, `adapter`, `schema`,
                `logit_bias`, `frequency_penalty`, `presence_penalty`, `logits_processor`, `stop_when`, `draft` and
                `skip_special_tokens`.
        """
        if isinstance(self._worker, Follower):
            raise ValueError("Only rank 0 of a split model takes requests. The other ranks just close their engine.")
        request = self._read(inputs, self._settings(generation_config, settings), next(self._numbers))
        if self._loop.lockstep is None:
            self._warm_up(request.params.adapter, request.drafter is not None)
        self._worker.submit(request, answer := Answer(request, self.cancel))
        return answer

    def cancel(self, answer: Answer) -> None:
        if isinstance(self._worker, Worker):
            self._worker.cancel(answer._request)

    def stats(self) -> Stats:
        scheduler = self._loop.scheduler
        in_use = max(state.pool.in_use for state in self._loop.paged) * self._loop.budget.page_size
        return Stats(len(scheduler.waiting), len(scheduler.running), in_use, scheduler.preemptions)

    @property
    def max_cache_tokens(self) -> int:
        """What the KV cache may grow to."""
        return self._loop.budget.cache_tokens

    @property
    def has_stopped(self) -> bool:
        """Whether it was closed or has lost its device, and so takes no more requests."""
        return self._worker.has_stopped

    def close(self) -> None:
        """Cancel what has not ended, and free the cache."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *unused: object) -> None:
        self.close()

    def _of_rank_0(self, *numbers: int) -> Sequence[int]:
        """For what decides the graphs, which a split model's ranks must have in common."""
        peers = self._runner.model.peers
        return numbers if peers is None else peers.gather(*numbers)[0]

    def _warm_up(self, adapter: str | None, drafts: bool) -> None:
        """On the caller's thread, what a stream would pause for or the engine's may not do. Each is done once."""
        model, budget = self._runner.model, self._loop.budget
        with current_device(model.device), torch.no_grad(), torch.autocast(model.device.type, enabled=False):
            (runner := replace(self._runner)).follow_model(max_age=0)
            runner.model = model.with_adapter(adapter, runner.version)
            groups = [state.layers for state in self._loop.paged]
            rows, tokens, drafted = self._of_rank_0(budget.rows, budget.tokens, budget.drafted)
            runner.capture_ahead(groups, rows, tokens)
            if drafts and self._loop.takes_drafts:
                runner.capture_ahead(groups, rows, tokens, drafted)
            budget.measure()

    def _settings(self, given: GenerationConfig | None, changes: Mapping[str, Any]) -> Settings:
        with current_device(device := self._runner.model.device):
            settings = Settings(self._model, given, changes, device)
        if self._lasts and changes.get("continuous_batching_config") is not None:
            raise TypeError("continuous_batching_config is not a request's setting: pass its fields to Engine.")
        self._check(settings.stop_strings, settings.own["schema"], settings.own["adapter"])
        return settings

    def _check(self, stop_strings: tuple[str, ...], schema: object, adapter: str | None) -> None:
        if (stop_strings or schema) and self._tokenizer is None:
            name = "stop_strings" if stop_strings else "schema"
            raise ValueError(f"{name} needs a tokenizer: pass the processor, or its tokenizer, as `tokenizer`.")
        if adapter is not None:
            self._runner.model.with_adapter(adapter, self._runner.model.version())

    def _read(self, item: Any, settings: Settings, number: int) -> Request:
        model, inputs = self._runner.model, dict(item) if isinstance(item, Mapping) else {"input_ids": item}
        changes = {name: inputs.pop(name) for name in SETTING_NAMES & inputs.keys()}
        with current_device(model.device):
            prompt = model.read(inputs)
            ids = prompt.tokens["id"].tolist()
            params = settings.for_request(ids, changes, model.context, fills=self._lasts)
        self._check(params.stop_strings, params.form, changes.get("adapter"))
        return self._request(prompt, ids, params, number)

    def _request(self, prompt: Prompt, ids: list[int], params: SamplingParams, number: int) -> Request:
        seed = params.seed
        if seed is None:
            seed = (self._base_seed() if params.draw else 0) << 64 | number
        result, detokenizer = Result(f"req_{number}", ids), None
        if self._tokenizer is not None:
            result.text, detokenizer = "", Detokenizer(self._tokenizer, params.stop_strings, params.skip_special_tokens)
        drafter = Drafter(params.draft, prompt.text, params.longest_match) if params.draft_tokens else None
        return Request(prompt, params, result, Random(seed), detokenizer, self._steering(params, ids), drafter)

    def _steering(self, params: SamplingParams, prompt: list[int]) -> Steering | None:
        """A schema is compiled here, on the caller's thread."""
        constraint = offsets = None
        if params.form is not None:
            vocabulary = vocabulary_of(self._tokenizer, self._runner.model.vocabulary)
            dialect, thought = dialect_of(self._tokenizer), thought_after(prompt, self._tokenizer)
            constraint = Constraint(params.form, vocabulary, dialect, thought, params.stop_tokens)
        if params.logit_bias or params.frequency_penalty or params.presence_penalty:
            offsets = Offsets(params.logit_bias, params.frequency_penalty, params.presence_penalty)
        return Steering(constraint, offsets) if constraint or offsets else None

    def _base_seed(self) -> int:
        with self._seeding:
            if self._seed is None:  # so that `torch.manual_seed` decides, as it does in `generate`
                self._seed = int(torch.randint(2**62, (), device="cpu"))
            return self._seed
