"""The kinds of value that requests carry."""

from collections import Counter
from typing import Annotated
from urllib.parse import unquote_to_bytes

from fastapi import HTTPException, Query, Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from models.event import MAX_ID_LENGTH
from tasks.errors import Problem
from tasks.names import MAX_SERIAL, checked_id

MAX_PAGE = 1000
MAX_WAIT_SECONDS = 60


def _storable(text: str) -> str:
    try:
        return checked_id("it", text)
    except Problem as problem:
        raise ValueError(str(problem)) from None


Name = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH), AfterValidator(_storable)]
Serial = Annotated[int, Field(ge=0, le=MAX_SERIAL)]
Listed = Annotated[Serial, Field(strict=True)]  # In a body, where `true` would otherwise be 1.
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE, description="The most items to give.")]
Offset = Annotated[int, Query(ge=0, le=10**9, description="Items to pass over: the last page's `next_offset`.")]
Timeout = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="The most seconds to wait.")]


class Strict(BaseModel):
    """A mistyped filter must not turn into an action on everything."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


async def only_declared_parameters(request: Request) -> None:
    """A mistyped `min_position` would give a stale read, and `DELETE ...?id=7` would act on everything."""
    operations = (one for path in request.app.openapi()["paths"].values() for one in path.values())
    operation = next(one for one in operations if one["operationId"] == request.scope["route"].name)
    known = {one["name"]: one["schema"] for one in operation.get("parameters", ()) if one["in"] == "query"}
    for name, times in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in known:
            raise HTTPException(422, f"there is no parameter {name[:100]!a}; this takes {', '.join(known) or 'none'}")
        if times > 1 and known[name].get("type") != "array":
            raise HTTPException(422, f"{name} is given {times} times; give it once")


async def only_utf8(request: Request) -> None:
    """Other bytes would be replaced, and the id would then be somebody else's."""
    try:
        unquote_to_bytes(request.scope["raw_path"] + b"?" + request.scope["query_string"]).decode()
    except UnicodeDecodeError:
        raise HTTPException(422, "the address is not percent-encoded UTF-8") from None
