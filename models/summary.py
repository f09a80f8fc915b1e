"""A live projector that only sums up the last minutes, and so need not run while nobody is looking."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from models.live import Live, State


class Summary(Live[State]):
    """With its first subscriber it starts from the events of the last `window`. Each second, `report` is its update."""

    def __init__(
        self, name: str, *, state: Callable[[], State], window: timedelta, report: Callable[[State, datetime], Any]
    ) -> None:
        super().__init__(name, state=state)
        self.window = window
        self.report = report
