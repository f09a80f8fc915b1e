"""JSON answers. Every refusal is `{"detail": "the cause, in words"}`."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tasks.errors import NotFound, Outage, Problem

_encode = msgspec.json.Encoder(decimal_format="number").encode
_NAMED_FAULTS = 5


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _encode(content)


class Refusal(BaseModel):
    detail: str


def refusal(status: int, cause: str, headers: Mapping[str, str] | None = None) -> Json:
    advice = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status, {})
    return Json({"detail": cause.encode(errors="backslashreplace").decode()}, status, {**advice, **(headers or {})})


async def refuse(_: Request, error: Exception) -> Json:
    match error:
        case HTTPException():
            return refusal(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            return refusal(422, "; ".join(map(_fault, error.errors()[:_NAMED_FAULTS])))
        case ClientDisconnect():
            return refusal(400, "the body was cut short")
    return refusal(404 if isinstance(error, NotFound) else 503 if isinstance(error, Outage) else 409, str(error))


REFUSED = (HTTPException, RequestValidationError, ClientDisconnect, Problem)


def _fault(error: Mapping[str, Any]) -> str:
    if isinstance(error.get("input"), bytes):
        return "the body must be JSON, sent with Content-Type: application/json"
    where = ".".join(map(str, error["loc"][1:] or error["loc"]))[:100]
    return f"{'body' if error['type'] == 'json_invalid' else where}: {error['msg'].removeprefix('Value error, ')}"
