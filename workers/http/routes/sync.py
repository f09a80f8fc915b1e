"""Bringing a device that was offline up to date."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from tasks.db.arguments import key_of
from tasks.queries import sync
from tasks.queries.groups import People
from tasks.queries.read_your_writes import Write
from workers.http.access import Caller, needs
from workers.http.context import Context
from workers.http.inputs import BodySerial, MinPosition, Name, OtherKey, Strict, Timeout
from workers.http.pages import WITHHELD
from workers.http.responses import Json
from workers.http.subscriptions import MAX_TABLES, CursorText, check_members, watches_of
from workers.http.waiting import WAIT_SECONDS, wait_for_people, wait_for_write

router = APIRouter(tags=["Tables"])


class SyncRequest(Strict):
    tables: list[Name] = Field(min_length=1, max_length=MAX_TABLES, description="Up to 20 tables, views or rollups.")
    user_id: Name | None = Field(None, description="The user. Default: the token's user and groups.")
    ordering_key: OtherKey = None
    cursor: CursorText | None = Field(None, description="The previous answer's `cursor`. Omit it at first.")
    min_position: BodySerial | None = Field(None, description="As in the query. If both are given, the higher counts.")
    timeout: Timeout | None = Field(None, description="As in the query, and overrides it.")


class TableChanges(BaseModel):
    rows: dict[str, dict[str, Any]] = Field(description="The rows to store, each under its id.")
    deleted: list[str] = Field(description="The ids of the rows to remove.")


class SyncAnswer(BaseModel):
    cursor: str = Field(description="Save the cursor together with the changes, and send it next time.")
    tables: dict[str, TableChanges]
    withheld: int = WITHHELD


@router.post("/sync", response_model=SyncAnswer, dependencies=needs("read", limited="groups"))
async def sync_tables(
    request: Request,
    context: Context,
    caller: Caller,
    asked: SyncRequest,
    min_position: MinPosition = None,
    timeout: Timeout = WAIT_SECONDS,
) -> Json:
    """Return the rows that differ from those that the cursor lists. All tables are read from one snapshot.

    A table of users' rows gives only the user's rows, even if it is shared. Any other table gives all its rows if it is
    shared, or if neither the request nor the token names a key.

    After a merge, the device gets the rows of the user that it was merged into. After an erasure, all its rows are in
    `deleted`. If a table is omitted and later named again, all its rows are sent again; to sync tables at different
    times, keep a cursor for each set.
    """
    key = key_of(asked.user_id, asked.ordering_key)
    watches = await watches_of(context, caller, asked.tables, key, or_all_rows=True)
    if positions := {min_position, asked.min_position} - {None}:
        position, timeout = max(one or 0 for one in positions), timeout if asked.timeout is None else asked.timeout
        if caller.is_limited:
            named = {key for one in watches if one.sight for key in one.named}
            claims = dict.fromkeys(claim for one in watches if one.sight for claim in one.sight.claims)
            await wait_for_people(context, request, People(caller.own, tuple(claims)), named, position, timeout)
        else:
            whose = key if all(one.ordering_key for one in watches) else None
            await wait_for_write(context, request, Write(position, whose), timeout)
    await check_members(context, watches)
    synced = await context.tables(sync.since, context.service, watches, asked.cursor)
    withheld = set[str]().union(*(one.withheld for one in watches))
    return Json(vars(synced) | {"withheld": len(withheld)} if withheld else synced)
