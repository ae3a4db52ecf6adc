"""Each document's progress on disk, from which a run resumes. docs/ocr.md describes the format.

Every later release must open these files: a change that this code would misread needs a new VERSION.
"""

import hashlib
import itertools
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import filelock

from keenvl.ocr.output import FAILED, SUFFIXES, Format, Page, render

VERSION = 1
FOLDER = ".keenvl-ocr"
NAME_BYTES = 255  # the most that common file systems take


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _names(stem: Path, source: Path, format: Format) -> Iterator[str]:
    """Names for an output, best first. All but the first are this document's alone, whichever rank asks."""
    tag = f"-{_digest(str(source))[:12]}"
    for mark in itertools.chain(["", tag], (f"{tag}-{number}" for number in itertools.count(2))):
        name, ending = re.sub(rf"{tag}(-\d+)?$", "", stem.name), mark + SUFFIXES[format]
        while len(os.fsencode(name + ending)) > NAME_BYTES:
            name = name[:-1]
        yield stem.with_name(name + ending).as_posix()


def _lines(records: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _read(path: Path) -> list[dict[str, Any]]:
    """The header, and the records up to one that a crash cut short."""
    records = []
    for line in path.read_bytes().splitlines():
        try:
            records.append(json.loads(line))
        except ValueError:
            break
    header = records[0] if records and isinstance(records[0], dict) else {}
    if header.get("version", VERSION) != VERSION:
        raise ValueError(f"{path} has version {header['version']}, and this keenvl reads {VERSION}. Upgrade keenvl.")
    if not header.keys() >= {"version", "source", "format", "output", "written", "made_from"}:
        raise ValueError(f"{path} is damaged. Delete it, and its document will be read again.")
    return records


@dataclass(eq=False)
class Journal:
    folder: Path
    source: Path
    format: Format
    output: str  # within `folder`
    made_from: dict[str, Any]  # all that the text depends on
    pages: dict[int, Page] = field(default_factory=dict)
    is_finished: bool = False
    notes: dict[str, list[str]] = field(default_factory=dict)  # of the output's pages, since Markdown has none
    error: str | None = None  # why this run wrote no output
    _written: list[str] = field(default_factory=list)  # hashes by which a file at `output` is known to be ours
    _is_started: bool = False

    @property
    def _path(self) -> Path:
        return self.folder / FOLDER / f"{_digest(f'{self.format}:{self.source}')[:32]}.jsonl"

    @property
    def _header(self) -> dict[str, Any]:
        place = {"source": str(self.source), "format": self.format, "output": self.output}
        notes = {"notes": self.notes} if self.notes else {}
        return {"version": VERSION, **place, "written": self._written, "made_from": self.made_from, **notes}

    def resume(self, records: list[dict[str, Any]]) -> None:
        header, *entries = records
        self._written, self.notes = header["written"], header.get("notes", {})
        if self.made_from.get("pages") not in (None, header["made_from"].get("pages")):
            self._written = []  # the output has pages that this run will not read, so it is kept
        if header["made_from"] == self.made_from:
            self.is_finished = any("finished" in entry for entry in entries) and (self.folder / self.output).is_file()
            pages = [Page.from_record(entry) for entry in entries if "page" in entry]
            self.pages = {page.page: page for page in pages}

    def add(self, page: Page) -> None:
        """A page fails if its figures cannot be saved. A failed page is not stored, so the next run tries it again."""
        try:
            for link, png in page.figures.items():
                self._replace((self.folder / self.output).parent / link, png)
        except OSError as error:
            note = f"Cannot save a figure of page {page.page} of {self.source}: {error.filename}: {error.strerror}."
            page = replace(page, flags=[*page.flags, FAILED], notes=[*page.notes, note])
        if FAILED not in page.flags:
            if not self._is_started:
                self._store()
            with self._path.open("ab") as file:
                file.write(_lines([page.to_record()]))
        self.pages[page.page] = replace(page, figures={})

    def write_output(self) -> None:
        """Unless every page failed. The text then leaves the journal, unless some did."""
        pages = [page for _, page in sorted(self.pages.items())]
        failures = sum(FAILED in page.flags for page in pages)
        try:
            if failures < len(pages):
                self.notes = {str(page.page): page.notes for page in pages if page.notes}
                self._publish(render(self.source, pages, self.format))
            else:
                self.error = " ".join(pages[0].notes)
        finally:
            self.pages = {}
        if not failures:
            self._replace(self._path, _lines([self._header, {"finished": True}]))
            self.is_finished = True

    def _publish(self, text: str) -> None:
        """Replace only a file that we wrote. Beside any other, take a new name."""
        target = self.folder / self.output
        present = [hashlib.sha256(target.read_bytes()).hexdigest()] if target.is_file() else []
        if os.path.lexists(target) and set(present).isdisjoint(self._written):
            names = itertools.islice(_names(Path(self.output).with_suffix(""), self.source, self.format), 1, None)
            self.output, present = next(name for name in names if not os.path.lexists(self.folder / name)), []
        content = text.encode(errors="backslashreplace")  # a file's name need not be valid Unicode
        # Both hashes are stored first, so that whichever file a kill leaves there is known as ours.
        self._written = [*present, hashlib.sha256(content).hexdigest()]
        self._store()
        self._replace(self.folder / self.output, content)
        del self._written[:-1]

    def _store(self) -> None:
        """Afresh, which drops a torn last line, or the pages of other settings."""
        kept = [page.to_record() for page in self.pages.values() if FAILED not in page.flags]
        self._replace(self._path, _lines([self._header, *kept]))
        self._is_started = True

    def _replace(self, target: Path, content: bytes) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{self._path.stem}.partial")  # beside it, since a link may lead to another disk
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however it ends."""
    (folder / FOLDER).mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / FOLDER / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(f"Another run is writing to {folder}. Wait for it, or choose another --out.") from None
    with held:
        yield


def open_journals(
    documents: Mapping[Path, Path], folder: Path, format: Format, settings: Mapping[str, Any]
) -> list[Journal]:
    """Give each document its output's name and its progress. A name, once used, stays with its document."""
    (folder / FOLDER).mkdir(parents=True, exist_ok=True)
    files = (folder / FOLDER).glob("[0-9a-f]" * 32 + ".jsonl")  # not the sidecars and copies that other programs leave
    stored = {(found[0]["source"], found[0]["format"]): found for found in map(_read, files)}
    taken = {records[0]["output"].casefold() for records in stored.values()}  # some file systems ignore case

    def is_file(name: Path) -> bool:
        return name.as_posix().casefold() in taken or (os.path.lexists(folder / name) and not (folder / name).is_dir())

    def free_folder(wanted: Path) -> Path:
        found = Path()
        for part in wanted.parts:
            while is_file(found / part):
                part += "_"
            found /= part
        return found

    places = {source: free_folder(relative.parent) / relative.name for source, relative in documents.items()}
    paths = [*places.values(), *(Path(records[0]["output"]) for records in stored.values())]
    taken |= {parent.as_posix().casefold() for path in paths for parent in path.parents}

    def new_name(source: Path) -> str:
        names = _names(places[source].with_suffix(""), source, format)
        name = next(name for name in names if name.casefold() not in taken and not os.path.lexists(folder / name))
        taken.add(name.casefold())
        return name

    journals = []
    for source in documents:
        records, status = stored.get((str(source), format)), source.stat()
        name = records[0]["output"] if records else new_name(source)
        made_from = {"size": status.st_size, "modified_ns": status.st_mtime_ns, **settings}
        if not source.is_file():  # nothing says whether a pipe holds what it held
            made_from["modified_ns"] = time.time_ns()
        journals.append(Journal(folder, source, format, name, made_from))
        if records:
            journals[-1].resume(records)
    return journals
