"""Reading any declared table, view or rollup."""

from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Request

from models.events.keys import prefix_of, user_of
from tasks.db.arguments import key_of_user
from tasks.journal import aliases
from tasks.queries import relations, table_pages
from tasks.queries.read_your_writes import Write
from tasks.queries.relations import Relation
from workers.http.access import Caller, check_may_read, may_read, needs, own_key
from workers.http.context import Context, ServerContext
from workers.http.inputs import Limit, Name, Serial, Timeout
from workers.http.pages import Items
from workers.http.responses import Json
from workers.http.tokens import Access
from workers.http.waiting import WAIT_SECONDS, wait_for_write

_OPTIONS = ("user_id", "order", "limit", "cursor", "min_position", "timeout")
_FILTERS: dict[str, Any] = {
    "name": "filters",
    "in": "query",
    "description": "`COLUMN=VALUE`, which may be repeated, or `COLUMN.gt`, `.gte`, `.lt`, `.lte`, `.eq` and `.null`.",
    "style": "form",
    "explode": True,
    "schema": {"type": "object", "additionalProperties": {"type": "string"}},
}

router = APIRouter(tags=["Tables"])


@router.get("/tables", response_model=Items[Relation], dependencies=needs("read"))
async def list_tables(context: Context, caller: Caller) -> Json:
    """The tables, views and rollups that the token may read, with their columns."""
    found = await context.read(relations.every, context.service)
    return Json({"items": [one for one in found if may_read(caller, one)]})


@router.get(
    "/tables/{name}",
    response_model=table_pages.RowPage,
    dependencies=needs("read", any_parameters=True),
    openapi_extra={"parameters": [_FILTERS]},
)
async def read_table(
    request: Request,
    context: Context,
    caller: Caller,
    name: Name,
    user_id: Annotated[tuple[Name, ...], Query(description="The filter on the column `user_id`.")] = (),
    order: Annotated[str, Query(max_length=1000, description="Columns, with `-` for descending: `-points,week`.")] = "",
    limit: Limit = 100,
    cursor: Annotated[str | None, Query(description="The last page's `next_cursor`.")] = None,
    min_position: Annotated[Serial | None, Query(description="First wait for the events up to here.")] = None,
    timeout: Timeout = WAIT_SECONDS,
) -> Json:
    """A page of rows. A token that is for one user gets only that user's, unless the table is shared."""
    check_may_read(caller, relation := await context.read(relations.named, context.service, name))
    filters = {one: request.query_params.getlist(one) for one in request.query_params}
    if repeated := [one for one in _OPTIONS if len(filters.pop(one, ())) > 1 and one != "user_id"]:
        raise HTTPException(422, f"{repeated[0]} is given more than once; give it once")
    if users := await _users(context, caller, relation, user_id or tuple(filters.pop("user_id.eq", ()))):
        filters["user_id"] = users
    if min_position is not None:
        owners = filters.get(str(relation.owner), [])
        key = prefix_of(str(relation.owner)) + owners[0] if len(owners) == 1 else None
        await wait_for_write(
            context, request, Write(min_position, await own_key(context, caller, None) or key), timeout
        )
    return Json(await context.tables(table_pages.read, context.service, relation, filters, order, limit, cursor))


async def _users(context: ServerContext, caller: Access, relation: Relation, named: tuple[str, ...]) -> list[Any]:
    """Those whose rows are read, or none for all. A merged user stands for the one that they went into."""
    if relation.owner != "user_id":
        return list(named)
    keys: list[Any] = list(map(key_of_user, dict.fromkeys(named)))
    if caller.user_id is not None and not relation.shared:
        keys = [await own_key(context, caller, key) for key in keys or [None]]
    merged = await context.read(aliases.of_keys, context.service.database, keys) if keys else None
    return [user_of(merged.resolved(key)) for key in keys] if merged else []
