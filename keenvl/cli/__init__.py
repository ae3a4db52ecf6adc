"""The `keenvl` command."""

import sys

import torch
import typer
from huggingface_hub.errors import StrictDataclassError

from keenvl.cli.bundle import bundle
from keenvl.cli.converse import ask, chat
from keenvl.cli.export_gguf import export_gguf
from keenvl.cli.ocr import ocr
from keenvl.cli.plan import plan
from keenvl.cli.serve import serve

app = typer.Typer(
    help="Vision-language models from the command line.", add_completion=False, pretty_exceptions_enable=False
)
for command in (ask, chat, ocr, serve, plan, bundle, export_gguf):
    app.command()(command)


def main() -> None:
    try:
        # Left to itself, typer draws a box of several lines around a usage error.
        sys.exit(app(None if sys.argv[1:] else ["--help"], standalone_mode=False) or 0)
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
    except typer.Abort as error:  # typer's name for an EOFError
        message, status = f"A file or the input ended too soon. {error.__cause__}", 1
    except (ValueError, OSError, ImportError, StrictDataclassError, torch.OutOfMemoryError) as error:
        message, status = str(error), 1
    typer.echo(f"keenvl: {' '.join(message.split())}", err=True)
    sys.exit(status)
