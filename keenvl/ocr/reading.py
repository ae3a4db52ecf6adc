"""From documents to pages. One thread renders them, a few process them, and the caller's runs the model.

With drafts, an H100 reads a page in 70 ms. Beside a busy engine, one thread can take longer than that to process it.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from enum import Enum
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature, ContinuousBatchingConfig, StoppingCriteriaList
from transformers.generation.continuous_batching.requests import GenerationOutput

from keenvl.engine.budget import MEMORY_SHARE, free_bytes
from keenvl.engine.drafter import draft_of
from keenvl.engine.read_ahead import ReadAhead, closed_at_exit, side_by_side
from keenvl.modeling.checkpoint.placement import GIB
from keenvl.modeling.model import VisionLanguageModel
from keenvl.ocr.escaping import fenced
from keenvl.ocr.loops import has_loop, is_looping
from keenvl.ocr.options import Options
from keenvl.ocr.output import EMPTY, FAILED, LOOP, TOKEN_LIMIT, UNCONVERTED, UNDRAWN, Box, Page
from keenvl.ocr.recipes import Recipe, crop, without_thought
from keenvl.processing.any_model import chat_inputs
from keenvl.processing.base import Processor
from keenvl.processing.media.document import load_pages
from keenvl.processing.media.limits import MediaError

RENDER_AHEAD, _PROCESSED_AT_ONCE = 8, 4
_FIRST_TRY = {"stop_when": is_looping}
# It runs to its end: a large empty table looks like a loop, and text may follow it.
_SECOND_TRY = {"do_sample": True, "temperature": 0.7, "top_p": 0.95, "top_k": 50}
_INK_CONTRAST, _INK_SHARE = 64, 2e-4  # about one word on a page
_Signal = Enum("_Signal", ["ALL_RENDERED", "ANSWERED", "CLOSED"])


@dataclass(eq=False)
class Job:
    """One document."""

    source: Any
    done: frozenset[int] = frozenset()  # pages to leave out
    name: str = ""
    error: str | None = None  # why it has no pages
    left: int = field(default=0, init=False)


class Event(NamedTuple):
    job: Job
    page: Page | None  # None comes once for each job, after its pages


class _Task(NamedTuple):
    job: Job
    page: int
    image: Image.Image
    is_second_try: bool = False

    def failed(self, cause: object) -> Event:
        return _failed(self.job, self.page, f"Cannot read page {self.page} of {self.job.name}: {cause}")


def _failed(job: Job, page: int, message: str) -> Event:
    return Event(job, Page(page, "", 0, [FAILED], [message]))


def _has_ink(image: Image.Image) -> bool:
    counts = np.array(image.convert("L").histogram())
    return bool(counts[abs(np.arange(256) - counts.argmax()) > _INK_CONTRAST].sum() > _INK_SHARE * counts.sum())


@dataclass
class Reader:
    model: Any
    processor: Any
    options: Options
    recipe: Recipe
    gpu_memory: float | None = None  # GiB for the model and its cache together

    @property
    def _drafts(self) -> bool:
        return self.options.drafts and isinstance(self.model, VisionLanguageModel)

    def read(self, jobs: Iterable[Job]) -> Generator[Event, None, None]:
        """Pages come as they end, in any order."""
        return closed_at_exit(self._read(jobs))

    def _read(self, jobs: Iterable[Job]) -> Generator[Event, None, None]:
        running: dict[str, _Task | Event] = {}
        # One queue for new pages and second tries, so that neither waits for the other.
        inbox: SimpleQueue[_Task | Event | _Signal] = SimpleQueue()

        def render() -> Iterator[None]:
            try:
                for job in jobs:
                    yield from map(inbox.put, self._render(job))
            finally:
                inbox.put(_Signal.ALL_RENDERED)

        def requests(rendered: Iterator[None]) -> Iterator[dict[str, Any]]:
            indices, awaited = itertools.count(), 1  # a signal for each request, and one for the end of rendering
            while awaited:
                taken = [inbox.get() for _ in range(max(1, min(at_once, inbox.qsize())))]
                if _Signal.CLOSED in taken:
                    return
                items = [item for item in taken if not isinstance(item, _Signal)]
                awaited += len(items) - (len(taken) - len(items))
                for item in items:
                    if not (isinstance(item, _Task) and item.is_second_try):
                        next(rendered)  # which makes room for another
                for item, request in side_by_side("process", self._request, items):
                    running[f"req_{next(indices)}"] = item
                    yield request
            next(rendered, None)  # raises what `jobs` raised

        run = self._batched if isinstance(self.model, VisionLanguageModel) else self._one_by_one
        at_once = _PROCESSED_AT_ONCE if isinstance(self.processor, Processor) else 1  # only ours are thread-safe
        with (
            closing(ReadAhead(render(), RENDER_AHEAD)) as rendered,
            closing(ReadAhead(requests(iter(rendered)), at_once)) as processed,
            closing(run(iter(processed))) as outputs,
        ):
            try:
                for output in outputs:
                    item = running.pop(output.request_id)
                    if isinstance(item, _Task) and not item.is_second_try and has_loop(output.generated_tokens):
                        inbox.put(item._replace(is_second_try=True))
                    else:
                        yield (event := item if isinstance(item, Event) else self._receive(item, output))
                        event.job.left -= 1
                        if event.page is not None and not event.job.left:
                            yield Event(event.job, None)
                    inbox.put(_Signal.ANSWERED)
            finally:
                inbox.put(_Signal.CLOSED)

    def _request(self, item: _Task | Event) -> tuple[_Task | Event, dict[str, Any]]:
        """The caller's thread wakes only for a result, so what needs no model goes as an empty request."""
        if isinstance(item, Event):
            return item, {}
        try:
            inputs = {**self._inputs(item.image), **self._draft(item)}
        except Exception as error:  # whatever is on one page must not end the run
            return item.failed(error if isinstance(error, ValueError) else repr(error)), {}
        # The seed makes a resumed run sample as an unbroken one does.
        return item, {**inputs, "seed": item.page, **(_SECOND_TRY if item.is_second_try else _FIRST_TRY)}

    def _batching(self) -> ContinuousBatchingConfig | None:
        if self.gpu_memory is None:
            return None
        device = self.model.device
        taken = torch.mps.current_allocated_memory() if device.type == "mps" else torch.cuda.memory_allocated(device)
        left = self.gpu_memory * GIB - taken
        if left <= 0:
            raise ValueError(f"The model leaves none of --gpu-memory {self.gpu_memory} for its cache.")
        return ContinuousBatchingConfig(max_memory_percent=MEMORY_SHARE * min(1, left / free_bytes(device)))

    def _batched(self, requests: Iterable[dict[str, Any]]) -> Generator[GenerationOutput, None, None]:
        return self.model.stream_batch(
            requests, max_new_tokens=self.options.max_new_tokens, continuous_batching_config=self._batching()
        )

    def _one_by_one(self, requests: Iterable[dict[str, Any]]) -> Generator[GenerationOutput, None, None]:
        """For transformers' classes, whose continuous batching takes no pictures."""
        for index, request in enumerate(requests):
            output = GenerationOutput(f"req_{index}")
            try:
                if request:
                    output.prompt_ids, output.generated_tokens = self._generate(request)
            except (ValueError, torch.OutOfMemoryError) as error:
                output.error = str(error)
            yield output

    def _generate(self, request: dict[str, Any]) -> tuple[list[int], list[int]]:
        model, seed, rule = self.model, request.pop("seed"), request.pop("stop_when", None)
        settings = {name: request.pop(name) for name in _SECOND_TRY if name in request}
        inputs = BatchFeature(request).to(model.device, model.dtype)
        start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]

        def stops(ids: torch.Tensor, *unused: object, **also_unused: object) -> torch.Tensor:
            return torch.tensor([rule is not None and rule(ids[0, start:].tolist())], device=ids.device)

        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            torch.manual_seed(seed)
            (ids,) = model.generate(
                **inputs,
                **settings,
                max_new_tokens=self.options.max_new_tokens,
                stopping_criteria=StoppingCriteriaList([stops]),
            ).tolist()
        return ids[:start], ids[start:]

    def _render(self, job: Job) -> Iterator[_Task | Event]:
        if job.error is None:
            try:
                pages = load_pages(job.source, dpi=self.recipe.dpi, longest_edge=self.recipe.longest_edge)
            except (MediaError, ImportError) as error:
                job.error = str(error)
        if job.error is not None:
            yield Event(job, None)
            return
        with closing(pages):
            if not (chosen := self.options.ranges.among(len(pages))):
                job.error = f"{pages.name} has none of the chosen pages: its last is page {len(pages)}."
            wanted = set(chosen) - job.done
            job.name, job.left, pages.with_text = pages.name, len(wanted), self._drafts
            if not wanted:
                yield Event(job, None)
            for number in range(1, max(wanted, default=0) + 1):
                if number not in wanted:
                    pages.skip()
                    continue
                try:
                    yield _Task(job, number, next(pages))
                except MediaError as error:
                    yield _failed(job, number, str(error))
                except Exception as error:  # whatever is on one page must not end the run
                    yield _failed(job, number, f"Cannot read page {number} of {job.name}: {error!r}")

    def _inputs(self, image: Image.Image) -> Any:
        prompt = self.recipe.prompt
        content = [{"type": "image", "image": image}, *([{"type": "text", "text": prompt}] if prompt else [])]
        return chat_inputs(self.processor, [{"role": "user", "content": content}], may_think=False)

    def _draft(self, task: _Task) -> dict[str, list[int]]:
        """Models write a paragraph on one line. A scan has no text, and is drafted from its answer so far."""
        if not self._drafts:
            return {}
        text, vocabulary = " ".join(str(task.image.info.get("text", "")).split()), self.model.model.vocabulary
        return {"draft": draft_of(text, self.processor.tokenizer, vocabulary)}

    def _receive(self, task: _Task, output: GenerationOutput) -> Event:
        if output.error is not None:
            return task.failed(output.error)
        tokens, ends = output.generated_tokens, self.model.generation_config.eos_token_id
        has_ended = tokens[-1] in (ends if isinstance(ends, list | tuple) else [ends])
        tokenizer, keeps_special = self.processor.tokenizer, self.options.raw or self.recipe.writes_tags
        answer = tokens[:-1] if has_ended and keeps_special else tokens
        text = without_thought(tokenizer, output.prompt_ids, answer, skip_special_tokens=not keeps_special)
        figures: dict[str, bytes] = {}

        def link(box: Box) -> str | None:
            if not self.options.figures:
                return None
            name, figures[name] = crop(task.image, box)
            return name

        try:
            text, blocks, lost = self.recipe.convert(text, link) if self.recipe.convert else (text, [], [])
            unconverted = [f"These words are only in the raw output: {' '.join(lost)}"] if lost else []
        except Exception as error:  # a model may write anything, and a converter expects less
            text, blocks, figures = fenced(text), [], {}
            unconverted = [f"The text is the raw output, because converting it failed: {error!r:.200}"]
        undrawn = task.image.info.get("undrawn", [])
        notes, loops = [*undrawn, *unconverted], task.is_second_try and has_loop(tokens)
        is_empty = has_ended and not text and _has_ink(task.image)
        found = {TOKEN_LIMIT: not has_ended, LOOP: loops, EMPTY: is_empty, UNDRAWN: undrawn, UNCONVERTED: unconverted}
        flags = [flag for flag, applies in found.items() if applies]
        return Event(task.job, Page(task.page, text, len(tokens), flags, notes, blocks, figures))
