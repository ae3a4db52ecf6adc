"""The options of `keenvl ocr`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from keenvl.cli.options import Adapter, GpuMemory, KvCacheDtype, Quantize
from keenvl.ocr.output import Format


def ocr(
    paths: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="PDFs, pictures and folders of them.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets one file for each document, and the progress.")],
    model: Annotated[
        str | None, typer.Option(metavar="ID_OR_FOLDER", help="An image-text model. By default LightOnOCR 2.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest text of a page, in tokens.")] = 4096,
    format: Annotated[Format, typer.Option(help="jsonl has one line for each page.")] = "markdown",
    prompt: Annotated[str | None, typer.Option(help="Sent with each page, in place of the model's own.")] = None,
    pages: Annotated[str | None, typer.Option(metavar="1-5,9", help="Read only these of each document.")] = None,
    dpi: Annotated[float | None, typer.Option(help="Render PDFs at this resolution, not the model's own.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Keep the model's own markup, such as DocTags.")] = False,
    figures: Annotated[bool, typer.Option("--figures", help="Save the pictures on each page, and link them.")] = False,
    drafts: Annotated[bool, typer.Option(help="Guess tokens from a PDF's own text. Only the speed changes.")] = True,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write each page beside its text.")
    ] = None,
    quantize: Quantize = None,
    kv_cache_dtype: KvCacheDtype = None,
    gpu_memory: GpuMemory = None,
    adapter: Adapter = None,
) -> None:
    """Turn documents into Markdown. Run the same command again to resume."""
    from keenvl.loading import NamedModel
    from keenvl.ocr.options import DEFAULT_MODEL, Options
    from keenvl.ocr.run import find_inputs, run
    from keenvl.processing.media.limits import UndrawnWarning

    options = Options(prompt, max_new_tokens, pages, dpi, raw, figures, drafts)
    inputs = find_inputs(paths, out, report)
    named = NamedModel.of(model, adapter, lambda: DEFAULT_MODEL, kv_cache_dtype)
    with warnings.catch_warnings(action="ignore", category=UndrawnWarning):  # the page's flag says it
        if not run(inputs, out, format, report, options, named, quantize, gpu_memory):
            raise typer.Exit(1)
