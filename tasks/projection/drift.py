"""Drift: the rows and records that a check found to differ from the journal, until a later check finds them right.

It is kept by the digest of each key, so that a check of one user settles that user's share and no other's.
"""

from collections import Counter
from collections.abc import Collection, Mapping

from models.events.keys import digest_of
from tasks.db import arrays
from tasks.db.database import Statements

_OF_NO_KEY = "0" * 32  # Only a check of everything settles it.

_TOTALS = "SELECT name, sum(rows)::bigint FROM projection_engine.drift GROUP BY name"
_RECORD = """
    INSERT INTO projection_engine.drift SELECT %s, * FROM unnest(%s::uuid[], %s::bigint[])
    ON CONFLICT (name, digest) DO UPDATE SET rows = excluded.rows
"""
_KNOWN = """
    FROM projection_engine.drift WHERE name = %(name)s AND (%(digests)s::uuid[] IS NULL OR digest = ANY(%(digests)s))
"""


def totals(tx: Statements) -> Counter[str]:
    """By the name of a projector or derived table, or that of the engine's own records."""
    return Counter(dict(tx.rows(_TOTALS)))


def record(tx: Statements, name: str, rows: Mapping[str | None, int] | Mapping[str, int]) -> None:
    """By ordering key."""
    if found := sorted((digest_of(key).hex() if key else _OF_NO_KEY, count) for key, count in rows.items() if count):
        tx.run(_RECORD, [name, *arrays.columns(found)])


def clear(tx: Statements, name: str, keys: Collection[str] | None = None) -> None:
    """That of these keys, or all. Where there is none, it writes nothing."""
    asked = {"name": name, "digests": None if keys is None else arrays.array(digest_of(key).hex() for key in keys)}
    if tx.value(f"SELECT EXISTS (SELECT {_KNOWN})", asked):
        tx.run(f"DELETE {_KNOWN}", asked)
