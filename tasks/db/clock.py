"""The database's clock, which is the only clock that all machines of a fleet share."""

from datetime import datetime, timedelta
from math import inf
from time import monotonic

from tasks.db.database import Database


class Clock:
    def __init__(self) -> None:
        self._reading: tuple[datetime | None, float] = None, -inf

    def now(self, database: Database, max_age: float) -> datetime:
        """The last reading plus the time since then, so that most calls need no round trip."""
        read, at = self._reading
        if read is None or monotonic() - at >= max_age:
            read, at = self._reading = database.value("SELECT clock_timestamp()"), monotonic()
        return read + timedelta(seconds=monotonic() - at)
