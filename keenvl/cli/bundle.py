"""`keenvl bundle`."""

import pickle
import shutil
from pathlib import Path
from typing import Annotated

import typer
from huggingface_hub import snapshot_download
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.utils import CHAT_TEMPLATE_DIR, list_repo_templates

from keenvl.bundling import bundle_after_saving
from keenvl.cli.loading import load_config
from keenvl.modeling.checkpoint.reading import open_tensors
from keenvl.modeling.checkpoint.writing import staged


def _download(name: str) -> Path:
    """Patterns cannot say "the top level and one folder", so this takes two calls, the second for the same commit."""
    folder = Path(snapshot_download(name, ignore_patterns="*/*"))
    if list_repo_templates(name, local_files_only=False, revision=folder.name):
        snapshot_download(name, revision=folder.name, allow_patterns=f"{CHAT_TEMPLATE_DIR}/*")
    return folder


def _check_weights(folder: Path) -> None:
    """Find and open them as loading does, which reads only their headers."""
    try:
        files, _ = _get_resolved_checkpoint_files(
            folder, variant=None, gguf_file=None, use_safetensors=None, user_agent=None, is_remote_code=False
        )
    except (KeyError, TypeError) as error:
        raise OSError(f"The index of the weights in {folder} is damaged; fetch it again. ({error!r})") from None
    for file in files or ():
        try:
            open_tensors([file], weights_only=True)
        except (RuntimeError, EOFError, pickle.UnpicklingError):  # torch.load's
            raise OSError(f"{file} is cut short or damaged; fetch it again.") from None


def bundle(
    source: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint's folder, or its name on the Hub.")],
    target: Annotated[Path, typer.Argument(metavar="DST", help="A new or empty folder.")],
) -> None:
    """Copy a checkpoint and add keenvl's code, for trust_remote_code=True where keenvl is not installed."""
    load_config(source)
    if target.exists() and (found := next(target.iterdir(), None)):
        raise FileExistsError(f"{target} is not empty: it holds {found.name}.")
    folder = Path(source) if Path(source).is_dir() else _download(source)
    _check_weights(folder)
    files = [file for file in (*folder.iterdir(), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*")) if file.is_file()]
    with staged(target, variant=None) as copy:  # fills the folder and does not replace it: a shell may be in it
        for file in files:
            (copied := copy / file.relative_to(folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copied)
        bundle_after_saving(copy, asked=True)
    typer.echo(f"Wrote {target}")
