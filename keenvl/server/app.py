"""The routes, and what stands in front of them."""

import secrets
import uuid
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from keenvl.server.chat import ChatRequest
from keenvl.server.completions import CompletionRequest
from keenvl.server.embeddings import EmbeddingRequest
from keenvl.server.errors import ApiError
from keenvl.server.exchange import CLIENT_LEFT, Body, Exchange
from keenvl.server.limits import Queue, parse_object
from keenvl.server.metrics import Metrics
from keenvl.server.responses import ResponseRequest
from keenvl.server.service import Service

OPEN_ROUTES = "/health", "/metrics"  # balancers and scrapers carry no key


class Gate:
    """Checks the key before a body is read, and gives each response its request's id."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, None if api_key is None else api_key.strip().encode()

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
    handlers: dict[Any, Any] = {ApiError: _refuse, ValueError: _refuse, HTTPException: _refuse_route}
    app = FastAPI(title="keenvl", exception_handlers=handlers | {ClientDisconnect: _drop})
    app.state.service, app.state.queue, app.state.metrics = service, queue, Metrics(service.engine, queue)
    app.include_router(_routes)
    app.add_middleware(Gate, api_key=api_key)
    if origins:  # outside the gate, since a browser asks for leave without the key
        exposed = ["retry-after", "x-request-id"]
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
        )
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response()


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    response = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}").response()
    response.headers.update(error.headers or {})
    return response


async def _drop(request: Request, error: ClientDisconnect) -> Response:
    return Response(status_code=CLIENT_LEFT)


# FastAPI keeps every route's function for good, so one that closed over the service would keep its model.
_routes = APIRouter()


def _exchange(kind: type[Body], request: Request) -> Exchange:
    state = request.app.state
    return Exchange(kind, state.service, state.queue, state.metrics)


@_routes.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    return _exchange(ChatRequest, request)


@_routes.post("/v1/completions")
async def completions(request: Request) -> Response:
    return _exchange(CompletionRequest, request)


@_routes.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    return _exchange(EmbeddingRequest, request)


@_routes.post("/v1/responses")
async def responses(request: Request) -> Response:
    return _exchange(ResponseRequest, request)


@_routes.get("/v1/models")
@_routes.options("/v1/models", include_in_schema=False)
async def list_models(request: Request) -> dict[str, Any]:
    names = request.app.state.service.models
    return {"object": "list", "data": [await describe_model(request, name) for name in names]}


@_routes.get("/v1/models/{name:path}")
async def describe_model(request: Request, name: str) -> dict[str, Any]:
    service: Service = request.app.state.service
    model = {"id": service.find(name), "object": "model", "created": service.created, "owned_by": "keenvl"}
    return model | {"parent": None if name == service.name else service.name, "max_model_len": service.context}


@_routes.get("/health")
@_routes.head("/health", include_in_schema=False)
async def health(request: Request) -> Response:
    if request.app.state.service.engine.has_stopped:
        return JSONResponse({"status": "unhealthy"} | ApiError(503, "The engine has stopped.").body, 503)
    return JSONResponse({"status": "ok"})


@_routes.get("/metrics")
async def report_metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


# Clients of `transformers serve` call these two around a conversation. The model stays loaded throughout.


@_routes.post("/load_model", include_in_schema=False)
async def load_model(request: Request) -> Response:
    service, queue = request.app.state.service, request.app.state.queue
    with queue.place() as place:
        text = (await queue.read_body(request, place)).decode()
        name = service.find(str((await service.on_worker(parse_object, text, "The body")).get("model")))
    event = to_json({"status": "ready", "model": name, "cached": True})
    return Response(b"data: %s\n\n" % event, media_type="text/event-stream")


@_routes.post("/reset", include_in_schema=False)
async def reset() -> dict[str, str]:
    return {"status": "ok"}
