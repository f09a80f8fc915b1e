"""The kinds of value that requests carry."""

from typing import Annotated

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
    known = [one["name"] for one in operation.get("parameters", ()) if one["in"] == "query"]
    if unknown := request.query_params.keys() - known:
        raise HTTPException(
            422, f"there is no parameter {min(unknown)[:100]!a}; this takes {', '.join(known) or 'none'}"
        )
