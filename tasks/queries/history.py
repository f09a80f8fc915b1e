"""The history of one ordering key: its rows at a past point, and what each event changed. Nothing is written."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import partial
from itertools import islice
from typing import Any, Literal

from msgspec.structs import asdict
from typing_extensions import TypedDict

from models.errors import Invalid
from models.events.concealing import masked_text
from models.events.corrections import Correction
from models.events.message import Entry
from models.projection.changes import Change, State
from models.projection.columns import sortable
from models.projection.driver import counted
from models.projection.projector import Projector
from models.projection.row import Key, Row, Table
from models.projection.stepping import Stepper, fold_all
from tasks.db import arrays, rows
from tasks.db.arguments import checked_serial, time_or_day
from tasks.db.errors import BadRequest, NotFound, Outage, Problem
from tasks.journal import browsing, corrections, entries, lookup
from tasks.projection import checkpoints, discards, reconcile
from tasks.projection.from_scratch import may_repeat
from tasks.queries import day_ends
from tasks.queries.event_filter import Filter
from tasks.queries.stored_events import Amended, amended_fields, counts_as, occurred_at
from tasks.runtime.service import Service

Point = datetime | date | int

_STEPS_AT_ONCE = 200


@dataclass(frozen=True)
class Past:
    asked: Point
    instant: datetime
    timezone: str  # The key's zone at that instant.
    day: date  # The study day of that instant, in that zone.
    state: State
    left_out: dict[str, str]  # The projectors that cannot fold these events, and why.
    unreadable: dict[int, str]  # The events that are left out because they cannot be decoded, by position, and why.

    @property
    def position(self) -> int | None:
        return self.asked if isinstance(self.asked, int) else None

    @property
    def is_end_of_day(self) -> bool:
        return type(self.asked) is date


class ColumnChange(TypedDict):
    before: Any
    after: Any


class ChangedRow(TypedDict):
    table: str
    key: dict[str, Any]
    kind: Literal["new", "changed", "deleted"]
    columns: dict[str, ColumnChange]


@dataclass(frozen=True)
class Step:
    position: int
    event_type: str
    occurred_at: datetime | None
    event: dict[str, Any]
    changes: list[ChangedRow]
    left_out: dict[str, str]  # Why each projector has not applied the event: "discarded", "waiting" or an error.
    corrected: dict[str, str | None] | None  # `as` is voided, amended or restored; `by` is the correction's id.
    unreadable: str | None  # Why the event cannot be decoded. Later steps are then folded without it.
    received_at: datetime | None
    counted_at: datetime | None  # The event's `occurred_at` after any amendment.
    study_day: date | None  # The study day of `counted_at`, in the event's own zone.
    timezone: str | None
    amended: dict[str, Amended]  # The fields that the amendment in effect changes.


class _Fold:
    """Folds one key's events for one projector, as far as the projector itself has applied them."""

    def __init__(self, service: Service, projector: Projector, key: str, limit: int | None, every: list[Entry]) -> None:
        self.projector = projector
        self.error: str | None = None
        with self.noting_errors():
            checkpoints.check_may_write(service, service.database, projector)
        self.stepper = Stepper(projector, service.settings.calendar)
        self._through = reconcile.positions(service.database, projector, [key]).get(key, 0)
        self._effect = corrections.of_keys(service.database, {key: min(self._through, limit or self._through)})
        self._types = set(projector.event_types or ())
        self._discarded = discards.of_keys(service.database, projector, [key]).get(key, set())
        self._repeats = set[int]()  # The positions of events that duplicate an earlier event, as after a merge.
        self._places = dict[int, int]()  # Each position's place in the order in which a refold applies the events.
        if may_repeat(service.database, [key], self._effect) or any(one.refolds for one in every):
            own = list(filter(None, map(self.as_corrected, every)))
            self._places = {one.position: place for place, one in enumerate(counted(projector, own, [key]))}
            self._repeats = {one.position for one in own} - self._places.keys()

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Record an error instead of raising it, so that one projector's failure does not hide the others' results."""
        try:
            yield
        except Outage:
            raise
        except Exception as error:
            self.error = str(error) if isinstance(error, Problem) else f"its fold raises {masked_text(error, repr)}"

    def as_corrected(self, entry: Entry) -> Entry | None:
        """The event as its correction makes it, or None if the projector has nothing to fold for it."""
        effective = _as_corrected(entry, self._effect.get(entry.position))
        return (
            effective
            if effective and effective.event_type in self._types and entry.position not in self._repeats
            else None
        )

    def reason_to_leave_out(self, entry: Entry) -> str | None:
        if entry.position in self._discarded:
            return "discarded"
        return "waiting" if entry.position > self._through else self.error

    def kept(self, own: Iterable[Entry]) -> list[Entry]:
        found = (entry for entry in map(self.as_corrected, own) if entry and not self.reason_to_leave_out(entry))
        return sorted(found, key=lambda entry: self._places.get(entry.position, 0))

    def fast_forward(self, own: list[Entry], unreadable: Callable[[Entry], object]) -> None:
        """Apply events whose changes are not listed, in one step, which is much quicker than a step for each."""
        if kept := self.kept(own):
            with self.noting_errors():
                try:
                    self.stepper.step(kept)
                except Invalid:
                    if readable := [entry for entry in kept if not unreadable(entry)]:
                        self.stepper.step(readable)


def _fields(service: Service, entry: Entry) -> dict[str, Any]:
    with suppress(Invalid):
        return service.registry.parser.codec.fields(entry.event_type, entry.text)
    return {}


def _why_unreadable(service: Service, entry: Entry) -> str | None:
    try:
        service.registry.parser.codec.decode(entry.event_type, entry.text)
    except Invalid as invalid:
        return str(invalid)
    return None


def _events(service: Service, key: str, through: int) -> list[Entry]:
    with service.database.transaction(snapshot=True) as tx:
        return list(entries.of_key(tx, None, key, 0, through))


def present(service: Service, key: str) -> State:
    tables = [table for projector in service.registry.with_rows() for table in projector.tables]
    with service.database.transaction(snapshot=True) as tx:
        return rows.load_owned(tx, tables, [key])


def past(service: Service, key: str, at: Point, setting_zone: Collection[str] = ()) -> Past:
    """Fold the events up to a position, or the events that had occurred by a time or a day's end, as corrected."""
    head, calendar = entries.head(service.database), service.settings.calendar
    through = at if isinstance(at, int) else head
    every = _events(service, key, through)
    effect = corrections.of_keys(service.database, {key: through})
    effective = filter(None, (_as_corrected(one, effect.get(one.position)) for one in every))
    zones = day_ends.zones_of(service.registry.parser.codec, calendar, effective, setting_zone)
    instant = _instant(service, at, head, zones)
    zone = day_ends.zone_at(zones, instant)

    def counts(entry: Entry) -> bool:
        return isinstance(at, int) or (occurred_at(service, entry) or instant) <= instant

    day = at if type(at) is date else calendar.study_day(instant, zone)
    return Past(at, instant, zone, day, *_folded(service, key, through, every, counts))


