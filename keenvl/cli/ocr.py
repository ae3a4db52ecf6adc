"""The options of `keenvl ocr`, and one rank's part in a run."""

import hashlib
import json
import os
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from keenvl.cli.options import Adapter, GpuMemory, Quantize
from keenvl.ocr.output import Format

DEFAULT_MODEL = "lightonai/LightOnOCR-2-1B"
GENERAL_PROMPT = "Transcribe all the text on this page as Markdown."
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "chat_template.*", "tokenizer.*")
_ADAPTER_FILES = (*_MODEL_FILES, "adapter_model.bin")


def _identity(role: str, name: str, patterns: tuple[str, ...]) -> dict[str, str]:
    """A folder is known by its files too, since training saves new weights under the old path."""
    if not (folder := Path(name)).is_dir():
        return {role: name}
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    facts = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.name[0] != ".")
    return {role: str(folder.resolve()), f"{role}_files": hashlib.sha256(json.dumps(facts).encode()).hexdigest()}


def _wait_for_other_ranks() -> None:
    """torchrun kills every rank as soon as one exits with an error."""
    import torch.distributed

    torch.distributed.init_process_group("gloo", timeout=timedelta(days=20))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def ocr(
    paths: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="PDFs, pictures and folders of them.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets one file for each document, and the progress.")],
    model: Annotated[
        str | None, typer.Option(metavar="ID_OR_FOLDER", help=f"An image-text model. By default {DEFAULT_MODEL}.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest text of a page, in tokens.")] = 4096,
    format: Annotated[Format, typer.Option(help="jsonl has one line for each page.")] = "markdown",
    prompt: Annotated[
        str | None, typer.Option(help=f'Sent with each page. By default none for LightOnOCR, else "{GENERAL_PROMPT}"')
    ] = None,
    quantize: Quantize = None,
    gpu_memory: GpuMemory = None,
    adapter: Adapter = None,
) -> None:
    """Turn documents into Markdown. Run the same command again to resume."""
    import torch.distributed

    from keenvl.loading import Choice
    from keenvl.ocr.inputs import Inputs
    from keenvl.ocr.journal import open_journals
    from keenvl.ocr.reading import Reader
    from keenvl.ocr.report import Report
    from keenvl.processing.lightonocr import LightOnOCRProcessor

    rank, ranks = 0, 1
    if torch.distributed.is_torchelastic_launched():
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"--out takes a folder, and {out} is a file.")
    inputs = Inputs.find(paths)
    if not inputs.documents:
        raise ValueError(" ".join(inputs.problems) or f"There is no PDF or picture in {', '.join(map(str, paths))}.")

    choice = Choice.of(model, adapter, default=lambda: DEFAULT_MODEL)
    processor = choice.load_processor()
    if prompt is None:
        prompt = "" if isinstance(processor, LightOnOCRProcessor) else GENERAL_PROMPT
    settings = {**_identity("model", choice.name, _MODEL_FILES), "prompt": prompt, "max_new_tokens": max_new_tokens}
    if choice.adapter is not None:
        settings |= _identity("adapter", choice.adapter, _ADAPTER_FILES)
    if quantize is not None:
        settings["quantize"] = quantize
    # Shared out before the finished ones are dropped: ranks start at different times, and see different progress.
    journals = open_journals(inputs.documents, out, format, settings)[rank::ranks]
    unfinished = [journal for journal in journals if not journal.is_finished]

    report = Report(rank if ranks > 1 else None)
    if rank == 0:
        for problem in inputs.problems:
            report.failure(problem)
        if inputs.skipped:
            report.say(f"Files skipped as neither PDFs nor pictures: {inputs.skipped}")
    if len(unfinished) < len(journals):
        report.say(f"Documents finished earlier: {len(journals) - len(unfinished)}")
    if unfinished:
        loaded = choice.load_model(quantize, gpu_memory)
        reader = Reader(loaded, processor, prompt, max_new_tokens, report, gpu_memory)
        with report.showing_progress(len(unfinished)):
            reader.read(unfinished)
    if ranks > 1:
        _wait_for_other_ranks()
    if report.failures:
        raise typer.Exit(1)
