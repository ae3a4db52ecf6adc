"""`keenvl bundle`."""

import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from huggingface_hub import snapshot_download

from keenvl.bundling import bundle_after_saving
from keenvl.cli.loading import load_config


def bundle(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint's folder, or its name on the Hub.")],
    target: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
) -> None:
    """Copy a checkpoint and add keenvl's code, for trust_remote_code=True where keenvl is not installed."""
    load_config(source)
    if target.exists() and any(target.iterdir()):
        raise FileExistsError(f"{target} is not empty.")
    folder = Path(source if Path(source).is_dir() else snapshot_download(source, ignore_patterns="*/*"))
    target.resolve().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.resolve().parent, prefix=".bundling-") as staging:
        copy = Path(staging, "bundle")
        copy.mkdir()
        for file in filter(Path.is_file, folder.iterdir()):
            shutil.copyfile(file, copy / file.name)
        bundle_after_saving(copy, asked=True)
        copy.replace(target.resolve())
    typer.echo(f"Wrote {target}")