def known_at(service: Service, key: str, then: Past, through: int, counts: Callable[[Entry], bool]) -> Past:
    """The moment `then`, folded from only the events and corrections that the journal held up to `through`."""
    state, left_out, unreadable = _folded(service, key, through, _events(service, key, through), counts)
    return replace(then, state=state, left_out=left_out, unreadable=unreadable)


def _instant(service: Service, at: Point, head: int, zones: day_ends.Zones) -> datetime:
    if not isinstance(at, int):
        return at if isinstance(at, datetime) else day_ends.end_of(service.settings.calendar, zones, at)
    if received := 1 <= at <= head and lookup.received_by(service.database, at):
        return received
    raise Problem(f"there is no position {at}; the journal's head is at {head}")


def _as_corrected(entry: Entry, correction: Correction | None) -> Entry | None:
    return correction.replacement if correction else entry


def _folded(
    service: Service, key: str, through: int, every: list[Entry], counts: Callable[[Entry], bool]
) -> tuple[State, dict[str, str], dict[int, str]]:
    state, unreadable = dict[Table, dict[Key, Row]](), dict[int, str]()
    for fold in (folds := [_Fold(service, one, key, through, every) for one in service.registry.with_rows()]):
        own = list(filter(counts, fold.kept(every)))
        unreadable |= {entry.position: why for entry in own if (why := _why_unreadable(service, entry))}
        with fold.noting_errors():
            readable = (entry for entry in own if entry.position not in unreadable)
            state.update(fold_all(fold.projector, service.settings.calendar, readable))
    return state, {fold.projector.name: fold.error for fold in folds if fold.error}, unreadable


