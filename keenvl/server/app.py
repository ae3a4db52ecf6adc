"""The routes, and what stands in front of them."""

import secrets
import uuid
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keenvl.server.chat import ChatRequest
from keenvl.server.completions import CompletionRequest
from keenvl.server.errors import ApiError
from keenvl.server.exchange import Exchange
from keenvl.server.limits import Queue, parse_object
from keenvl.server.metrics import Metrics
from keenvl.server.responses import ResponseRequest
from keenvl.server.service import Service

OPEN_ROUTES = "/health", "/metrics"  # balancers and scrapers carry no key


class Gate:
    """Checks the key before a body is read, and gives each response its request's id."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, None if api_key is None else api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        request_id = (headers.get("x-request-id") or str(uuid.uuid4())).encode("latin-1")

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id)]
            await send(message)

        app = self._app
        if scope["path"] not in OPEN_ROUTES and not self._admits(headers.get("authorization", "")):
            app = ApiError(401, "Send the server's key as `Authorization: Bearer KEY`.", "invalid_api_key").response()
        await app(scope, receive, send_with_id)

    def _admits(self, authorization: str) -> bool:
        scheme, _, key = authorization.encode("latin-1").partition(b" ")
        return self._key is None or (scheme.lower() == b"bearer" and secrets.compare_digest(key.strip(), self._key))


def create_app(service: Service, queue: Queue, api_key: str | None = None, origins: Sequence[str] = ()) -> FastAPI:
    app, metrics = FastAPI(title="keenvl"), Metrics(service.engine, queue)
    app.add_middleware(Gate, api_key=api_key)
    if origins:  # outside the gate, since a browser asks for leave without the key
        exposed = ["retry-after", "x-request-id"]
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )

    @app.exception_handler(ApiError)
    @app.exception_handler(ValueError)
    async def refuse(request: Request, error: Exception) -> Response:
        return ApiError.of(error).response()

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        response = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()
        response.headers.update(error.headers or {})
        return response

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(ChatRequest, service, queue, metrics)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return Exchange(CompletionRequest, service, queue, metrics)

    @app.post("/v1/responses")
    async def responses() -> Response:
        return Exchange(ResponseRequest, service, queue, metrics)

    @app.get("/v1/models")
    @app.options("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [await describe_model(name) for name in service.models]}

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        model = {"id": service.find(name), "object": "model", "created": service.created, "owned_by": "keenvl"}
        return model | {"parent": None if name == service.name else service.name, "max_model_len": service.context}

    @app.get("/health")
    async def health() -> Response:
        if service.engine.has_stopped:
            return JSONResponse({"status": "unhealthy"} | ApiError(503, "The engine has stopped.").body, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def report_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # Clients of `transformers serve` call these two around a conversation. The model stays loaded throughout.

    @app.post("/load_model", include_in_schema=False)
    async def load_model(request: Request) -> Response:
        with queue.place() as place:
            text = (await queue.read_body(request, place)).decode()
            name = service.find(str((await service.on_worker(parse_object, text, "The body")).get("model")))
        event = to_json({"status": "ready", "model": name, "cached": True})
        return Response(b"data: %s\n\n" % event, media_type="text/event-stream")

    @app.post("/reset", include_in_schema=False)
    async def reset() -> dict[str, str]:
        return {"status": "ok"}

    return app
