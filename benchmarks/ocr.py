"""Measure `keenvl ocr`, and print one JSON line a figure.

    python -m benchmarks.ocr speed                          # 256 pages through the lightonocr-1b shape
    python -m benchmarks.ocr speed --pages 2 --layers 1 --new-tokens 3 5    # a dry run, on a CPU too
    python -m benchmarks.ocr speed --text                   # born-digital pages, without drafts and then with
    python -m benchmarks.ocr resume                         # SmolVLM's real weights, killed midway and resumed

`speed` times the command's whole path, from the PDF to the output file, but not the loading of the model. One page
goes first, to fill an empty Triton cache, and is reported apart. Random weights never end a page, so each gets a length
from 300 to 1,100 tokens. Nor can they follow a page's text. So with `--text` that is read and tokenized, and then
gives way to a simulated one, as in `benchmarks.drafts`.
"""

import argparse
import ctypes
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pypdfium2
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import GenerationConfig

from benchmarks.drafts import HOT, kept_a_step, spoilt
from benchmarks.generate import peak_gib
from benchmarks.workloads import build
from keenvl.cli.options import SMALL_MODEL
from keenvl.engine.request import Request, Result, Token
from keenvl.ocr.journal import FOLDER, open_journals
from keenvl.ocr.options import Options
from keenvl.ocr.progress import Progress
from keenvl.ocr.reading import Reader, _Task
from keenvl.ocr.recipes import Recipe
from keenvl.ocr.run import read_into
from keenvl.processing.lightonocr import LightOnOCRProcessor
from tests.support.processor_files import write_processor_files

A4_AT_200_DPI = 1654, 2339
SENTENCES = ["The harbour opens at seven.", "Twelve crates arrived on Monday.", "The total due is 81.50 euros."]


def scan(texts: list[str], font_size: int) -> bytes:
    """A PDF with one JPEG for each page, as a scanner writes."""
    pages = [Image.new("RGB", A4_AT_200_DPI, "white") for _ in texts]
    for page, text in zip(pages, texts, strict=True):
        ImageDraw.Draw(page).multiline_text((120, 140), text, "black", ImageFont.load_default(font_size), spacing=14)
    pages[0].save(file := io.BytesIO(), "PDF", save_all=True, append_images=pages[1:], resolution=200)
    return file.getvalue()


def typeset(lines: list[str]) -> pypdfium2.PdfDocument:
    """An A4 page with these lines as text."""
    page = (document := pypdfium2.PdfDocument.new()).new_page(595, 842)
    for number, line in enumerate(lines):
        text = pypdfium2.raw.FPDFPageObj_NewTextObj(document, b"Helvetica", 10)
        letters = ctypes.create_string_buffer(f"{line}\0".encode("utf-16-le"))
        pypdfium2.raw.FPDFText_SetText(text, ctypes.cast(letters, pypdfium2.raw.FPDF_WIDESTRING))
        pypdfium2.raw.FPDFPageObj_Transform(text, 1, 0, 0, 1, 50, 790 - 15 * number)
        pypdfium2.raw.FPDFPage_InsertObject(page, text)
    page.gen_content()
    return document


