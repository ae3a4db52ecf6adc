"""One rank's part in reading documents into a folder."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch import distributed

from keenvl.engine.host import take_over_process
from keenvl.loading import NamedModel, stopping_with_its_turn
from keenvl.ocr.inputs import Inputs
from keenvl.ocr.journal import Journal, locked, open_journals
from keenvl.ocr.options import Options
from keenvl.ocr.output import Format
from keenvl.ocr.progress import Progress
from keenvl.ocr.reading import Job, Reader
from keenvl.ocr.recipes import Recipe
from keenvl.ocr.report import may_replace, write_report

_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "chat_template.*", "tokenizer.*")
_ADAPTER_FILES = (*_MODEL_FILES, "adapter_model.bin")


def _identity(role: str, name: str, patterns: tuple[str, ...]) -> dict[str, str]:
    """A folder is known by its files too, since training saves new weights under the old path."""
    if not (folder := Path(name)).is_dir():
        return {role: name}
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    facts = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.name[0] != ".")
    return {role: str(folder.resolve()), f"{role}_files": hashlib.sha256(json.dumps(facts).encode()).hexdigest()}


def _settings(named: NamedModel, quantize: str | None, options: Options, recipe: Recipe) -> dict[str, Any]:
    """All that the text depends on. What is not in use is left out, as it is in older progress."""
    settings: dict[str, Any] = _identity("model", named.name, _MODEL_FILES)
    settings |= {"prompt": recipe.prompt, "max_new_tokens": options.max_new_tokens}
    if named.adapter is not None:
        settings |= _identity("adapter", named.adapter, _ADAPTER_FILES)
    optional = {name: getattr(options, name) for name in ("pages", "dpi", "raw", "figures")}
    optional |= {"quantize": quantize, "kv_cache_dtype": named.kv_cache_dtype, "doctags": recipe.writes_tags}
    return settings | {name: value for name, value in optional.items() if value}


def _write(journal: Journal, progress: Progress) -> None:
    intended = journal.output
    try:
        journal.write_output()
    except OSError as error:  # its pages stay in the journal
        journal.error = f"Cannot write {journal.folder / journal.output}: {error.strerror}."
        progress.failure(journal.error)
        return
    if journal.output != intended:
        progress.say(f"Kept your {journal.folder / intended}, and wrote {journal.folder / journal.output}")
    progress.written += journal.is_finished


def read_into(journals: Sequence[Journal], reader: Reader, progress: Progress) -> None:
    if reader.model.device.type != "cpu":  # or the model's thread would keep the others from feeding it
        take_over_process(reader.model.device)
    journal_of = {Job(journal.source, frozenset(journal.pages)): journal for journal in journals}
    with progress.showing(len(journals)), closing(reader.read(journal_of)) as events:
        for job, page in events:
            if page is not None:
                journal_of[job].add(page)
                progress.page(job.source, journal_of[job].pages[page.page])
            elif job.error is not None:
                journal_of[job].error = job.error
                progress.failure(job.error)
            else:
                _write(journal_of[job], progress)


def find_inputs(paths: Sequence[Path], out: Path, report: Path | None) -> Inputs:
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"--out takes a folder, and {out} is a file.")
    if report is not None and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
        raise ValueError(f"--report takes the name of an .html file to write, and {report} is not one.")
    if report is not None and not may_replace(report):
        raise FileExistsError(f"--report would replace {report}, which is not an earlier report. Choose another name.")
    inputs = Inputs.find(paths)
    if not inputs.documents:
        raise ValueError(" ".join(inputs.problems) or f"There is no PDF or picture in {', '.join(map(str, paths))}.")
    return inputs


def run(
    inputs: Inputs,
    out: Path,
    format: Format,
    report: Path | None,
    options: Options,
    named: NamedModel,
    quantize: str | None,
    gpu_memory: float | None,
) -> bool:
    """Whether everything was read."""
    processor = named.load_processor()
    recipe = options.recipe(named.config, processor)
    settings = _settings(named, quantize, options, recipe)
    rank, ranks = 0, 1
    with ExitStack() as held:
        if distributed.is_torchelastic_launched():
            distributed.init_process_group("gloo", timeout=timedelta(days=20))
            held.callback(distributed.destroy_process_group)
            rank, ranks = distributed.get_rank(), distributed.get_world_size()
        progress = Progress(rank if ranks > 1 else None)
        if rank == 0:
            held.enter_context(locked(out))
            if report is not None:
                report.parent.mkdir(parents=True, exist_ok=True)
            for problem in inputs.problems:
                progress.failure(problem)
            if inputs.skipped:
                progress.say(f"Files skipped as neither PDFs nor pictures: {inputs.skipped}")
        if ranks > 1:
            distributed.barrier()  # nobody writes before the lock is held

        journals = open_journals(inputs.documents, out, format, settings)[rank::ranks]
        unfinished = [journal for journal in journals if not journal.is_finished]
        if len(unfinished) < len(journals):
            progress.say(f"Documents finished earlier: {len(journals) - len(unfinished)}")
        if unfinished:
            model = stopping_with_its_turn(named.load_model(quantize, gpu_memory), processor)
            read_into(unfinished, Reader(model, processor, options, recipe, gpu_memory), progress)

        shares = [journals] * ranks
        if ranks > 1:
            distributed.all_gather_object(shares, journals)
        if rank == 0 and report is not None:
            write_report(report, [shares[at % ranks][at // ranks] for at in range(len(inputs.documents))])
        if ranks > 1:
            distributed.barrier()  # torchrun kills every rank as soon as one exits with an error
    return not progress.failures
