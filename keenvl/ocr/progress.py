"""What a run tells its user, all of it on stderr."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.text import Text

from keenvl.ocr.output import FAILED, Page

LOG_SECONDS = 30  # between progress lines where they cannot be redrawn


class Report:
    """Counts from any thread."""

    def __init__(self, rank: int | None = None) -> None:
        self.documents = self.written = self.pages = self.flagged = self.failures = 0
        self._prefix = "" if rank is None else f"[rank {rank}] "
        self._console = Console(stderr=True, soft_wrap=True)
        self._redraws = rank is None and self._console.is_terminal
        self._started = self._logged = time.perf_counter()
        self._lock = threading.Lock()

    def say(self, message: str) -> None:
        line = " ".join(message.splitlines()).encode(errors="backslashreplace").decode()  # as a file's name may need
        self._console.print(Text(self._prefix + line))

    def failure(self, message: str) -> None:
        with self._lock:
            self.failures += 1
        self.say(f"keenvl: {message}")

    def page(self, source: Path, page: Page) -> None:
        if FAILED in page.flags:
            return
        with self._lock:
            self.pages += 1
            self.flagged += bool(page.flags)
        if page.flags:
            self.say(f"Check page {page.page} of {source}: {', '.join(page.flags)}")
        if not self._redraws and time.perf_counter() - self._logged > LOG_SECONDS:
            self._logged = time.perf_counter()
            self.say(self._progress())

    def document(self) -> None:
        with self._lock:
            self.written += 1

    def _progress(self) -> str:
        rate = self.pages / (time.perf_counter() - self._started)
        return (
            f"{self.written}/{self.documents} documents, {self.pages} pages, {rate:.3g} pages/s, "
            f"{self.flagged} flagged, {self.failures} failed"
        )

    @contextmanager
    def showing_progress(self, documents: int) -> Iterator[None]:
        self.documents, self._started = documents, time.perf_counter()
        if self._redraws:
            with Live(console=self._console, get_renderable=self._progress, transient=True):
                yield
        else:
            yield
        self.say(self._progress())