def add_mark(page: pypdfium2.PdfPage, number: int) -> None:
    """A speck in a place of its own, so that no page is served from another's cache."""
    speck = pypdfium2.raw.FPDFPageObj_CreateNewRect(20 + 4 * (number % 128), 10 + 4 * (number // 128), 3, 3)
    pypdfium2.raw.FPDFPath_SetDrawMode(speck, pypdfium2.raw.FPDF_FILLMODE_WINDING, False)
    pypdfium2.raw.FPDFPageObj_SetFillColor(speck, 0, 0, 0, 255)
    pypdfium2.raw.FPDFPage_InsertObject(page, speck)
    page.gen_content()


class EndAt:
    """A stopping rule that the engine cannot plan for, as it cannot for a page's end token."""

    def __init__(self, lengths: list[int]) -> None:
        self._lengths, self._receive = lengths, Request.receive

    def __enter__(self) -> None:
        def receive(request: Request, *choice: Any) -> Token:
            token, result = self._receive(request, *choice), request.result
            assert result.cached_tokens < 100, "a page came from the cache"
            is_last = len(result.generated_tokens) == self._lengths[int(result.request_id.removeprefix("req_"))]
            return token._replace(finish_reason="stop") if is_last else token

        Request.receive = receive

    def __exit__(self, *unused: object) -> None:
        Request.receive = self._receive


class Quiet(Progress):
    def say(self, message: str) -> None:
        """Every page would be flagged for reaching its length."""


@dataclass
class Simulating(Reader):
    """Keeps each page's result, and drafts from a spoilt copy of an `earlier` one."""

    earlier: dict[int, Result] = field(default_factory=dict)
    share: float = 0
    results: dict[int, Result] = field(default_factory=dict)

    def _draft(self, task: _Task) -> dict[str, list[int]]:
        if not (found := super()._draft(task)) or task.page not in self.earlier:
            return found
        assert found["draft"], "the page has no text"
        return {"draft": spoilt(self.earlier[task.page].generated_tokens, self.share, task.page)}

    def _receive(self, task: _Task, output: Any) -> Any:
        self.results[task.page] = output
        return super()._receive(task, output)


def speed(folder: Path, arguments: argparse.Namespace) -> None:
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    model = build("lightonocr-1b", device, arguments.layers, dtype)
    model.kv_cache_dtype = arguments.kv_cache_dtype
    model.generation_config = GenerationConfig(**HOT if arguments.text else HOT | {"temperature": 0.2})
    (folder / "processor").mkdir()
    model.config.image_token_id = write_processor_files("lightonocr", folder / "processor")["image_token_id"]
    processor = LightOnOCRProcessor.from_pretrained(folder / "processor", size={"longest_edge": Recipe.longest_edge})

    lines = [" ".join(SENTENCES)] * 48
    one_page = typeset(lines) if arguments.text else pypdfium2.PdfDocument(scan(["\n".join(lines)], 30))
    recipe, results = Options().recipe(model.config, processor), {}

    def read(name: str, lengths: list[int], drafts: bool = False) -> dict[str, Any]:
        reader = Simulating(model, processor, Options(drafts=drafts), recipe, None, dict(results), arguments.spoil)
        document = pypdfium2.PdfDocument.new()
        for number in range(len(lengths)):
            document.import_pages(one_page)
            add_mark(document[number], number + len(lengths))
        document.save(source := folder / f"{name}.pdf")

        start = time.perf_counter()
        journals = open_journals({source: Path(source.name)}, folder, "jsonl", {})
        with EndAt(lengths):
            read_into(journals, reader, Quiet())
        seconds = time.perf_counter() - start
        pages = [json.loads(line) for line in (folder / f"{name}.jsonl").read_bytes().splitlines()]
        assert [page["tokens"] for page in pages] == lengths
        results.update(reader.results)
        line = {"run": name, "pages": len(pages), "new_tokens": sum(lengths), "seconds": round(seconds, 2)}
        line |= {"pages_per_s": round(len(pages) / seconds, 2), "backends": model.backends_used()}
        return line | peak_gib() | {"kept_a_step": round(kept_a_step(list(reader.results.values())), 2)}

    print(json.dumps(read("first call", [2], drafts=True)), flush=True)
    spread = np.linspace(*arguments.new_tokens, arguments.pages).round().astype(int)
    lengths = np.random.default_rng(0).permutation(spread).tolist()
    print(json.dumps(read("no drafts", lengths)), flush=True)
    if arguments.text:
        print(json.dumps(read("simulated drafts", lengths, drafts=True)), flush=True)


def resume(folder: Path, arguments: argparse.Namespace) -> None:
    (folder / "notes.pdf").write_bytes(scan(SENTENCES, 80))

    def start(out: str) -> subprocess.Popen[bytes]:
        options = ["--out", folder / out, "--model", arguments.model, "--max-new-tokens", "64"]
        return subprocess.Popen([sys.executable, "-m", "keenvl.cli", "ocr", folder / "notes.pdf", *options])

    def stored_pages() -> int:
        return sum(file.read_text().count('{"page"') for file in folder.glob(f"killed/{FOLDER}/*.jsonl"))

    assert start("unbroken").wait() == 0
    run = start("killed")
    while not stored_pages() and run.poll() is None:
        time.sleep(0.002)
    run.kill()
    run.wait()
    before_kill = stored_pages()
    assert 0 < before_kill < len(SENTENCES), "the kill did not come midway"
    assert start("killed").wait() == 0

    unbroken, resumed = ((folder / out / "notes.md").read_text(encoding="utf-8") for out in ("unbroken", "killed"))
    found = sum(sentence in unbroken for sentence in SENTENCES)
    line = {"pages_before_kill": before_kill, "same_output": resumed == unbroken, "sentences_read_exactly": found}
    print(json.dumps(line | {"text": unbroken}))
    assert resumed == unbroken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (timing := commands.add_parser("speed")).set_defaults(run=speed)
    timing.add_argument("--pages", type=int, default=256)
    timing.add_argument("--new-tokens", type=int, nargs=2, default=[300, 1100], metavar=("LEAST", "MOST"))
    timing.add_argument("--text", action="store_true", help="pages of text in place of scans")
    timing.add_argument("--spoil", type=float, default=0.13, help="the share of a simulated text that is wrong")
    timing.add_argument("--kv-cache-dtype", choices=["auto", "int8"], default="auto")
    timing.add_argument("--layers", type=int, help="cut the decoder and the tower to this depth")
    (killing := commands.add_parser("resume")).set_defaults(run=resume)
    killing.add_argument("--model", default=SMALL_MODEL)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.run(Path(folder), arguments)


if __name__ == "__main__":
    main()
