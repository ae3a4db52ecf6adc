"""The `keenvl` command.

So that `--help` answers at once, a command's module imports torch and transformers only inside its functions.
"""

import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from keenvl.cli.bundle import bundle
from keenvl.cli.converse import ask, chat
from keenvl.cli.export_gguf import export_gguf
from keenvl.cli.ocr import ocr
from keenvl.cli.plan import plan
from keenvl.cli.serve import serve
from keenvl.version import __version__


class _Command(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        """The app's callback would be too early for `before_command`: it precedes a command's own `--help`."""
        if ctx.obj is not None:
            ctx.obj()
        return super().invoke(ctx)


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (ask, chat, ocr, serve, plan, bundle, export_gguf):
    app.command(cls=_Command)(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"keenvl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Vision-language models from the command line."""


def _is_mistake(error: Exception) -> bool:
    """Whether the user can mend it. Anything else is a bug, and keeps its traceback."""
    import torch
    from huggingface_hub.errors import StrictDataclassError

    return isinstance(error, (ValueError, OSError, ImportError, StrictDataclassError, torch.OutOfMemoryError))


def main(before_command: Callable[[], object] | None = None) -> None:
    """`before_command` is called once the arguments have been accepted."""
    try:
        # Left to itself, typer draws a box of several lines around a usage error.
        sys.exit(app(None if sys.argv[1:] else ["--help"], standalone_mode=False, obj=before_command) or 0)
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
    except typer.Abort as error:  # typer's name for an EOFError
        message, status = f"A file or the input ended too soon. {error.__cause__}", 1
    except Exception as error:
        if not _is_mistake(error):
            raise
        message, status = str(error), 1
    typer.echo(f"keenvl: {' '.join(message.split())}", err=True)
    sys.exit(status)
