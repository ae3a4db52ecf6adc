"""Copying a checkpoint into a bundle."""

import filecmp
import pickle
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.utils import CHAT_TEMPLATE_DIR, list_repo_templates

from keenvl.bundling import add_code, has_code
from keenvl.loading import load_config
from keenvl.modeling.checkpoint.reading import open_tensors
from keenvl.saving import HIDDEN_PREFIX, replacing, tidy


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


def _contents(folder: Path) -> list[str]:
    """Less what a failed run leaves behind."""
    names = sorted(entry.name for entry in folder.glob("*") if not entry.name.startswith(HIDDEN_PREFIX))
    return [name for name in names if name != CHAT_TEMPLATE_DIR or any((folder / name).iterdir())]


def _are_alike(left: Path, right: Path) -> bool:
    if left.is_dir() and right.is_dir():
        names = _contents(left)
        return names == _contents(right) and all(_are_alike(left / name, right / name) for name in names)
    return filecmp.cmp(left, right, shallow=False)


def _require_empty(folder: Path) -> None:
    if found := _contents(folder):
        raise FileExistsError(f"{folder} is not empty: it holds {found[0]}.")


def copy_with_code(source: str, target: Path) -> None:
    load_config(source)
    tidy(target)
    if not has_code(target):  # It may be this very bundle, from a run that was stopped just before its end.
        _require_empty(target)
    folder = Path(source) if Path(source).is_dir() else _download(source)
    _check_weights(folder)
    files = filter(Path.is_file, [*map(folder.joinpath, _contents(folder)), *folder.glob(f"{CHAT_TEMPLATE_DIR}/*")])
    with replacing(target) as change:
        for file in files:
            (copied := change.staging / file.relative_to(folder)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copied)
        add_code(change, asked=True)
        if not _are_alike(change.staging, target):
            _require_empty(target)
