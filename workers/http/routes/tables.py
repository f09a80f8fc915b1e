"""Reading any declared table, view or rollup."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request
from pydantic import BaseModel

from models.events.keys import prefix_of, user_of
from models.events.merges import Aliases
from tasks.db.arguments import key_of_user
from tasks.queries import table_pages
from tasks.queries.groups import People, Roll
from tasks.queries.read_your_writes import Write
from tasks.queries.relations import Relation
from workers.http.access import Caller, named_sight, needs, sights_of
from workers.http.context import Context
from workers.http.inputs import Limit, MinPosition, Name, PageCursor, Timeout
from workers.http.pages import WITHHELD, Items
from workers.http.responses import Json
from workers.http.routes.groups import for_group, held_claim
from workers.http.tokens import Access
from workers.http.waiting import WAIT_SECONDS, checked_roll, settled_roll, wait_for_people, wait_for_write

_OPTIONS = ("user_id", "order", "limit", "cursor", "min_position", "timeout", "as_group")
_FILTERS: dict[str, Any] = {
    "name": "filters",
    "in": "query",
    "description": "Parameters named `COLUMN`, or `COLUMN.eq`, `.gt`, `.gte`, `.lt`, `.lte` or `.null`.",
    "style": "form",
    "explode": True,
    "schema": {"type": "object", "additionalProperties": {"type": "string"}},
}

router = APIRouter(tags=["Tables"])


class RowPage(BaseModel):
    items: list[dict[str, Any]]
    next_cursor: str | None
    withheld: int = WITHHELD


async def _reader(
    context: Context,
    caller: Caller,
    as_group: Annotated[str | None, Query(description="Read as a token for this group, such as `class:c1`.")] = None,
) -> Access:
    return caller if as_group is None else for_group(caller, held_claim(context.service, caller, as_group))


Reader = Annotated[Access, Depends(_reader)]


@router.get("/tables", response_model=Items[Relation], dependencies=needs("read", limited="groups"))
async def list_tables(context: Context, caller: Reader) -> Json:
    """List the tables, views and rollups that the token may read, with their columns."""
    return Json({"items": [one.relation for one in await context.read(sights_of, context.service, caller)]})


@router.get(
    "/tables/{name}",
    response_model=RowPage,
    dependencies=needs("read", limited="groups", any_parameters=True),
    openapi_extra={"parameters": [_FILTERS]},
)
async def read_table(
    request: Request,
    context: Context,
    caller: Reader,
    name: Annotated[Name, Path(description="The name of the table, view or rollup.")],
    user_id: Annotated[tuple[Name, ...], Query(description="Only the rows of these users.")] = (),
    order: Annotated[
        str, Query(max_length=1000, description="Sort columns, such as `-points,week`. `-` is descending.")
    ] = "",
    limit: Limit = 100,
    cursor: PageCursor = None,
    min_position: MinPosition = None,
    timeout: Timeout = WAIT_SECONDS,
) -> Json:
    """Read a page of rows. A token for a user or for groups gets only their rows, unless the table is shared.

    The default order is by the key, or by a view's first columns. NULL sorts last. A page ends early at 8 MB. An enum
    is given as its value, and a view's `NaN` or `Infinity` as `null`.
    """
    sight = await context.read(named_sight, context.service, caller, name)
    relation, filters = sight.relation, {one: request.query_params.getlist(one) for one in request.query_params}
    if repeated := [one for one in _OPTIONS if len(filters.pop(one, ())) > 1 and one != "user_id"]:
        raise HTTPException(422, f"{repeated[0]} is given more than once; give it once")
    if users := user_id or filters.pop("user_id.eq", ()):
        filters["user_id"] = list(dict.fromkeys(users))
    named = list(map(key_of_user, filters.get("user_id", ()))) if relation.owner == "user_id" else []
    if min_position is not None and not caller.is_limited:
        owners = filters.get(str(relation.owner), [])
        key = prefix_of(str(relation.owner)) + owners[0] if len(owners) == 1 else None
        await wait_for_write(context, request, Write(min_position, key), timeout)
    elif min_position is not None and sight.is_whole:
        await wait_for_people(context, request, People(caller.own), (), min_position, timeout)
    if not sight.is_whole:
        people = sight.people if min_position is None else People(caller.own, sight.claims)
        roll = await checked_roll(context, request, people, named, min_position, timeout)
    else:
        roll = await settled_roll(context, People(None), named) if named else Roll(Aliases())
    if named:  # A merged user's rows are under the user that they were merged into.
        filters["user_id"] = [str(user_of(roll.merged.resolved(key))) for key in named]
    source = sight.source(roll, is_named=bool(named))
    page = await context.tables(table_pages.read, context.service, relation, source, filters, order, limit, cursor)
    withheld = not named and sight.people.withheld(roll)
    return Json(vars(page) | {"withheld": len(withheld)} if withheld else page)
