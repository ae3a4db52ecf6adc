"""The `keenvl` command."""

import sys

import torch
import typer

from keenvl.cli.bundle import bundle
from keenvl.cli.converse import ask, chat
from keenvl.cli.export_gguf import export_gguf
from keenvl.cli.ocr.command import ocr
from keenvl.cli.plan import plan
from keenvl.cli.serve import serve

app = typer.Typer(
    help="Vision-language models from the command line.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (ask, chat, ocr, serve, plan, bundle, export_gguf):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (ValueError, OSError, ImportError, torch.OutOfMemoryError) as error:
        typer.echo(f"keenvl: {' '.join(str(error).split())}", err=True)
        sys.exit(1)
