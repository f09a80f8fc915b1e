"""Works out which events to refold after a late event, for a projector with `time_order="field"`.

A *part* is one value of that field, such as one card. The result must equal a fold of all the key's events in time
order. A fold of single rows stays within one part, so parts affect each other only through an event whose fold takes a
list of all rows. Such an event belongs to the special part `EVERY`.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from msgspec import NODEFAULT
from msgspec.structs import fields

from models.events.calendar import Calendar
from models.events.codec import upcaster_of
from models.events.envelope import Event, Id, by_type_name
from models.projection.binding import SEVERAL
from models.projection.driver import Decoded
from models.projection.projector import Projector

EVERY = object()


class Plan(NamedTuple):
    """The events to fold for one ordering key. Each list is in time order, and no part is in both lists."""

    from_empty: list[Decoded]
    onto_stored: list[Decoded]


class Parts:
    def __init__(self, projector: Projector, calendar: Calendar) -> None:
        self._name, self._calendar = str(projector.time_order), calendar
        self._derive = getattr(projector.tables[0].row, f"{self._name}_of", None)
        self._of_every = {kind for kind, folds in projector.folds.items() if folds[0].lists}
        self._is_verbatim = not self._derive and all(
            map(self._has_part_verbatim, projector.folds.keys() - self._of_every)
        )
        self.types_of_every = list(by_type_name(self._of_every))

    def of(self, event: Event) -> Any:
        if type(event) in self._of_every:
            return EVERY
        part = self._derive(event, self._calendar) if self._derive else getattr(event, self._name)
        if type(part) in SEVERAL:
            raise TypeError("the event is in several parts")
        return part

    def texts(self, parts: Collection[Any]) -> list[str] | None:
        """Substrings of which the JSON of every event in these parts contains one. None if events must be decoded."""
        return ["\\", *parts] if self._is_verbatim and all(type(part) is str and part for part in parts) else None

    def _has_part_verbatim(self, kind: type[Event]) -> bool:
        own = (one for one in fields(kind) if one.name == self._name and one.default_factory is NODEFAULT)
        plain = any(one.type in (Id, Id | None, str, str | None) and one.default in (NODEFAULT, None) for one in own)
        return plain and not upcaster_of(kind) and not hasattr(kind, "__post_init__")


def plan(history: Sequence[tuple[Any, Decoded]], first_new: int) -> Plan:
    """Split a key's events into those to refold from empty rows and those to apply to the stored rows.

    `history` pairs each event with its part, in time order. It covers `EVERY` and the parts that have a new event. The
    stored rows reflect the events before the position `first_new`. No event from that position on belongs to `EVERY`.
    """
    begun, late = set[Any](), set[Any]()
    for part, (entry, _) in history:
        if entry.position >= first_new:
            begun.add(part)
        elif part is EVERY:
            late |= begun
        elif part in begun:
            late.add(part)
    found = Plan([], [])
    for part, pair in history:
        if part in late or (part is EVERY and found.from_empty):
            found.from_empty.append(pair)
        elif pair[0].position >= first_new:
            found.onto_stored.append(pair)
    return found
