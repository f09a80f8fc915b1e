"""Looking into the journal, waiting for it to be applied, and taking events back."""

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
from workers.http.inputs import MAX_PAGE, Name, Order, OtherKey, Reason, Serial, Strict, Timeout
from workers.http.outcomes import reported, with_outcome
from workers.http.pages import PositionPage
from workers.http.responses import Json
from workers.http.tokens import Access
from workers.http.visibility import Viewer, seen
from workers.http.waiting import WAIT_SECONDS, checked_roll, wait_for_write
from workers.outcomes.corrections import of_correction, of_forecast, of_redaction, of_redaction_forecast

router = APIRouter(tags=["Events"])

Whose = Annotated[Name | None, Query(description="Only this user's events. Other users may have the same event_id.")]


class Conditions(Strict):
    """Every one that is given must match. A time is RFC 3339 or a date, and a range of times excludes its end."""

    user_id: Name | None = None
    ordering_key: OtherKey = None
    event_type: Name | None = None
    item_id: Name | None = None
    from_position: Serial | None = None
    to_position: Serial | None = None
    since: Name | None = None
    until: Name | None = None
    received_since: Name | None = None
    received_until: Name | None = None

    def chosen(self, context: ServerContext, **more: Any) -> Filter:
        given = self.model_dump(include={*Conditions.model_fields})
        return Filter.of(context.service.settings.calendar, **given, **more)

    async def readable(self, context: ServerContext, access: Access) -> Filter:
        chosen = self.chosen(context)
        return replace(chosen, ordering_key=await own_key(context, access, chosen.ordering_key))


class Search(Conditions):
    order: Order = "oldest"
    limit: int = Field(100, ge=1, le=MAX_PAGE)


class Choosing(Conditions):
    event_ids: list[Name] = Field([], min_length=1, max_length=MAX_PAGE)
    dry_run: bool = Field(False, description="Only say which events it would change.")

    async def pinned(self, context: ServerContext) -> Filter:
        if (chosen := self.chosen(context, event_ids=self.event_ids)).is_everything:
            raise HTTPException(422, "say which events: give event_ids, or a filter")
        return await context.read(correcting.pinned, context.service, chosen)


class Correcting(Choosing):
    reason: Reason = None


class Restoring(Correcting):
    as_sent: bool = Field(False, description="Take back every void and amendment, whoever made it.")


class Redacting(Choosing):
    fields: list[Name] = Field(min_length=1, max_length=MAX_PAGE)


@dataclass
class Redacted(redaction.Redacted):
    to_position: int = 0  # Give a dry run's with the redaction, so that events which arrive meanwhile are left alone.


Corrected = with_outcome(correcting.Corrected) | with_outcome(correcting.Forecast)


@dataclass
class Reached:
    position: int


@router.get(
    "/events", response_model=PositionPage[stored_events.EventSummary], dependencies=needs("read", limited="user")
)
async def list_events(context: Context, caller: Caller, asked: Annotated[Search, Query()]) -> Json:
    """Stored events. For the next page give `next_position` as `from_position`, or as `to_position` if newest first."""
    chosen = await asked.readable(context, caller)
    found = await context.tables(stored_events.stretch, context.service, chosen, asked.limit, asked.order == "newest")
    return Json(dict(zip(("items", "next_position", "unreadable"), found, strict=True)))


@router.get("/event-count", response_model=stored_events.Counted, dependencies=needs("read", limited="user"))
async def count_events(context: Context, caller: Caller, asked: Annotated[Conditions, Query()]) -> Json:
    """How many stored events match. A long count ends early: to go on, give `next_position` as `to_position`."""
    return Json(await context.tables(stored_events.count, context.service, await asked.readable(context, caller)))


@router.post("/events/void", response_model=Corrected, dependencies=needs("operate"))
async def void_events(context: Context, asked: Correcting) -> Json:
    """Make the read models as if these events had never been sent. They stay in the journal."""
    return await _correct(context, asked, "void")


@router.post("/events/restore", response_model=Corrected, dependencies=needs("operate"))
async def restore_events(context: Context, asked: Restoring) -> Json:
    """Make voided events count again as they did before the void."""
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
    """Remove fields from stored events for good, and from their amendments, dead letters, rows and copies."""
    chosen, work = await asked.pinned(context), redaction.forecast if asked.dry_run else redaction.redact
    done = seen(Viewer.of(caller), "redaction", await context.command(work, context.service, chosen, asked.fields))
    outcome = (of_redaction_forecast if asked.dry_run else of_redaction)(asked.fields, done)
    return reported(vars(done) | {"to_position": chosen.to_position}, outcome)


@router.get("/events/{id:text}", response_model=stored_events.StoredEvent, dependencies=needs("read", limited="user"))
async def show_event(
    context: Context,
    caller: Caller,
    viewer: Viewing,
    path_id: Annotated[Name, Path(alias="id")],
    event_id: Annotated[
        Name | None, Query(description="For an id that a path cannot hold. Put `-` in the path.")
    ] = None,
    user_id: Whose = None,
    ordering_key: OtherKey = None,
    position: Annotated[Serial | None, Query(description="Its position, if several events have the id.")] = None,
) -> Json:
    """An event as it was sent and as it was read, its corrections, and what each projector did with it."""
    key = await own_key(context, caller, key_of(user_id, ordering_key))
    found = await context.read(stored_events.show, context.service, event_id or path_id, key, position)
    return Json(seen(viewer, "event", found))


@router.get("/changes/{position}", response_model=history.Step, dependencies=needs("read", limited="user"))
async def event_changes(context: Context, caller: Caller, viewer: Viewing, position: Serial) -> Json:
    """The rows and columns that the event at a position changed."""
    key = await context.read(history.key_at, context.service, position)
    await own_key(context, caller, key)
    return Json(seen(viewer, "step", await context.fold(history.step_at, context.service, key, position)))


@router.get("/wait", response_model=Reached, dependencies=needs("read", limited="groups"))
async def wait(
    request: Request,
    context: Context,
    caller: Caller,
    position: Annotated[Serial | None, Query(description="Wait for every event up to here.")] = None,
    user_id: Whose = None,
    ordering_key: OtherKey = None,
    event_id: Annotated[Name | None, Query(description="Wait for this event, which need not have arrived.")] = None,
    timeout: Timeout = WAIT_SECONDS,
) -> Json:
    """Answer once the tables reflect a position or an event. 409, with the cause, if they do not in time."""
    if (position is None) == (event_id is None):
        raise HTTPException(422, "give either position or event_id, with user_id or ordering_key if you like")
    key = key_of(user_id, ordering_key)
    if position is not None and caller.groups is not None and (key or not caller.own):
        await checked_roll(context, request, people_of(caller), [key] if key else [], position, timeout)
        return Json(Reached(position))
    write = Write(position or 0, await own_key(context, caller, key), event_id)
    return Json(Reached((await wait_for_write(context, request, write, timeout)).position))
