"""One request's way through the server, from its first byte to the last of its answer or its client's leaving."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from keenvl.server.chat import ChatRequest
from keenvl.server.completions import CompletionRequest
from keenvl.server.embeddings import EmbeddingRequest
from keenvl.server.errors import ApiError
from keenvl.server.generation import Generation
from keenvl.server.limits import Queue, parse_object
from keenvl.server.metrics import Metrics
from keenvl.server.responses import ResponseRequest
from keenvl.server.service import Job, Service

Body = ChatRequest | CompletionRequest | EmbeddingRequest | ResponseRequest
CLIENT_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Exchange(Response):
    """A response that does the work as it is sent, so that one scope owns the place in the queue and the answers."""

    def __init__(self, kind: type[Body], service: Service, queue: Queue, metrics: Metrics) -> None:
        super().__init__()
        self._kind, self._service, self._queue, self._metrics = kind, service, queue, metrics
        self._arrival, self._is_streaming, self._last_event = time.perf_counter(), False, dict[str, Any]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._http, self._receive, self._send = (scope, receive, send), receive, send
        try:
            with self._queue.place() as place:
                request = Request(scope, receive)
                check_content_type(request)
                await self._until_client_leaves(self._answer(await self._queue.read_body(request, place)))
            status = 200
        except ClientDisconnect:
            status = CLIENT_LEFT
        except Exception as cause:
            has_stopped = self._service.engine.has_stopped
            error = ApiError(503, f"The engine has stopped: {cause}") if has_stopped else ApiError.of(cause)
            await self._report(error)
            status = error.status
        self._metrics.requests.labels(status).inc()

    async def _until_client_leaves(self, work: Any) -> None:
        answering, leaving = asyncio.create_task(work), asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            was_cut_short = answering.cancel()
        if was_cut_short:
            await asyncio.gather(answering, return_exceptions=True)
            raise ClientDisconnect
        answering.result()

    def _read(self, data: bytearray) -> tuple[Body, Job]:
        text = data.decode("utf-8-sig")
        data.clear()
        body = self._kind.model_validate(parse_object(text, "The body"))
        return body, body.job()

    async def _start(self, data: bytearray) -> tuple[Body, Generation]:
        service = self._service
        async with service.read_ahead:
            body, job = await service.on_worker(self._read, data)
            if not service.is_search(job):
                return body, await service.start(job)
        async with service.search_turn:  # its first token comes with its last, and the engine's requests must not wait
            return body, await service.start(job)

    async def _answer(self, data: bytearray) -> None:
        body, generation = await self._start(data)
        began, metrics = time.perf_counter(), self._metrics
        metrics.first_token.observe(began - self._arrival)
        metrics.answering += 1
        try:
            if not isinstance(body, EmbeddingRequest) and body.stream:
                await self._stream(body.events(generation))
            else:
                await Response(to_json(await body.whole(generation)), media_type="application/json")(*self._http)
            now, tokens = time.perf_counter(), max(choice.tokens for choice in generation.choices)
            metrics.note_answer(now - self._arrival, now - began, tokens)
        finally:
            generation.cancel()
            metrics.answering -= 1
            metrics.count(generation.usage)

    async def _stream(self, events: AsyncIterator[dict[str, Any]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        self._is_streaming = True
        async for event in events:
            await self._send_event(event)
        await self._end_stream()

    async def _send_event(self, event: dict[str, Any]) -> None:
        name, self._last_event = f"event: {event['type']}\n".encode() if "type" in event else b"", event
        text = b"%sdata: %s\n\n" % (name, to_json(event))
        await self._send({"type": "http.response.body", "body": text, "more_body": True})

    async def _end_stream(self) -> None:
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _report(self, error: ApiError) -> None:
        if not self._is_streaming:
            return await error.response()(*self._http)
        event = error.body
        if "sequence_number" in self._last_event:  # the Responses API has an event for it
            event |= event["error"] | {"type": "error", "sequence_number": self._last_event["sequence_number"] + 1}
        await self._send_event(event)
        await self._end_stream()


def check_content_type(request: Request) -> None:
    """A web page can post a form to any address without asking it first, or a body of no type, but not JSON."""
    undeclared = "" if "origin" in request.headers else "json"
    if "json" not in request.headers.get("content-type", undeclared).partition(";")[0].lower():
        raise ApiError(415, "The body must be JSON, with Content-Type: application/json.")
