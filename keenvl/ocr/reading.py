"""From documents to text. One thread renders pages, a second processes them, and the caller's runs the model."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import BatchFeature, ContinuousBatchingConfig
from transformers.generation.continuous_batching.requests import GenerationOutput

from keenvl.engine.budget import MEMORY_SHARE, free_bytes
from keenvl.engine.read_ahead import ReadAhead
from keenvl.modeling.checkpoint.placement import GIB
from keenvl.modeling.model import VisionLanguageModel
from keenvl.ocr.journal import Journal
from keenvl.ocr.output import FAILED, LOOP, TOKEN_LIMIT, Page, has_loop
from keenvl.ocr.report import Report
from keenvl.processing.any_model import chat_inputs
from keenvl.processing.media.document import load_pages
from keenvl.processing.media.limits import MediaError

DPI, LONGEST_EDGE = 200, 1540  # as LightOn recommends
RENDER_AHEAD = 8


class _Task(NamedTuple):
    journal: Journal
    page: int
    page_count: int

    def explain(self, cause: object) -> str:
        return f"Cannot read page {self.page} of {self.journal.source}: {cause}"


@dataclass
class Reader:
    model: Any
    processor: Any
    prompt: str
    max_new_tokens: int
    report: Report
    gpu_memory: float | None = None  # GiB for the model and its cache together

    def _batching(self) -> ContinuousBatchingConfig | None:
        if self.gpu_memory is None:
            return None
        device = self.model.device
        taken = torch.mps.current_allocated_memory() if device.type == "mps" else torch.cuda.memory_allocated(device)
        left = self.gpu_memory * GIB - taken
        if left <= 0:
            raise ValueError(f"The model leaves none of --gpu-memory {self.gpu_memory} for its cache.")
        return ContinuousBatchingConfig(max_memory_percent=MEMORY_SHARE * min(1, left / free_bytes(device)))

    def read(self, journals: Iterable[Journal]) -> None:
        """Only this thread touches a journal whose pages are under way."""
        tasks: dict[str, _Task] = {}
        unreadable: list[tuple[_Task, str]] = []

        def requests(rendered: Iterable[tuple[_Task, Image.Image | MediaError]]) -> Iterator[dict[str, Any]]:
            indices = itertools.count()
            for task, image in rendered:
                if isinstance(image, MediaError):
                    unreadable.append((task, str(image)))
                    continue
                try:
                    inputs = self._inputs(image)
                except ValueError as error:
                    unreadable.append((task, task.explain(error)))
                    continue
                tasks[f"req_{next(indices)}"] = task
                yield {**inputs, "seed": task.page}  # so a resumed run samples as an unbroken one does

        def record_unreadable() -> None:
            while unreadable:
                self._fail(*unreadable.pop(0))

        run = self._batched if isinstance(self.model, VisionLanguageModel) else self._one_by_one
        with (
            closing(ReadAhead(itertools.chain.from_iterable(map(self._render, journals)), RENDER_AHEAD)) as rendered,
            closing(run(requests(rendered))) as outputs,
        ):
            for output in outputs:
                record_unreadable()
                self._receive(tasks.pop(output.request_id), output)
        record_unreadable()

    def _batched(self, requests: Iterable[dict[str, Any]]) -> Generator[GenerationOutput, None, None]:
        return self.model.stream_batch(
            requests, max_new_tokens=self.max_new_tokens, continuous_batching_config=self._batching()
        )

    def _one_by_one(self, requests: Iterable[dict[str, Any]]) -> Generator[GenerationOutput, None, None]:
        """For transformers' classes, whose continuous batching takes no pictures."""
        model = self.model
        for index, request in enumerate(requests):
            torch.manual_seed(request.pop("seed"))
            inputs, output = BatchFeature(request).to(model.device, model.dtype), GenerationOutput(f"req_{index}")
            start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
            try:
                tokens = model.generate(**inputs, max_new_tokens=self.max_new_tokens)
                output.generated_tokens = tokens[0, start:].tolist()
            except (ValueError, torch.OutOfMemoryError) as error:
                output.error = str(error)
            yield output

    def _render(self, journal: Journal) -> Iterator[tuple[_Task, Image.Image | MediaError]]:
        try:
            pages = load_pages(journal.source, dpi=DPI, longest_edge=LONGEST_EDGE)
        except (MediaError, ImportError) as error:
            self.report.failure(str(error))
            return
        with closing(pages):
            done = set(journal.pages)
            if len(done) == len(pages):  # the last run was stopped just before it wrote the output
                self._write(journal)
            for number in range(1, len(pages) + 1):
                if number in done:
                    pages.skip()
                    continue
                task = _Task(journal, number, len(pages))
                try:
                    yield task, next(pages)
                except MediaError as error:
                    yield task, error

    def _inputs(self, image: Image.Image) -> Any:
        content = [{"type": "image", "image": image}, *([{"type": "text", "text": self.prompt}] if self.prompt else [])]
        return chat_inputs(self.processor, [{"role": "user", "content": content}], may_think=False)

    def _receive(self, task: _Task, output: Any) -> None:
        if output.error is not None:
            self._fail(task, task.explain(output.error))
            return
        tokens, ends = output.generated_tokens, self.model.generation_config.eos_token_id
        has_ended = tokens[-1] in (ends if isinstance(ends, list | tuple) else [ends])
        flags = [flag for flag, applies in ((TOKEN_LIMIT, not has_ended), (LOOP, has_loop(tokens))) if applies]
        text = self.processor.decode(tokens, skip_special_tokens=True).strip()
        self._record(task, Page(task.page, text, len(tokens), flags))

    def _fail(self, task: _Task, message: str) -> None:
        self.report.failure(message)
        self._record(task, Page(task.page, "", 0, [FAILED]))

    def _record(self, task: _Task, page: Page) -> None:
        task.journal.add(page)
        self.report.page(task.journal.source, page)
        if len(task.journal.pages) == task.page_count:
            self._write(task.journal)

    def _write(self, journal: Journal) -> None:
        intended = journal.output
        try:
            journal.write_output()
        except OSError as error:  # its pages stay in the journal
            self.report.failure(f"Cannot write {journal.folder / journal.output}: {error.strerror}.")
            return
        if journal.output != intended:
            self.report.say(f"Kept your {journal.folder / intended}, and wrote {journal.folder / journal.output}")
        if journal.is_finished:
            self.report.document()
