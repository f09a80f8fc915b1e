"""The append lock.

With a bare sequence, a slow transaction could commit position 10 after a reader had passed 11, and the event would be
skipped for good. So appenders take turns: each locks the head's row, numbers its events from there, and commits.
"""

from collections import Counter
from dataclasses import dataclass

from psycopg2.extras import Json

from tasks.database import Busy, Transaction
from tasks.service import Service

_LOCK = """
    SAVEPOINT waiting; SET LOCAL lock_timeout = '2s';
    SELECT position, has_tombstones, tallies FROM projection_engine.head FOR UPDATE
"""
_MOVE = "UPDATE projection_engine.head SET position = %s, has_tombstones = %s, tallies = %s"


@dataclass
class Head:
    position: int
    has_tombstones: bool
    tallies: Counter[str]

    def save(self, tx: Transaction) -> None:
        tx.run(_MOVE, [self.position, self.has_tombstones, Json(self.tallies)])


def lock(service: Service, tx: Transaction) -> Head:
    """Wait for as long as it takes, but not for a holder that is frozen."""
    while True:
        try:
            position, has_tombstones, tallies = tx.row(_LOCK)
        except Busy:
            tx.run("ROLLBACK TO waiting; RELEASE waiting")
            service.database.cut_off_frozen()
        else:
            tx.run("RELEASE waiting; SET LOCAL lock_timeout = DEFAULT")
            return Head(position, has_tombstones, Counter(tallies))
