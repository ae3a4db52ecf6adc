"""`keenvl bundle`."""

from pathlib import Path
from typing import Annotated

import typer


def bundle(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint's folder, or its name on the Hub.")],
    target: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
) -> None:
    """Copy a checkpoint and add keenvl's code, for trust_remote_code=True where keenvl is not installed."""
    from keenvl.cli.copying import copy_with_code

    copy_with_code(source, target)
    typer.echo(f"Wrote {target}")
