"""From documents to pages. One thread renders them, a second processes them, and the caller's runs the model.

With drafts, an H100 reads a page in 80 ms, so no two of these stages can share a thread.
"""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import BatchFeature, ContinuousBatchingConfig, StoppingCriteriaList
from transformers.generation.continuous_batching.requests import GenerationOutput

from keenvl.engine.budget import MEMORY_SHARE, free_bytes
from keenvl.engine.drafter import draft_of
from keenvl.engine.read_ahead import ReadAhead
from keenvl.modeling.checkpoint.placement import GIB
from keenvl.modeling.model import VisionLanguageModel
from keenvl.ocr.loops import has_loop, is_looping
from keenvl.ocr.options import Options
from keenvl.ocr.output import FAILED, LOOP, TOKEN_LIMIT, UNCONVERTED, UNDRAWN, Box, Page
from keenvl.ocr.recipes import Recipe, crop, without_thought
from keenvl.processing.any_model import chat_inputs
from keenvl.processing.media.document import load_pages
from keenvl.processing.media.limits import MediaError

RENDER_AHEAD, _PROCESS_AHEAD = 8, 2
_FIRST_TRY = {"stop_when": is_looping}
# It runs to its end: a large empty table looks like a loop, and text may follow it.
_SECOND_TRY = {"do_sample": True, "temperature": 0.7, "top_p": 0.95}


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
        running: dict[str, _Task] = {}
        settled: deque[Event] = deque()  # without the model
        verdicts: SimpleQueue[_Task | None] = SimpleQueue()  # one for each request: its page's next try, if any
        indices, owed = itertools.count(), 0

        def tasks(rendered: Iterable[_Task | Event]) -> Iterator[_Task]:
            nonlocal owed
            for item in itertools.chain(rendered, [None]):
                while owed and (item is None or not verdicts.empty()):
                    owed -= 1
                    if (again := verdicts.get()) is not None:
                        yield again
                if isinstance(item, Event):
                    settled.append(item)
                elif item is not None:
                    yield item

        def requests(rendered: Iterable[_Task | Event]) -> Iterator[dict[str, Any]]:
            nonlocal owed
            for task in tasks(rendered):
                try:
                    inputs = {**self._inputs(task.image), **self._draft(task)}
                except ValueError as error:
                    settled.append(task.failed(error))
                    continue
                running[f"req_{next(indices)}"], owed = task, owed + 1
                # The seed makes a resumed run sample as an unbroken one does.
                yield {**inputs, "seed": task.page, **(_SECOND_TRY if task.is_second_try else _FIRST_TRY)}

        def events() -> Iterator[Event]:
            while settled:
                yield (event := settled.popleft())
                event.job.left -= 1
                if event.page is not None and not event.job.left:
                    yield Event(event.job, None)

        run = self._batched if isinstance(self.model, VisionLanguageModel) else self._one_by_one
        with (
            closing(ReadAhead(itertools.chain.from_iterable(map(self._render, jobs)), RENDER_AHEAD)) as rendered,
            closing(ReadAhead(requests(rendered), _PROCESS_AHEAD)) as processed,
            closing(run(iter(processed))) as outputs,
        ):
            try:
                for output in outputs:
                    task = running.pop(output.request_id)
                    tries_again = not task.is_second_try and has_loop(output.generated_tokens)
                    verdicts.put(task._replace(is_second_try=True) if tries_again else None)
                    if not tries_again:
                        settled.append(self._receive(task, output))
                    yield from events()
            finally:
                for _ in list(running):  # the processing thread may be waiting for these
                    verdicts.put(None)
        yield from events()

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

        text, blocks, lost = self.recipe.convert(text, link) if self.recipe.convert else (text, [], [])
        undrawn = task.image.info.get("undrawn", [])
        notes = [*undrawn, *([f"These words are only in the raw output: {' '.join(lost)}"] if lost else [])]
        loops = task.is_second_try and has_loop(tokens)
        found = {TOKEN_LIMIT: not has_ended, LOOP: loops, UNDRAWN: undrawn, UNCONVERTED: lost}
        flags = [flag for flag, applies in found.items() if applies]
        return Event(task.job, Page(task.page, text, len(tokens), flags, notes, blocks, figures))
