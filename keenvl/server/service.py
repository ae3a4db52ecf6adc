"""A model being served: from a checked request to its running answers, off the event loop."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from keenvl.engine.api import STEP_TOKENS, Engine
from keenvl.engine.drafter import draft_of
from keenvl.engine.grammar import vocabulary_of
from keenvl.engine.runner import GRAPH_TOKENS
from keenvl.modeling.adapters import NO_ADAPTER
from keenvl.server.conversation import Conversation
from keenvl.server.errors import ApiError
from keenvl.server.fields import Sampling
from keenvl.server.generation import Choice, Generation
from keenvl.server.prompts import PromptReader, RawPrompt, ids_of
from keenvl.server.reply import Markup
from keenvl.server.searches import NO_SEARCH, Searches

WORKERS = min(8, max(2, os.cpu_count() or 1))
# Requests that are parsed and have no token yet. The others wait as their bodies, which are far smaller.
READ_AHEAD = 16


@dataclass(frozen=True)
class Job:
    sampling: Sampling
    prompts: Sequence[RawPrompt]
    n: int
    max_tokens: int | None
    logprobs: int | None
    embeds: bool = False
    dimensions: int | None = None  # of an embedding, if not all


class Service:
    def __init__(self, model: Any, processor: Any, name: str, adapters: Mapping[str, str] | None = None) -> None:
        """`adapters` maps the name that a request gives to the one under which the model has loaded it."""
        self._model, self.name, self.created = model, name, int(time.time())
        self.models: dict[str, str | None] = {name: NO_ADAPTER if adapters else None, **(adapters or {})}
        # A step reads the weights once whatever its size, so the largest that a graph holds does the most.
        step = GRAPH_TOKENS if model.device.type == "cuda" else STEP_TOKENS
        self.engine = Engine(model, processor, max_batch_tokens=step)
        self.context = self.engine._runner.model.context
        self._reader, self._markup = PromptReader(processor, self.context), Markup(processor.tokenizer)
        self._vocabulary = vocabulary_of(processor.tokenizer, self.engine._runner.model.vocabulary)
        self._searches = Searches(model, processor.tokenizer, self.engine)
        self._workers = ThreadPoolExecutor(WORKERS, "keenvl-prepare")
        self.read_ahead = asyncio.Semaphore(READ_AHEAD)
        self.search_turn = asyncio.Lock()
        for adapter in self.models.values():  # so that no client waits for an adapter's graphs
            self.engine.submit([0], max_new_tokens=1, adapter=adapter, **NO_SEARCH).result()

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._searches.close()
        self.engine.close()

    def find(self, model: str | None) -> str:
        if model is not None and model not in self.models:
            message = f"There is no model {model!r:.200}. This server is pinned to {', '.join(self.models)}."
            raise ApiError(404, message, "model_not_found", "model")
        return model or self.name

    def is_search(self, job: Job) -> bool:
        """Whether the request, or else the checkpoint, asks for beams or guidance."""
        own, defaults = job.sampling.generation_config, self._model.generation_config
        given = (getattr(defaults if getattr(own, name) is None else own, name) for name in NO_SEARCH)
        return any(value not in (None, 1) for value in given)

    async def on_worker(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._workers, work, *arguments)

    async def start(self, job: Job) -> Generation:
        """Returns with the first token, so that whatever is wrong with a prompt is known before the response begins."""
        generation, is_abandoned = Generation(self.find(job.sampling.model), self._vocabulary), threading.Event()
        try:
            await self.on_worker(self._submit, job, generation, is_abandoned)
            async for _ in generation.choices[0].answer:
                break
        except BaseException:
            is_abandoned.set()
            generation.cancel()
            raise
        return generation

    def _spelling(self, token: int, job: Job) -> str:
        """Of a special token, if the job keeps those in its text."""
        return "" if job.sampling.skip_special_tokens else self._markup.special_tokens.get(token, "")

    def _submit(self, job: Job, generation: Generation, is_abandoned: threading.Event) -> None:
        defaults = self._model.generation_config
        settings = {"max_new_tokens": self.context} | job.sampling.settings(defaults, job.max_tokens, job.logprobs)
        if (adapter := self.models[generation.model]) is not None:
            settings["adapter"] = adapter
        if job.embeds:
            settings["embed"], width = True, self.engine._runner.model.hidden_width
            if (job.dimensions or 0) > width:
                raise ValueError(f"dimensions is {job.dimensions}, and this model's embeddings have {width}.")
        seed, submit, deadline = settings.pop("seed", None), self._searches.submit, math.inf
        if not self.is_search(job):
            submit, deadline = self.engine.submit, time.monotonic() + settings.pop("max_time", math.inf)
            if (prediction := job.sampling.prediction) is not None:
                settings["draft"] = draft_of(prediction.text, self.engine._tokenizer, self._vocabulary.size)

        for prompt in job.prompts:
            conversation = self._markup.in_order(prompt) if isinstance(prompt, Conversation) else None
            inputs = self._reader.read(conversation or prompt)
            if conversation and (form := conversation.form) is not None:
                if form.tools and not self._markup.knows_calls:
                    raise ValueError("This model's tool calls cannot be enforced, as keenvl does not know their form.")
                settings["schema"] = form
            for number in range(job.n):
                parser = self._markup.parser_for(conversation, ids_of(inputs)) if conversation else None
                answer = submit(inputs, **settings, seed=None if seed is None else number << 64 | seed % 2**64)
                choice = Choice(
                    index=len(generation.choices),
                    answer=answer,
                    parser=parser,
                    special_tags=self._markup.special_tags if job.sampling.skip_special_tokens else {},
                    stop_tokens={it: self._spelling(it, job) for it in answer._request.params.stop_tokens},
                    many_calls=conversation is None or conversation.many_calls,
                    deadline=deadline,
                    running=lambda: self.engine.stats().running,
                )
                generation.choices.append(choice)
                generation.prompts += [] if number else [answer]
                if is_abandoned.is_set():  # its client left while this thread was at work
                    return generation.cancel()
