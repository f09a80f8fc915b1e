"""Versions that never arrived. They are kept up to date with each append, so asking never scans the journal."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from models.events.corrections import CORRECTIONS
from models.events.gaps import still_missing
from models.events.keys import digest_of
from models.events.parsed import Parsed
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.db.prepared import Frequent

# Raises each aggregate's highest version, and returns what it was before.
_RAISE = Frequent("""
    INSERT INTO projection_engine.aggregates AS known (digest, highest) SELECT * FROM unnest(%s::uuid[], %s::int[])
    ON CONFLICT (digest) DO UPDATE SET previous = known.highest, highest = greatest(known.highest, excluded.highest)
    RETURNING replace(digest::text, '-', ''), previous
""")
# Takes out the gaps that hold any of these versions: each lies in the first gap that ends at or after it, or in none.
_TAKE = """
    DELETE FROM projection_engine.gaps USING (
        SELECT DISTINCT hit.* FROM unnest(%s::text[], %s::int[]) sent (id, version), LATERAL (
            SELECT aggregate_id, missing_from, missing_to FROM projection_engine.gaps
            WHERE aggregate_id = id AND missing_to >= version ORDER BY missing_to LIMIT 1
        ) hit WHERE missing_from <= version
    ) filled
    WHERE (gaps.aggregate_id, gaps.missing_to) = (filled.aggregate_id, filled.missing_to)
    RETURNING gaps.aggregate_id, gaps.missing_from, gaps.missing_to, noticed_at
"""
_ADD = """
    INSERT INTO projection_engine.gaps (aggregate_id, missing_from, missing_to, noticed_at)
    SELECT id, first, last, coalesce(noticed_at, now())
    FROM unnest(%s::text[], %s::int[], %s::int[], %s::timestamptz[]) sent (id, first, last, noticed_at)
"""
_OLDER_THAN = "FROM projection_engine.gaps WHERE noticed_at <= now() - %s * interval '1 second'"
_OLDEST = f"""
    SELECT aggregate_id, missing_from, missing_to, noticed_at,
           extract(epoch FROM now() - noticed_at)::float AS age_seconds
    {_OLDER_THAN} ORDER BY noticed_at, aggregate_id, missing_from LIMIT %s OFFSET %s
"""


def record(tx: Transaction, accepted: Sequence[Parsed], erased: Sequence[Parsed]) -> None:
    """An erased user's dropped events count as received, and open no gap."""
    _record(tx, accepted, may_open=True)
    _record(tx, erased, may_open=False)


def _record(tx: Transaction, events: Sequence[Parsed], *, may_open: bool) -> None:
    received: dict[str, list[int]] = defaultdict(list)
    for parsed in events:
        if (
            (event := parsed.event).aggregate_version
            and event.aggregate_id is not None
            and type(event) not in CORRECTIONS
        ):
            received[event.aggregate_id].append(event.aggregate_version)
    if not received:
        return
    ids = {digest_of(aggregate_id).hex(): aggregate_id for aggregate_id in received}
    runs: list[tuple[str, int, int, datetime | None]] = []
    late: list[tuple[str, int]] = []
    for digest, previous in tx.rows(_RAISE, [arrays.array(ids), arrays.array(map(max, received.values()))]):
        versions = received[aggregate_id := ids[digest]]
        if versions != list(range(previous + 1, previous + 1 + len(versions))):
            versions.sort()
            late += [(aggregate_id, version) for version in versions if version < previous]
            runs += [(aggregate_id, previous + 1, versions[-1], None)] if may_open else []
    if late:
        runs += tx.rows(_TAKE, arrays.columns(late))
    left = [(name, *run, at) for name, first, last, at in runs for run in still_missing((first, last), received[name])]
    if left:
        tx.run(_ADD, arrays.columns(left))


def forget(tx: Transaction, aggregate_ids: Iterable[str]) -> None:
    tx.run("DELETE FROM projection_engine.gaps WHERE aggregate_id = ANY(%s::text[])", [arrays.array(aggregate_ids)])


def oldest(tx: Statements, older_than: float, limit: int | None, offset: int = 0) -> list[dict[str, Any]]:
    return tx.records(_OLDEST, [older_than, limit, offset])


def count(tx: Statements, older_than: float) -> int:
    return int(tx.value(f"SELECT count(*) {_OLDER_THAN}", [older_than]))
