"""Replacing some of a folder's files in one step, so that a reader finds all the old ones or all the new.

A rename moves one file, and a checkpoint has many. So while they change, each name is a link through one more link:

    config.json -> WORK/current/config.json        WORK/current -> old, and then -> new

`old` holds hard links to the files as they were, and `new` holds what was written. Turning `current` is the one step.
Afterwards, or after a failure, the files on the side that it points to take their links' places.
"""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

HIDDEN_PREFIX = ".saving-"
WORK = f"{HIDDEN_PREFIX}keenvl"
_UNSUPPORTED = {errno.EACCES, errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM}
_NEEDED_TO_LOAD = ("config.json", "adapter_config.json", "tokenizer.json")


@dataclass
class Replacement:
    """Write the new files into `staging`, under the names that they are to have in `target`."""

    target: Path
    staging: Path
    written: list[str] = field(default_factory=list)  # filled in at the end
    _superseded: set[Path] = field(default_factory=set)

    def supersede(self, matches: Callable[[str], object]) -> None:
        """The target's files with such a name go, unless they are written anew."""
        self._superseded |= {Path(file.name) for file in self.target.iterdir() if matches(file.name) and file.is_file()}

    def latest(self, name: str) -> Path:
        """Where to read the file that will have this name."""
        return self.staging / name if (self.staging / name).exists() else self.target / name

    def push_to_hub(self, options: Mapping[str, Any]) -> None:
        """Upload what was written. `options` are the keyword arguments of a `save_pretrained`."""
        hub = HfApi(token=options.get("token"))
        repo = hub.create_repo(options.get("repo_id", self.target.name), private=options.get("private"), exist_ok=True)
        commit = {key: options[key] for key in ("commit_message", "create_pr") if key in options}
        hub.upload_folder(repo_id=repo.repo_id, folder_path=self.target, allow_patterns=self.written, **commit)


_current: ContextVar[Replacement | None] = ContextVar("replacement", default=None)


@contextlib.contextmanager
def replacing(folder: str | os.PathLike) -> Iterator[Replacement]:
    """What the block writes takes effect when it ends. The folder itself stays, and so do its other files.

    A save into the `staging` of an enclosing block becomes part of that replacement.
    """
    target = Path(folder).absolute()
    if (outer := _current.get()) is not None and outer.staging == target:
        yield outer
        return
    target.mkdir(parents=True, exist_ok=True)
    with _locked(target):
        try:
            _settle(target)  # what a killed process left
            change = Replacement(target, target / WORK / "new")
            change.staging.mkdir(parents=True)
            token = _current.set(change)
            try:
                yield change
            finally:
                _current.reset(token)
            _commit(change)
            _settle(target)
        except BaseException:
            _settle(target)
            raise


def tidy(folder: Path) -> None:
    """Finish or undo a replacement whose process was killed."""
    if (folder / WORK).exists():
        with _locked(folder):
            _settle(folder)


@contextlib.contextmanager
def _locked(target: Path) -> Iterator[None]:
    """Savers take turns, as when every rank saves the processor. The system frees a killed process's lock."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    path = target / f"{WORK}.lock"
    while True:
        with path.open("a") as file:
            with _if_supported():
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                is_current = os.path.samestat(os.fstat(file.fileno()), path.stat())
            except FileNotFoundError:  # the saver before us has deleted it
                is_current = False
            if is_current:
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _files(side: Path) -> list[Path]:
    return [file.relative_to(side) for file in side.rglob("*") if file.is_file()]


def _is_ours(path: Path) -> bool:
    return path.is_symlink() and WORK in path.readlink().parts


def _in_loading_order(names: Iterable[Path]) -> list[Path]:
    """Files that come in this order, and go in the reverse, never load as a part of the whole."""
    return sorted(names, key=lambda name: (str(name) in _NEEDED_TO_LOAD, name))


def _commit(change: Replacement) -> None:
    target, work = change.target, change.target / WORK
    written = _files(change.staging)
    change.written = sorted(name.as_posix() for name in written)
    names = _in_loading_order({*written, *change._superseded})
    for name in names:
        if (target / name).is_dir():
            raise IsADirectoryError(f"Cannot write {target / name}: there is a folder of that name.")
        (target / name).parent.mkdir(parents=True, exist_ok=True)
    present = [name for name in names if (target / name).exists()]
    if present:  # A network file system may report a full disk no sooner than this.
        for name in written:
            with (change.staging / name).open("rb+") as file, _if_supported():
                os.fsync(file.fileno())

    if _link_old_side(target, present):
        for name in names:
            _point(target / name, work / "current" / name, work)
        _point(work / "current", change.staging, work)
    else:  # The folder does not load until it has been settled.
        for name in reversed(present):
            (work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).replace(work / "old" / name)
        change.staging.replace(work / "current")


def _link_old_side(target: Path, names: list[Path]) -> bool:
    """Whether the file system has links of both kinds. If not, nothing is left of the attempt."""
    old = target / WORK / "old"
    old.mkdir()
    if sys.platform != "win32":  # where a link to a folder cannot be replaced in one step
        with _if_supported():
            for name in names:
                (old / name).parent.mkdir(parents=True, exist_ok=True)
                if (target / name).is_symlink():  # as in the Hub's cache
                    (old / name).symlink_to((target / name).resolve())
                else:
                    (old / name).hardlink_to(target / name)
            (target / WORK / "current").symlink_to(old.name)
            return True
    shutil.rmtree(old)
    return False


def _point(link: Path, at: Path, work: Path) -> None:
    """The link is relative, so that the folder can be moved."""
    inside_work = work.resolve() / at.relative_to(work)
    (work / "link").symlink_to(os.path.relpath(inside_work, link.parent.resolve()))
    (work / "link").replace(link)


def _settle(target: Path) -> None:
    """Put the current side's files in place and clear up. This may be cut short at any point, and run again."""
    work = target / WORK
    if not work.exists():
        return
    current = work / ("current" if os.path.lexists(work / "current") else "old")
    for name in _in_loading_order(_files(current)):
        # Any other file there is the old one itself, or was written since by someone else.
        if _is_ours(target / name) or not os.path.lexists(target / name):
            (current / name).replace(target / name)
    for name in (*_files(work / "old"), *_files(work / "new")):
        if _is_ours(target / name):  # only the other side has it
            (target / name).unlink()
    if (work / "old").exists():  # first, since without `current` it would count again
        shutil.rmtree(work / "old")
    shutil.rmtree(work)
