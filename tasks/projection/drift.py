"""Drift: the rows and records that a check found to differ from the journal, until a later check finds them right.

Drift is counted for each key's digest, so that a check of one user clears only that user's count.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from models.events.keys import digest_of
from tasks.db import arrays
from tasks.db.database import Statements

_OF_NO_KEY = "0" * 32  # Drift that belongs to no key. Only a check of everything clears it.

_TOTALS = "SELECT name, sum(rows)::bigint FROM projection_engine.drift GROUP BY name"
_RECORD = """
    INSERT INTO projection_engine.drift SELECT %s, * FROM unnest(%s::uuid[], %s::bigint[])
    ON CONFLICT (name, digest) DO UPDATE SET rows = excluded.rows
"""
_KNOWN = """
    FROM projection_engine.drift WHERE name = %(name)s AND (%(digests)s::uuid[] IS NULL OR digest = ANY(%(digests)s))
"""


def totals(tx: Statements) -> Counter[str]:
    """The number of drifted rows for each projector or derived table, and for the engine's own records."""
    return Counter(dict(tx.rows(_TOTALS)))


def record(tx: Statements, name: str, rows: Mapping[str | None, int] | Mapping[str, int]) -> None:
    """`rows` gives the number of drifted rows for each ordering key."""
    if found := sorted((digest_of(key).hex() if key else _OF_NO_KEY, count) for key, count in rows.items() if count):
        tx.run(_RECORD, [name, *arrays.columns(found)])


def clear(tx: Statements, name: str, keys: Collection[str] | None = None) -> None:
    """Clear the drift of these keys, or of all keys. If there is none, nothing is written."""
    asked = {"name": name, "digests": None if keys is None else arrays.array(digest_of(key).hex() for key in keys)}
    if tx.value(f"SELECT EXISTS (SELECT {_KNOWN})", asked):
        tx.run(f"DELETE {_KNOWN}", asked)
