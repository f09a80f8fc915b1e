"""What an extension declares, which is known before there is a service. Its hooks are in `extension`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from models.events.message import Entry
from models.projection.exports import Export
from models.projection.projector import Projector
from tasks.db.database import Transaction
from tasks.runtime.wakeups import Work


@dataclass(eq=False)
class Feeder(Projector):
    """A projector that keeps no rows. It passes every event to `feed` in the lane's transaction, and never refolds."""

    feed: Callable[[Transaction, Sequence[Entry]], None] = field(kw_only=True)

    @property
    def event_types(self) -> None:
        return None


@dataclass
class Manifest:
    queue: str | None = None
    needs_worker: bool = True  # Whether health reports it when no worker serves the queue.
    routed: str = ""  # A pattern for the names of the tasks that go to the queue.
    periodic: Mapping[str, float] = field(default_factory=dict)  # A task's name, and the seconds between its runs.
    feeders: Sequence[Feeder] = ()
    exports: Sequence[Export] = ()
    after_dead_letter: Sequence[Work] = ()  # Wake-ups to send when a dead letter is recorded.
    metrics: Mapping[str, tuple[tuple[str, ...], str]] = field(default_factory=dict)  # Labels and meaning, by name.
    default_fields: Mapping[str, Any] = field(default_factory=dict)  # Defaults for the fields of its `report`.