class _Steps:
    """The steps of one key. A corrected event shows its changes as corrected, and the correction shows no changes."""

    def __init__(self, service: Service, key: str, chosen: Filter, table: str | None) -> None:
        self._service, self._key, self._table, self._head = service, key, table, entries.head(service.database)
        projectors = service.registry.with_rows()
        self._projectors = [one for one in projectors if table is None or table in (t.name for t in one.tables)]
        if table is not None and not self._projectors:
            raise NotFound(f"no projector has a table called {table!r}")
        self._every = _events(service, key, self._head)
        self._effect = corrections.of_keys(service.database, {key: self._head})
        self.chosen = [place for place, entry in enumerate(self._every) if self._is_chosen(chosen, entry)]

    def _is_chosen(self, chosen: Filter, entry: Entry) -> bool:
        """An amended event matches both as sent and as amended. An unreadable event always matches."""
        last = self._head if chosen.to_position is None else chosen.to_position
        if not (chosen.from_position or 0) <= entry.position <= last:
            return False
        forms = filter(None, (entry, _as_corrected(entry, self._effect.get(entry.position))))
        codec = self._service.registry.parser.codec
        return any(chosen.matches_content(codec, one) for one in forms) or not _fields(self._service, entry)

    def at(self, places: Sequence[int]) -> Iterator[Step]:
        """The steps at `places`, which are ascending indexes into the key's events."""
        service, every, folded = self._service, self._every, 0
        folds = [_Fold(service, one, self._key, self._head, every) for one in self._projectors]
        for some in arrays.chunks(places, _STEPS_AT_ONCE):
            stored = browsing.at(service.database, (every[place].position for place in some))
            received = {one.position: one.received_at for one in stored}
            for place in some:
                for fold in folds:
                    fold.fast_forward(every[folded:place], partial(_why_unreadable, service))
                entry, folded = every[place], place + 1
                step = _step(service, folds, entry, self._effect.get(entry.position), received.get(entry.position))
                step.changes[:] = [change for change in step.changes if self._table in (None, change["table"])]
                if self._table is None or step.changes or step.left_out:
                    yield step


def steps(service: Service, key: str, chosen: Filter, table: str | None = None) -> Iterator[Step]:
    """The steps of the chosen events, in the journal's order."""
    own = _Steps(service, key, chosen, table)
    return own.at(own.chosen)


def page(service: Service, key: str, chosen: Filter, table: str | None, limit: int, newest_first: bool) -> list[Step]:
    """The first or last `limit` steps. Folds only run forwards, so the last are sought in ever longer tails."""
    own, size = _Steps(service, key, chosen, table), limit
    if not newest_first:
        return list(islice(own.at(own.chosen), limit))
    while len(found := list(own.at(own.chosen[-size:]))) < limit and size < len(own.chosen):
        size *= 4
    return found[::-1][:limit]


def _step(
    service: Service, folds: list[_Fold], entry: Entry, correction: Correction | None, received_at: datetime | None
) -> Step:
    effective, state = _as_corrected(entry, correction), counts_as(entry, correction) or "restored"
    unreadable = _why_unreadable(service, effective) if effective else None
    corrected: dict[str, str | None] | None = {"as": state, "by": correction.event_id} if correction else None
    sent = entry.position, entry.event_type, occurred_at(service, entry), _fields(service, entry)
    when = received_at, *_when(service, effective or entry)
    step = Step(*sent, [], {}, corrected, unreadable, *when, amended_fields(entry, correction))
    for fold in folds:
        if own := fold.as_corrected(entry):
            if not unreadable and not fold.reason_to_leave_out(entry):
                with fold.noting_errors():
                    step.changes.extend(map(_changed_row, fold.stepper.step([own])))
            if reason := fold.reason_to_leave_out(entry):
                step.left_out[fold.projector.name] = reason
    return step


def _when(service: Service, entry: Entry) -> tuple[datetime | None, date | None, str | None]:
    calendar = service.settings.calendar
    with suppress(Invalid):
        event = service.registry.parser.codec.envelope(entry.event_type, entry.text)
        zone = event.timezone or calendar.timezone
        return event.occurred_at, calendar.study_day(event.occurred_at, zone), zone
    return None, None, None


def point(what: str, text: str) -> Point:
    if (text := text.strip()).isdigit():
        return checked_serial("a position", text)
    if (found := time_or_day(f"{what} {text!r}", text)) is None:
        raise BadRequest(f"{what} {text!r} is no time or position; write 2026-05-04T12:00:00Z, 2026-05-04 or 1234")
    if not 1970 <= found.year < 9000:
        raise BadRequest(f"{what} {text!r} is outside the years 1970 to 8999")
    return found


def _changed_row(change: Change) -> ChangedRow:
    shown = (column for column in change.columns() if column[0] not in change.table.row.bookkeeping_columns)
    return ChangedRow(
        table=change.table.name,
        key=dict(zip(change.table.key, change.key, strict=True)),
        kind="new" if change.before is None else "deleted" if change.after is None else "changed",
        columns={name: {"before": before, "after": after} for name, before, after in shown},
    )


def by_table(state: State) -> dict[str, list[dict[str, Any]]]:
    tables = ((table.name, found) for table, found in state.items() if found)
    return {name: [asdict(found[key]) for key in sorted(found, key=sortable)] for name, found in tables}


def key_at(service: Service, position: int) -> str:
    if (event := lookup.at(service.database, position)) is None:
        raise NotFound(f"the journal has no event at position {position}")
    return event.ordering_key


def step_at(service: Service, key: str, position: int) -> Step:
    found = next(steps(service, key, Filter(from_position=position)), None)
    if not found or found.position != position:
        raise NotFound(f"the event at position {position} has just been merged or erased")
    return found
