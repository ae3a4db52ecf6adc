"""How much a request may ask for, and how many may be in the server. Each is checked before the work that it bounds."""

import asyncio
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fastapi import Request

from keenvl.server.errors import ApiError

MAX_NESTING = 64
MAX_VALUES = 1_000_000  # in a body. Parsed, each takes up to 200 bytes
MAX_CHOICES = 64
MAX_SCHEMA_BYTES = 2**16
MAX_CHARACTERS_A_TOKEN = 32
MAX_RESIZED_PIXELS = 2**25
BODIES_IN_QUEUE = 8  # of the largest size
UPLOAD_PAUSE_SECONDS = 60


@dataclass
class Place:
    """One request's share of the queue."""

    size: int = 0


class Queue:
    """Counts each request from its first byte to the last of its answer. Only the event loop uses it."""

    def __init__(self, max_requests: int, max_body_bytes: int) -> None:
        self._max_requests, self._max_body_bytes = max_requests, max_body_bytes
        self.requests = self.size = 0

    @contextmanager
    def place(self) -> Iterator[Place]:
        if self.requests >= self._max_requests:
            raise ApiError(429, f"The server is full, with {self.requests} requests. Try again.", "queue_full")
        self.requests, place = self.requests + 1, Place()
        try:
            yield place
        finally:
            self.requests, self.size = self.requests - 1, self.size - place.size

    async def read_body(self, request: Request, place: Place) -> bytearray:
        """Only bytes that have arrived take room, so that announcing a large body keeps nobody out."""
        self._check(place, int(request.headers.get("content-length", 0)))
        body, loop = bytearray(), asyncio.get_running_loop()
        try:
            async with asyncio.timeout(UPLOAD_PAUSE_SECONDS) as patience:
                async for chunk in request.stream():
                    self._check(place, len(chunk))
                    self.size, place.size = self.size + len(chunk), place.size + len(chunk)
                    body += chunk
                    patience.reschedule(loop.time() + UPLOAD_PAUSE_SECONDS)
        except TimeoutError:
            raise ApiError(408, f"No more of the body came for {UPLOAD_PAUSE_SECONDS} s.") from None
        return body

    def _check(self, place: Place, more: int) -> None:
        if place.size + more > self._max_body_bytes:
            raise ApiError(413, f"The body is over the limit of {self._max_body_bytes:,} bytes.", "body_too_large")
        if self.size + more > BODIES_IN_QUEUE * self._max_body_bytes:
            raise ApiError(429, f"The server is full, with {self.size:,} bytes of requests. Try again.", "queue_full")


def parse_object(text: str, name: str) -> dict[str, Any]:
    """A JSON object that is safe to walk, render and send back."""
    too_deep = ValueError(f"{name} is nested more than {MAX_NESTING} deep.")
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise ValueError(f"{name} has more than {MAX_VALUES:,} commas and brackets.")
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{name} must be a JSON object.")

    level: list[Any] = [parsed]
    for _ in range(MAX_NESTING + 1):
        for value in level:
            _check_scalar(value, name)
        if not (level := [child for value in level for child in _children(value)]):
            return parsed
    raise too_deep


def _children(value: Any) -> list[Any]:
    return [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []


def _check_scalar(value: Any, name: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{name} holds {value}, which is not a finite number.")
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} holds the lone surrogate {value[error.start]!r}.") from None
