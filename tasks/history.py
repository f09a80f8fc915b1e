"""One ordering key through time: its rows at some point, and what each event changed. Nothing is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from operator import itemgetter
from typing import Any

from models.documents import fields_of
from models.event import Event
from models.folding import Change, Entry, Folding, State, differences, time_order
from models.parsing import decoder_of
from models.projector import Projector
from tasks import checkpoints, entries, refold
from tasks.errors import Outage, Problem
from tasks.refolding import discards
from tasks.service import Service

_RECEIVED_BY = """
    SELECT received_at FROM projection_engine.journal WHERE position <= %s ORDER BY position DESC LIMIT 1
"""


@dataclass(frozen=True)
class Past:
    state: State
    instant: datetime
    left_out: dict[str, str]  # The projectors that cannot fold these events, and why.


@dataclass(frozen=True)
class Step:
    position: int
    event_type: str
    occurred_at: datetime
    event: dict[str, Any]
    changes: list[Change]
    left_out: dict[str, str]  # The projectors that have not applied it: "discarded", "waiting", or an error.


class _Fold:
    """A projector's rows for the key, event by event, as far as the projector itself has got."""

    def __init__(self, service: Service, projector: Projector, key: str) -> None:
        self.projector = projector
        self.error: str | None = None
        with self.noting_errors():
            checkpoints.check_may_write(service, service.database, projector)
        self.folding = Folding(projector, service.settings.calendar)
        self._through = refold.positions(service.database, projector, [key]).get(key, 0)
        self._discarded = discards(service.database, projector, [key]).get(key, set())
        self._applied: list[tuple[str, Entry]] = []

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """One projector's trouble does not hide what the others did."""
        try:
            yield
        except Outage:
            raise
        except Exception as error:
            self.error = str(error) if isinstance(error, Problem) else f"its fold raises {error!r}"

    def handles(self, entry: Entry) -> bool:
        return entry.event_type in (self.projector.event_types or ())

    def reason_to_leave_out(self, entry: Entry) -> str | None:
        if entry.position in self._discarded:
            return "discarded"
        return "waiting" if entry.position > self._through else self.error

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
            self._applied.append((order := time_order(event), entry))
            if len(self._applied) > 1 and order < self._applied[-2][0]:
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
        self._applied.sort(key=itemgetter(0))
        for _, entry in self._applied:
            self.folding.apply(self.folding.decode(entry))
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
    state: State = {}
    for fold in (folds := _folds(service, key)):
        with fold.noting_errors():
            state |= fold.apply_all(own)
    return Past(state, instant, {fold.projector.name: fold.error for fold in folds if fold.error})


def steps(service: Service, key: str) -> Iterator[Step]:
    """In the journal's order, which is the order in which the tables changed."""
    folds, envelope = _folds(service, key), decoder_of(Event)
    for entry in _entries(service, key, entries.head(service.database)):
        step = Step(entry.position, entry.event_type, envelope(entry.text).occurred_at, fields_of(entry.text), [], {})
        for fold in (fold for fold in folds if fold.handles(entry)):
            if not fold.reason_to_leave_out(entry):
                with fold.noting_errors():
                    step.changes.extend(fold.apply(entry))
            if reason := fold.reason_to_leave_out(entry):
                step.left_out[fold.projector.name] = reason
        yield step
