"""JSON responses. The body of every error is `{"detail": "the cause, in words"}`."""

from collections.abc import Mapping
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from models.projection.columns import as_json
from tasks.db.errors import BadRequest, Gone, NotFound, Outage, Problem
from tasks.queries.groups import Forbidden
from workers.http.tokens import BadToken
from workers.http.visibility import Viewer, seen

_MAX_REPORTED_FAULTS = 5
_STATUSES = {BadToken: 401, Forbidden: 403, NotFound: 404, Gone: 410, BadRequest: 422, Outage: 503}


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return as_json(content)


class Refusal(BaseModel):
    detail: str


def refusal(status: int, cause: str, headers: Mapping[str, str] | None = None) -> Json:
    defaults = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status, {})
    return Json({"detail": cause.encode(errors="backslashreplace").decode()}, status, {**defaults, **(headers or {})})


def status_and_cause(error: Exception, viewer: Viewer) -> tuple[int, str]:
    """The HTTP status for an error, and as much of its text as the viewer may see."""
    match error:
        case HTTPException():
            return error.status_code, error.detail
        case RequestValidationError() | ValidationError():
            return 422, "; ".join(map(_fault, error.errors()[:_MAX_REPORTED_FAULTS]))
        case ClientDisconnect():
            return 400, "the body was cut short"
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 409)
    may_quote = status in (409, 503) and error.__context__  # It may quote the error that caused it.
    return status, seen(viewer, "cause", str(error)) if may_quote else str(error)


async def refuse(request: Request, error: Exception) -> Json:
    return refusal(*status_and_cause(error, Viewer.of(request.scope.get("access"))), getattr(error, "headers", None))


REFUSED = (HTTPException, RequestValidationError, ClientDisconnect, Problem)


def _fault(error: Mapping[str, Any]) -> str:
    if isinstance(error.get("input"), bytes):
        return "the body must be JSON, sent with Content-Type: application/json"
    where = ".".join(map(str, error["loc"][1:] or error["loc"]))[:100]
    return f"{'body' if error['type'] == 'json_invalid' else where}: {error['msg'].removeprefix('Value error, ')}"
