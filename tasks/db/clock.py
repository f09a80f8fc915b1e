"""The database's clock, which is the only one that all of a fleet's machines share."""

from datetime import datetime, timedelta
from math import inf
from time import monotonic
from weakref import WeakKeyDictionary

from tasks.db.database import Database

_FRESH_SECONDS = 5
_readings = WeakKeyDictionary[Database, tuple[datetime, float]]()


def now(database: Database) -> datetime:
    """Counted on from a recent reading, so that most calls cost no round trip. Do not call it in a transaction."""
    read, at = _readings.get(database, (None, -inf))
    if read is None or monotonic() - at > _FRESH_SECONDS:
        read, at = _readings[database] = database.value("SELECT clock_timestamp()"), monotonic()
    return read + timedelta(seconds=monotonic() - at)
