"""Which events were imported, by `ingest` or as declared history. Their arrival does not show that a user is active."""

from bisect import bisect_right
from collections.abc import Sequence
from datetime import datetime
from operator import itemgetter

from models.events import history
from models.events.gaps import joined
from models.events.parsed import Parsed
from tasks.db import arrays
from tasks.db.database import Statements, Transaction

_ADD = "INSERT INTO projection_engine.imports (first, last) SELECT * FROM unnest(%s::bigint[], %s::bigint[])"
_BEFORE = "SELECT first, last FROM projection_engine.imports WHERE imported_at <= coalesce(%s, now()) ORDER BY first"


def record(tx: Transaction, events: Sequence[Parsed]) -> None:
    """Record the positions of the imported events among these."""
    own = [one.position for one in events if one.message.imported or (one.history and history.is_declared(one.message))]
    if own:
        is_one_run = own[-1] - own[0] < len(own)
        tx.queue(_ADD, arrays.columns([(own[0], own[-1])] if is_one_run else joined(zip(own, own, strict=True))))


class Imported:
    """The set of positions that were imported before a time, or before now if that is None."""

    def __init__(self, tx: Statements, before: datetime | None) -> None:
        self._runs = tx.rows(_BEFORE, [before])

    def __contains__(self, position: int) -> bool:
        after = bisect_right(self._runs, position, key=itemgetter(0))
        return bool(after and position <= self._runs[after - 1][1])
