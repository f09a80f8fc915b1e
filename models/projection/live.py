"""Declaring a live projector: state in memory, and updates for whoever subscribes."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import datetime, timedelta
from typing import Any, Generic, TypeVar

from models.errors import BadDeclaration
from models.events.envelope import Event
from models.projection.projector import check_name, read_signature

State = TypeVar("State")
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(eq=False)
class Live(Generic[State]):
    """A projector that keeps its state in memory and streams updates to subscribers. It stores nothing.

    Each `projections serve` runs its own copy, which starts at the head of the journal and sees events in journal
    order. Nothing trims the state, so use a bounded structure such as a `deque` with `maxlen`. After an erasure, or an
    unmerge of users whose events it has mixed, the state is rebuilt from the last 20,000 events.

    Args:
        name: The `source` that a client of `/api/live` subscribes to.
        state: A function that returns the initial state.
        shared: Whether a user's token may receive the updates that other users' events cause.
    """

    name: str
    _: KW_ONLY
    state: Callable[[], State]
    shared: bool = False

    def __post_init__(self) -> None:
        check_name(name := self.name)
        if not callable(self.state):
            raise BadDeclaration(f"projector {name}: state must be a function that makes the state, such as state=list")
        self.shared = self.shared is True
        self.folds: dict[type[Event], list[Callable[..., Any]]] = {}

    def on(self, function: Function) -> Function:
        """Decorate a `function` to add it as a fold: `def fold(event: AnEvent, state: State, now: datetime)`.

        `now` is the time at which the journal received the event. Any result but `None` goes to the subscribers as
        JSON. A fold that raises skips that event. A fold on `Event` itself sees every type.
        """
        event_classes, rest = read_signature(function)
        if len(rest) != 2:
            raise BadDeclaration(f"{function.__name__} must take an event, the state and the time")
        for event_class in event_classes:
            self.folds.setdefault(event_class, []).append(function)
        return function

    def apply(self, event: Event, state: State, now: datetime) -> list[Any]:
        """Fold one event and return its updates. A fold on `Event` itself sees every type."""
        folds = [fold for kind, folds in self.folds.items() if kind in (type(event), Event) for fold in folds]
        return [update for fold in folds if (update := fold(event, state, now)) is not None]


@dataclass(eq=False, kw_only=True)
class Summary(Live[State]):
    """A `Live` projector that sends a report once a second, and runs only while it has subscribers.

    Args:
        window: It starts by folding the events of this recent period.
        report: A function `report(state, now)`, whose result is sent.
    """

    window: timedelta
    report: Callable[[State, datetime], Any]
