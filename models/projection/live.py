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
    """`state` makes the state when a server starts; the projector then sees each event that is committed."""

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
        """Add a fold: `def fold(event: AnEvent, state: State, now: datetime)`. What it returns is an update."""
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
    """Runs only while it has subscribers, starting from the events of the last `window`. It reports once a second."""

    window: timedelta
    report: Callable[[State, datetime], Any]
