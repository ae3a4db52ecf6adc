"""`keenvl export-gguf`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from .. import export


def export_gguf(
    model: Annotated[str, typer.Argument(help="A checkpoint's folder, or its name on the Hugging Face Hub.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write into. No file in it is replaced.")],
    type: Annotated[export.ExportType, typer.Option(help="How matrices are stored.")] = "f16",
    adapter: Annotated[str | None, typer.Option(metavar="DIR", help="A PEFT LoRA adapter to merge.")] = None,
    text_only: Annotated[bool, typer.Option("--text-only", help="Leave out the vision and audio towers.")] = False,
    verify: Annotated[bool, typer.Option("--verify", help="Compare llama.cpp's results with transformers'.")] = False,
) -> None:
    """Export a model to GGUF for llama.cpp, with its towers, tokenizer and chat template."""
    present = set(out.expanduser().glob("*.gguf"))
    # `kill` and job schedulers then act as Ctrl-C does, after which the partial files are removed.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        result = export.export_gguf(model, out, type=type, adapter=adapter, text_only=text_only, verify=verify)
    finally:
        signal.signal(signal.SIGTERM, previous)
    for path in filter(None, (result.model, result.mmproj)):
        typer.echo(f"{'Kept' if path in present else 'Wrote'} {path} ({path.stat().st_size / 1e6:,.1f} MB)")
    for note in result.notes:
        typer.echo(f"Note: {note}")
    if result.verification:
        typer.echo(_describe(result.verification))
    typer.echo(f"\nRun it with:\n  {result.command}")


def _describe(check: export.Verification) -> str:
    measured = "embedding" if check.kl_divergence is None else "log-probability"
    rows = {
        f"largest {measured} difference": f"{check.distance:.2g}",
        "mean KL divergence": None if check.kl_divergence is None else f"{check.kl_divergence:.2g}",
        "tokens": "the same" if check.same_tokens else "DIFFERENT",
        "mmproj": {True: "loads", False: "REFUSED by this llama.cpp", None: None}[check.mmproj_loads],
    }
    lines = [f"  {label}: {value}" for label, value in rows.items() if value]
    return "\n".join(["\nllama.cpp against transformers in float32, on a sample text:", *lines])
