"""One ordering key through time: its rows at some point, and what each event changed. Nothing is written."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from models.documents import fields_of
from models.event import Event
from models.folding import Change, Entry, Folding, State, differences, time_order
from models.parsing import decoder_of
from models.projector import Projector
from tasks import checkpoints, entries, refold
from tasks.errors import Problem
from tasks.history import discards
from tasks.service import Service

_RECEIVED_BY = """
    SELECT received_at FROM projection_engine.journal WHERE position <= %s ORDER BY position DESC LIMIT 1
"""


@dataclass(frozen=True)
class Past:
    state: State
    instant: datetime


@dataclass(frozen=True)
class Step:
    position: int
    event_type: str
    occurred_at: datetime
    event: dict[str, Any]
    changes: list[Change]
    left_out: dict[str, str]  # The projectors that have not applied it: "discarded" or "waiting".


class _Fold:
    """A projector's rows for the key, event by event, as far as the projector itself has got."""

    def __init__(self, service: Service, projector: Projector, key: str) -> None:
        checkpoints.check_may_write(service, service.database, projector)
        self.projector = projector
        self.folding = Folding(projector, service.settings.calendar)
        self._through = refold.positions(service.database, projector, [key]).get(key, 0)
        self._discarded = discards(service.database, projector, [key]).get(key, set())
        self._applied: list[Event] = []

    def handles(self, entry: Entry) -> bool:
        return entry.event_type in (self.projector.event_types or ())

    def reason_to_leave_out(self, entry: Entry) -> str | None:
        return (
            "discarded" if entry.position in self._discarded else "waiting" if entry.position > self._through else None
        )

    def apply_all(self, own: list[Entry]) -> State:
        events = [
            self.folding.decode(entry) for entry in own if self.handles(entry) and not self.reason_to_leave_out(entry)
        ]
        for event in sorted(events, key=time_order) if self.projector.time_order else events:
            self.folding.apply(event)
        return self.folding.take()

    def apply(self, entry: Entry) -> list[Change]:
        event = self.folding.decode(entry)
        if self.projector.time_order:
            self._applied.append(event)
            if len(self._applied) > 1 and time_order(event) < time_order(self._applied[-2]):
                return self._apply_late()
        touched = self.folding.keys([event])
        before = self._copy(touched)
        self.folding.apply(event)
        return list(differences(before, self._copy(touched)))

    def _copy(self, keys: dict[Any, set[Any]]) -> State:
        held = self.folding.rows
        return {
            table: {key: table.copy(held[table][key]) for key in own if key in held[table]}
            for table, own in keys.items()
        }

    def _apply_late(self) -> list[Change]:
        before = self.folding.take()
        self._applied.sort(key=time_order)
        for event in self._applied:
            self.folding.apply(event)
        return list(differences(before, self._copy({table: set(rows) for table, rows in self.folding.rows.items()})))


def _entries(service: Service, key: str, through: int) -> Iterator[Entry]:
    return (entry for page in entries.of_keys(service.database, None, {key: (0, through)}) for entry in page)


def _folds(service: Service, key: str) -> list[_Fold]:
    return [_Fold(service, projector, key) for projector in service.registry.with_rows()]


def past(service: Service, key: str, at: datetime | int) -> Past:
    """From the events up to a position, or from those that had occurred by a time."""
    head, envelope = entries.head(service.database), decoder_of(Event)
    if isinstance(at, datetime):
        instant, own = at, [entry for entry in _entries(service, key, head) if envelope(entry.text).occurred_at <= at]
    elif 1 <= at <= head and (instant := service.database.value(_RECEIVED_BY, [at])):
        own = list(_entries(service, key, at))
    else:
        raise Problem(f"there is no position {at}; the journal's head is at {head}")
    return Past({table: rows for fold in _folds(service, key) for table, rows in fold.apply_all(own).items()}, instant)


def steps(service: Service, key: str) -> Iterator[Step]:
    """In the journal's order, which is the order in which the tables changed."""
    folds, envelope = _folds(service, key), decoder_of(Event)
    for entry in _entries(service, key, entries.head(service.database)):
        step = Step(entry.position, entry.event_type, envelope(entry.text).occurred_at, fields_of(entry.text), [], {})
        for fold in (fold for fold in folds if fold.handles(entry)):
            if reason := fold.reason_to_leave_out(entry):
                step.left_out[fold.projector.name] = reason
            else:
                step.changes.extend(fold.apply(entry))
        yield step
