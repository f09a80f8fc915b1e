"""Reading, correcting and redacting stored events, and waiting for them to be applied."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Query, Request
from pydantic import Field

from tasks.db.arguments import key_of
from tasks.operations import correcting, redaction
from tasks.queries import history, stored_events
from tasks.queries.event_filter import Filter
from tasks.queries.read_your_writes import Write
from workers.http.access import Caller, Viewing, needs, own_key, people_of
from workers.http.context import Context, ServerContext
from workers.http.inputs import (
    MAX_PAGE,
    DryRun,
    FromPosition,
    IdInQuery,
    ItemFilter,
    Name,
    Order,
    OtherKey,
    Reason,
    Serial,
    Since,
    Strict,
    Timeout,
    ToPosition,
    Until,
    UserFilter,
    id_from_path_or_query,
)
from workers.http.outcomes import reported, with_outcome
from workers.http.pages import PositionPage
from workers.http.responses import Json
from workers.http.tokens import Access
from workers.http.visibility import Viewer, seen
from workers.http.waiting import WAIT_SECONDS, checked_roll, wait_for_write
from workers.outcomes.corrections import of_correction, of_forecast, of_redaction, of_redaction_forecast

router = APIRouter(tags=["Events"])


class Conditions(Strict):
    """Every given condition must match. A time is in RFC 3339 format."""

    user_id: UserFilter = None
    ordering_key: OtherKey = None
    event_type: Name | None = Field(None, description="Only events of this type.")
    item_id: ItemFilter = None
    from_position: FromPosition = None
    to_position: ToPosition = None
    since: Since = None
    until: Until = None
    received_since: Name | None = Field(None, description="Only events that arrived at or after this time or date.")
    received_until: Name | None = Field(None, description="Only events that arrived before this time or date.")

    def as_filter(self, context: ServerContext, **more: Any) -> Filter:
        given = self.model_dump(include={*Conditions.model_fields})
        return Filter.of(context.service.settings.calendar, **given, **more)

    async def readable(self, context: ServerContext, access: Access) -> Filter:
        chosen = self.as_filter(context)
        return replace(chosen, ordering_key=await own_key(context, access, chosen.ordering_key))


class Search(Conditions):
    order: Order = "oldest"
    limit: int = Field(100, ge=1, le=MAX_PAGE, description="The maximum number of items.")


class EventSelection(Conditions):
    event_ids: list[Name] = Field([], min_length=1, max_length=MAX_PAGE, description="Only events with these ids.")
    dry_run: DryRun = False

    async def pinned(self, context: ServerContext) -> Filter:
        if (chosen := self.as_filter(context, event_ids=self.event_ids)).is_everything:
            raise HTTPException(422, "say which events: give event_ids, or a filter")
        return await context.read(correcting.pinned, context.service, chosen)


class Correcting(EventSelection):
    reason: Reason = None


class Restoring(Correcting):
    as_sent: bool = Field(False, description="Undo every void and amendment, whoever made it.")


class Redacting(EventSelection):
    fields: list[Name] = Field(min_length=1, max_length=MAX_PAGE, description="The fields to remove.")


@dataclass
class Redacted(redaction.Redacted):
    # Pass a dry run's value to the real redaction, so that it skips events that arrive in between.
    to_position: int = 0


Corrected = with_outcome(correcting.Corrected) | with_outcome(correcting.Forecast)


@dataclass
class Reached:
    position: int


@router.get(
    "/events", response_model=PositionPage[stored_events.EventSummary], dependencies=needs("read", limited="user")
)
async def list_events(context: Context, caller: Caller, asked: Annotated[Search, Query()]) -> Json:
    """List stored events. A long search returns a short or empty page after about 2 s."""
    chosen = await asked.readable(context, caller)
    found = await context.tables(stored_events.search, context.service, chosen, asked.limit, asked.order == "newest")
    return Json(dict(zip(("items", "next_position", "unreadable"), found, strict=True)))


@router.get("/event-count", response_model=stored_events.Counted, dependencies=needs("read", limited="user"))
async def count_events(context: Context, caller: Caller, asked: Annotated[Conditions, Query()]) -> Json:
    """Count stored events. A long count stops after about 2 s; to continue, pass `next_position` as `to_position`."""
    return Json(await context.tables(stored_events.count, context.service, await asked.readable(context, caller)))


@router.post("/events/void", response_model=Corrected, dependencies=needs("operate"))
async def void_events(context: Context, asked: Correcting) -> Json:
    """Void events, so that the read models are as if they had never been sent. The events stay in the journal."""
    return await _correct(context, asked, "void")


@router.post("/events/restore", response_model=Corrected, dependencies=needs("operate"))
async def restore_events(context: Context, asked: Restoring) -> Json:
    """Restore voided events, so that they count as they did before the void."""
    return await _correct(context, asked, "as_sent" if asked.as_sent else "restore")


async def _correct(context: ServerContext, asked: Correcting, how: correcting.How) -> Json:
    chosen = await asked.pinned(context)
    if asked.dry_run:
        found = await context.command(correcting.forecast, context.service, chosen, how)
        return reported(found, of_forecast(how, found))
    done = await context.command(correcting.correct, context.service, chosen, asked.reason, how)
    return reported(done, of_correction(how, done))


@router.post("/events/redact", response_model=with_outcome(Redacted), dependencies=needs("erase"))
async def redact_events(context: Context, caller: Caller, asked: Redacting) -> Json:
    """Permanently remove fields from stored events, and from their amendments, dead letters, rows and copies.

    A token that is limited to a user or to groups cannot redact.
    """
    chosen, work = await asked.pinned(context), redaction.forecast if asked.dry_run else redaction.redact
    done = seen(Viewer.of(caller), "redaction", await context.command(work, context.service, chosen, asked.fields))
    outcome = (of_redaction_forecast if asked.dry_run else of_redaction)(asked.fields, done)
    return reported(vars(done) | {"to_position": chosen.to_position}, outcome)


@router.get("/events/{id:text}", response_model=stored_events.StoredEvent, dependencies=needs("read", limited="user"))
async def show_event(
    context: Context,
    caller: Caller,
    viewer: Viewing,
    path_id: Annotated[Name, Path(alias="id", description="The event's id, percent-encoded.")],
    event_id: IdInQuery = None,
    user_id: UserFilter = None,
    ordering_key: OtherKey = None,
    position: Annotated[Serial | None, Query(description="Picks among events with the same id.")] = None,
) -> Json:
    """Show an event as it was sent and as it was parsed, its corrections, and what each projector did with it.

    Different keys can use the same id. If they do, add `user_id`, `ordering_key` or `position`.
    """
    event_id = id_from_path_or_query(path_id, "event_id", event_id)
    key = await own_key(context, caller, key_of(user_id, ordering_key))
    found = await context.read(stored_events.show, context.service, event_id, key, position)
    return Json(seen(viewer, "event", found))


@router.get("/changes/{position}", response_model=history.Step, dependencies=needs("read", limited="user"))
async def event_changes(
    context: Context,
    caller: Caller,
    viewer: Viewing,
    position: Annotated[Serial, Path(description="The event's position.")],
) -> Json:
    """Show the rows and columns that one event changed."""
    key = await context.read(history.key_at, context.service, position)
    await own_key(context, caller, key)
    return Json(seen(viewer, "step", await context.fold(history.step_at, context.service, key, position)))


@router.get("/wait", response_model=Reached, dependencies=needs("read", limited="groups"))
async def wait(
    request: Request,
    context: Context,
    caller: Caller,
    position: Annotated[Serial | None, Query(description="Wait for the events up to this position.")] = None,
    user_id: UserFilter = None,
    ordering_key: OtherKey = None,
    event_id: Annotated[Name | None, Query(description="Wait for this event, which need not have arrived.")] = None,
    timeout: Timeout = WAIT_SECONDS,
) -> Json:
    """Wait until the tables reflect a position or an event. If they do not in time, the answer is 409 with the cause.

    With a user or key, only that key's events are awaited. An `event_id` without one gets 409 if several keys have that
    id. A user's token means its own user by default.
    """
    if (position is None) == (event_id is None):
        raise HTTPException(422, "give either position or event_id, and optionally user_id or ordering_key")
    key = key_of(user_id, ordering_key)
    if position is not None and caller.groups is not None and (key or not caller.own):
        await checked_roll(context, request, people_of(caller), [key] if key else [], position, timeout)
        return Json(Reached(position))
    write = Write(position or 0, await own_key(context, caller, key), event_id)
    return Json(Reached((await wait_for_write(context, request, write, timeout)).position))
