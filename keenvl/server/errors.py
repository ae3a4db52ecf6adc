"""Errors in OpenAI's shape."""

import logging
import re
from typing import Any

import torch
from fastapi.responses import JSONResponse
from pydantic import ValidationError

logger = logging.getLogger("uvicorn.error")
_LONGEST_MESSAGE = 2000  # some quote the request
_UNION_MEMBER = re.compile(r"\[|^constrained-")  # pydantic's names for them, in an error's place
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.message = message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode()

    @staticmethod
    def of(error: Exception) -> "ApiError":
        """The processor and the engine refuse a request with a `ValueError` or a `TypeError`."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, ValidationError):
            return _invalid(error)
        if isinstance(error, ValueError | TypeError):
            return ApiError(400, str(error))
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return ApiError(413, "The request needs more memory than the server has.", "out_of_memory")
        logger.error("A request failed.", exc_info=error)
        return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the cause.")

    @property
    def body(self) -> dict[str, Any]:
        """`detail` is where FastAPI's clients look, and the `openai` client shows only what is under `error`."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code, "detail": self.message}
        return {"error": error, "detail": self.message}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def _invalid(error: ValidationError) -> ApiError:
    """Of a union's many complaints, the one that got furthest is likeliest to be about what was meant."""
    problem = max(error.errors(include_url=False, include_input=False), key=lambda it: len(it["loc"]))
    place = ".".join(str(part) for part in problem["loc"] if not _UNION_MEMBER.search(str(part)))
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"keenvl serve cannot read {place}.", param=place)
    cause = problem["msg"].removeprefix("Value error, ").rstrip(".")
    return ApiError(400, f"{place}: {cause}." if place else f"{cause}.", param=place or None)
