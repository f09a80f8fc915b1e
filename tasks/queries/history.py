"""One ordering key through time: its rows at some point, and what each event changed. Nothing is written."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import partial
from typing import Any, Literal

from msgspec.structs import asdict
from typing_extensions import TypedDict

from models.errors import Invalid
from models.events.concealing import told
from models.events.corrections import Correction
from models.events.message import Entry
from models.projection.changes import Change, State
from models.projection.columns import sortable
from models.projection.driver import counted
from models.projection.projector import Projector
from models.projection.row import Key, Row, Table
from models.projection.stepping import Stepper, fold_all
from tasks.db import rows
from tasks.db.arguments import checked_serial
from tasks.db.errors import BadRequest, NotFound, Outage, Problem
from tasks.journal import corrections, entries, lookup
from tasks.projection import checkpoints, discards, reconcile
from tasks.projection.from_scratch import may_repeat
from tasks.queries.event_filter import Filter
from tasks.queries.stored_events import occurred_at, state_of
from tasks.runtime.service import Service


@dataclass(frozen=True)
class Past:
    state: State
    instant: datetime
    left_out: dict[str, str]  # The projectors that cannot fold these events, and why.
    unreadable: dict[int, str]  # The events that are left out because they cannot be decoded, by position, and why.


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
    left_out: dict[str, str]  # The projectors that have not applied it: "discarded", "waiting", or an error.
    corrected: dict[str, str | None] | None  # `as` voided or amended, and `by` which event.
    unreadable: str | None  # Why it cannot be decoded. The later steps' changes are then those without it.


class _Fold:
    """A projector's rows for the key, event by event, as far as the projector itself has got."""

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
        self._repeats = set[int]()  # The positions of the events that count as an earlier one.
        self._places = dict[int, int]()  # By position: where a refold takes the event.
        if may_repeat(service.database, [key], self._effect) or any(one.refolds for one in every):
            own = list(filter(None, map(self.as_corrected, every)))
            self._places = {one.position: place for place, one in enumerate(counted(projector, own, [key]))}
            self._repeats = {one.position for one in own} - self._places.keys()

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """One projector's trouble does not hide what the others did."""
        try:
            yield
        except Outage:
            raise
        except Exception as error:
            self.error = str(error) if isinstance(error, Problem) else f"its fold raises {told(error, repr)}"

    def as_corrected(self, entry: Entry) -> Entry | None:
        """None if the projector has nothing to fold in its place."""
        meant = self._effect[entry.position].replacement if entry.position in self._effect else entry
        return meant if meant and meant.event_type in self._types and entry.position not in self._repeats else None

    def reason_to_leave_out(self, entry: Entry) -> str | None:
        if entry.position in self._discarded:
            return "discarded"
        return "waiting" if entry.position > self._through else self.error

    def kept(self, own: Iterable[Entry]) -> list[Entry]:
        found = (entry for entry in map(self.as_corrected, own) if entry and not self.reason_to_leave_out(entry))
        return sorted(found, key=lambda entry: self._places.get(entry.position, 0))

    def pass_over(self, own: list[Entry], unreadable: Callable[[Entry], object]) -> None:
        """Apply events whose changes nobody asked for, which is much quicker in one step."""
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


def past(service: Service, key: str, at: datetime | int) -> Past:
    """From the events up to a position, or from those that, as corrected, had occurred by a time."""
    head = entries.head(service.database)
    instant = at if isinstance(at, datetime) else 1 <= at <= head and lookup.received_by(service.database, at)
    if not instant:
        raise Problem(f"there is no position {at}; the journal's head is at {head}")
    through, state, unreadable = at if isinstance(at, int) else head, dict[Table, dict[Key, Row]](), dict[int, str]()
    every = _events(service, key, through)
    for fold in (folds := [_Fold(service, one, key, through, every) for one in service.registry.with_rows()]):
        own = [one for one in fold.kept(every) if isinstance(at, int) or (occurred_at(service, one) or at) <= at]
        unreadable |= {entry.position: why for entry in own if (why := _why_unreadable(service, entry))}
        with fold.noting_errors():
            readable = (entry for entry in own if entry.position not in unreadable)
            state.update(fold_all(fold.projector, service.settings.calendar, readable))
    return Past(state, instant, {fold.projector.name: fold.error for fold in folds if fold.error}, unreadable)


def steps(service: Service, key: str, chosen: Filter | None = None, table: str | None = None) -> Iterator[Step]:
    """In the journal's order. A corrected event shows what it changes as corrected, and its correction nothing."""
    head, codec = entries.head(service.database), service.registry.parser.codec
    projectors = [one for one in service.registry.with_rows() if table is None or table in (t.name for t in one.tables)]
    if table is not None and not projectors:
        raise NotFound(f"no projector has a table called {table!r}")
    every = _events(service, key, head)
    folds, effect = (
        [_Fold(service, one, key, head, every) for one in projectors],
        corrections.of_keys(service.database, {key: head}),
    )
    passed = list[Entry]()
    for entry in every:
        if chosen and (
            entry.position < (chosen.from_position or 0)
            or (not chosen.matches_content(codec, entry) and _fields(service, entry))
        ):
            passed.append(entry)
            continue
        for fold in folds if passed else ():
            fold.pass_over(passed, partial(_why_unreadable, service))
        passed, step = [], _step(service, folds, entry, effect.get(entry.position))
        step.changes[:] = [change for change in step.changes if table in (None, change["table"])]
        if table is None or step.changes or step.left_out:
            yield step


def _step(service: Service, folds: list[_Fold], entry: Entry, correction: Correction | None) -> Step:
    meant = correction.replacement if correction else entry
    unreadable = _why_unreadable(service, meant) if meant else None
    corrected = {"as": state_of(correction), "by": correction.event_id} if correction else None
    at, fields = occurred_at(service, entry), _fields(service, entry)
    step = Step(entry.position, entry.event_type, at, fields, [], {}, corrected, unreadable)
    for fold in folds:
        if own := fold.as_corrected(entry):
            if not unreadable and not fold.reason_to_leave_out(entry):
                with fold.noting_errors():
                    step.changes.extend(map(_changed_row, fold.stepper.step([own])))
            if reason := fold.reason_to_leave_out(entry):
                step.left_out[fold.projector.name] = reason
    return step


def point(service: Service, what: str, text: str) -> datetime | int:
    """A bare date is the end of that study day in STUDY_TIMEZONE."""
    if (text := text.strip()).isdigit():
        return checked_serial("a position", text)
    try:
        if len(text) <= len("2026-05-04"):
            begins = service.settings.calendar.start_of(date.fromisoformat(text), None)
            instant = begins + timedelta(days=1, microseconds=-1)
        else:
            instant = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise BadRequest(
            f"{what} {text!r} is no time or position; write 2026-05-04T12:00:00Z, 2026-05-04 or 1234"
        ) from None
    if instant.tzinfo is None:
        raise BadRequest(f"{what} {text!r} has no UTC offset; add Z or +09:00")
    if not 1970 <= instant.year < 9000:
        raise BadRequest(f"{what} {text!r} is outside the years 1970 to 8999")
    return instant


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
