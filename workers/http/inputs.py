"""Types and checks for the parameters and bodies of requests."""

from collections import Counter
from typing import Annotated, Literal
from urllib.parse import unquote_to_bytes

from fastapi import HTTPException, Query, Request
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import HTTPConnection

from models.events.envelope import MAX_ID_LENGTH
from tasks.db.arguments import MAX_SERIAL, checked_id
from tasks.db.errors import Problem

MAX_PAGE = 1000
MAX_WAIT_SECONDS = 60
_BY_QUERY = "For an id that a path cannot hold, such as `..`. Put `-` in the path."


class _AnyText(PathConvertor):
    regex = "(?s:.+)"


register_url_convertor("text", _AnyText())


def _storable(text: str) -> str:
    try:
        return checked_id("it", text)
    except Problem as problem:
        raise ValueError(str(problem)) from None


Name = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH), AfterValidator(_storable)]
Serial = Annotated[int, Field(ge=0, le=MAX_SERIAL)]
BodySerial = Annotated[Serial, Field(strict=True)]  # Without `strict`, JSON's `true` would be read as 1.
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE, description="The maximum number of items.")]
Offset = Annotated[int, Query(ge=0, le=10**9, description="The previous page's `next_offset`.")]
Order = Annotated[Literal["oldest", "newest"], Field(description="Whether the oldest or the newest comes first.")]
PageCursor = Annotated[str | None, Query(description="The previous page's `next_cursor`.")]
MinPosition = Annotated[
    Serial | None, Query(description="Before reading, wait until the events up to this position are applied.")
]
IdInQuery = Annotated[Name | None, Query(description=_BY_QUERY)]
UserFilter = Annotated[Name | None, Field(description="Only this user.")]
ProjectorFilter = Annotated[Name | None, Field(description="Only this projector.")]
ItemFilter = Annotated[Name | None, Field(description="Only events with this `item_id`.")]
FromPosition = Annotated[Serial | None, Field(description="Only events at or after this position.")]
ToPosition = Annotated[Serial | None, Field(description="Only events at or before this position.")]
Since = Annotated[Name | None, Field(description="Only events that occurred at or after this time or study day.")]
Until = Annotated[Name | None, Field(description="Only events that occurred before this time or study day.")]
DryRun = Annotated[bool, Field(description="Report what would happen, and change nothing.")]
OtherKey = Annotated[
    str | None, Field(max_length=300, description="An ordering key instead of a user, such as `item:cat`.")
]
Reason = Annotated[
    str | None, Field(max_length=1000, pattern="^[^\x00]*$", description="The reason, which is kept in the journal.")
]
Timeout = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="How long to wait, in seconds, up to 60.")]


class Strict(BaseModel):
    """Unknown fields are refused, because a mistyped filter must not turn into an action on everything."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_stray_booleans(cls, value: object, info: ValidationInfo) -> object:
        """Pydantic would read `true` as 1, and `{"from_position": true}` would then select every event."""
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("cannot be true or false")
        return value


def id_from_path_or_query(in_path: str, parameter: str, in_query: str | None) -> str:
    """Clients and proxies rewrite paths such as `..`, so an id can also be sent in the query, with `-` in the path."""
    if in_query is not None and in_path != "-":
        raise HTTPException(422, f"{parameter} needs `-` in place of the id in the path")
    return in_query or in_path


def only_declared_parameters(request: Request) -> None:
    """Refuse unknown and repeated query parameters.

    If they were ignored, a mistyped `min_position` would give a stale read, and `DELETE ...?id=7` would act on
    everything.
    """
    operations = (one for path in request.app.openapi()["paths"].values() for one in path.values())
    operation = next(one for one in operations if one["operationId"] == request.scope["route"].name)
    known = {one["name"]: one["schema"] for one in operation.get("parameters", ()) if one["in"] == "query"}
    for name, times in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in known:
            raise HTTPException(422, f"there is no parameter {name[:100]!r}; this takes {', '.join(known) or 'none'}")
        if times > 1 and known[name].get("type") != "array":
            raise HTTPException(422, f"{name} is given {times} times; give it once")


def only_utf8(request: HTTPConnection) -> None:
    """Refuse a URL that is not UTF-8. Decoding it with replacement characters could give another user's id."""
    try:
        unquote_to_bytes(request.scope["raw_path"] + b"?" + request.scope["query_string"]).decode()
    except UnicodeDecodeError:
        raise HTTPException(422, "the address is not percent-encoded UTF-8") from None
