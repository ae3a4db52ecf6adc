"""What a run tells its user, all of it on stderr."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from keenvl.ocr.output import FAILED, Page

LOG_SECONDS = 30  # between progress lines where they cannot be redrawn


class Progress:
    def __init__(self, rank: int | None = None) -> None:
        self.documents = self.written = self.pages = self.flagged = self.failures = 0
        self._prefix = "" if rank is None else f"[rank {rank}] "
        self._console = Console(stderr=True, soft_wrap=True)
        self._redraws = rank is None and self._console.is_terminal
        self._started = self._logged = time.perf_counter()

    def say(self, message: str) -> None:
        line = " ".join(message.splitlines()).encode(errors="backslashreplace").decode()  # as a file's name may need
        self._console.print(Text(self._prefix + line))

    def failure(self, message: str) -> None:
        self.failures += 1
        self.say(f"keenvl: {message}")

    def page(self, source: Path, page: Page) -> None:
        if FAILED in page.flags:
            self.failure(" ".join(page.notes))
            return
        self.pages += 1
        if page.flags:
            self.flagged += 1
            self.say(". ".join([f"Check page {page.page} of {source}: {', '.join(page.flags)}", *page.notes]))
        if not self._redraws and time.perf_counter() - self._logged > LOG_SECONDS:
            self._logged = time.perf_counter()
            self.say(self._progress())

    def _progress(self) -> str:
        rate = self.pages / (time.perf_counter() - self._started)
        return (
            f"{self.written}/{self.documents} documents, {self.pages} pages, {rate:.3g} pages/s, "
            f"{self.flagged} flagged, {self.failures} failed"
        )

    @contextmanager
    def showing(self, documents: int) -> Iterator[None]:
        self.documents, self._started = documents, time.perf_counter()
        if self._redraws:
            with Live(console=self._console, get_renderable=self._progress, transient=True):
                yield
        else:
            yield
        self.say(self._progress())
