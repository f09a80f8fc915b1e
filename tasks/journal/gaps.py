"""Gaps: aggregate versions that never arrived. Each append updates them, so listing them never scans the journal.

The table `aggregates` has these columns:

- `erased` holds the versions whose events were erased or dropped, as runs: first, last, first, last... They still count
  as received.
- `listed` is false while the aggregate has only erased versions. Its gaps are then not stored, because its id may name
  the person. It is NULL if an older release created the aggregate or has erased anyone since, because those releases
  did not record the versions that they erased.
- `trusted` is set once a device has sent a version. It is the highest version that came from any other sender.
- `sender` is the digest of the key that all the aggregate's events name, or NULL if they name several.

The gaps that `Senders.hides` are stored too, since a later version can confirm them. The view `shown_gaps` leaves them
out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from typing_extensions import TypedDict

from models.events.corrections import CORRECTIONS
from models.events.envelope import Event
from models.events.gaps import Run, Senders, joined, outside, still_missing
from models.events.keys import by_digest, digest_of
from models.events.parsed import Parsed
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.db.prepared import Frequent
from tasks.journal import tombstones

Version = tuple[str, int]  # An aggregate's id, and a version of it.

# Raises each aggregate's highest version, and returns what it was before.
_RAISE = Frequent("""
    INSERT INTO projection_engine.aggregates AS known (digest, highest, sender, trusted, listed)
    SELECT *, %s::boolean FROM unnest(%s::uuid[], %s::int[], %s::uuid[], %s::int[])
    ON CONFLICT (digest) DO UPDATE SET previous = known.highest, highest = greatest(known.highest, excluded.highest),
        sender = CASE WHEN known.sender = excluded.sender THEN known.sender END,
        trusted = CASE WHEN coalesce(known.trusted, excluded.trusted) IS NOT NULL
            THEN greatest(coalesce(known.trusted, known.highest), coalesce(excluded.trusted, excluded.highest)) END
    RETURNING replace(digest::text, '-', ''), previous, listed, erased IS NOT NULL, trusted IS NOT NULL
""")
_ERASED = """
    SELECT replace(digest::text, '-', ''), erased FROM projection_engine.aggregates
    WHERE digest = ANY(%s::uuid[]) AND erased IS NOT NULL
"""
_SET_ERASED = """
    UPDATE projection_engine.aggregates
    SET erased = ends::int[], listed = CASE WHEN %s AND NOT listed THEN true ELSE listed END
    FROM unnest(%s::uuid[], %s::text[]) sent (digest, ends) WHERE aggregates.digest = sent.digest
"""
# Deletes the gaps of the aggregates in which every version is either erased or missing.
_UNLIST = """
    WITH unlisted AS (
        UPDATE projection_engine.aggregates SET listed = false
        FROM unnest(%s::uuid[], %s::text[], %s::bigint[]) sent (digest, id, erased)
        WHERE aggregates.digest = sent.digest AND highest <= sent.erased + (
            SELECT coalesce(sum(missing_to - missing_from + 1), 0) FROM projection_engine.gaps WHERE aggregate_id = id
        ) RETURNING id
    ) DELETE FROM projection_engine.gaps WHERE aggregate_id = ANY(ARRAY(TABLE unlisted))
"""
_CLEAR = "DELETE FROM projection_engine.gaps WHERE aggregate_id = ANY(%s::text[])"
# Deletes and returns the gaps that hold these versions. Only the first gap that ends at or after a version can hold it.
_TAKE = """
    DELETE FROM projection_engine.gaps USING (
        SELECT DISTINCT hit.* FROM unnest(%s::text[], %s::int[]) sent (id, version), LATERAL (
            SELECT aggregate_id, missing_from, missing_to FROM projection_engine.gaps
            WHERE aggregate_id = id AND missing_to >= version ORDER BY missing_to LIMIT 1
        ) hit WHERE missing_from <= version
    ) filled
    WHERE (gaps.aggregate_id, gaps.missing_to) = (filled.aggregate_id, filled.missing_to)
    RETURNING gaps.aggregate_id, gaps.missing_from, gaps.missing_to, noticed_at, next_position
"""
_ADD = """
    INSERT INTO projection_engine.gaps (aggregate_id, missing_from, missing_to, noticed_at, digest, next_position)
    SELECT id, first, last, coalesce(at, now()), digest, position
    FROM unnest(%s::text[], %s::int[], %s::int[], %s::timestamptz[], %s::uuid[], %s::bigint[])
        sent (id, first, last, at, digest, position)
"""
_OLDER_THAN = "FROM projection_engine.shown_gaps WHERE noticed_at <= now() - %s * interval '1 second'"
_OLDEST = f"""
    SELECT aggregate_id, missing_from, missing_to, noticed_at,
           extract(epoch FROM now() - noticed_at)::float AS age_seconds, (
               SELECT next_position FROM projection_engine.gaps
               WHERE (aggregate_id, missing_to) = (shown_gaps.aggregate_id, shown_gaps.missing_to)
           )
    {_OLDER_THAN} ORDER BY noticed_at, aggregate_id, missing_from LIMIT %s OFFSET %s
"""


class Gap(TypedDict):
    aggregate_id: str
    missing_from: int
    missing_to: int
    noticed_at: datetime
    age_seconds: float


def version_of(event: Event) -> Version | None:
    if event.aggregate_version and event.aggregate_id is not None and type(event) not in CORRECTIONS:
        return event.aggregate_id, event.aggregate_version
    return None


def versions_of(events: Iterable[Event]) -> Iterator[Version]:
    return filter(None, map(version_of, events))


def columns_of(senders: Senders) -> tuple[str | None, int | None]:
    """The values of the columns `sender` and `trusted`."""
    return senders.key and digest_of(senders.key).hex(), senders.trusted if senders.has_device else None


def _by_aggregate(versions: Iterable[Version]) -> dict[str, list[int]]:
    found = defaultdict[str, list[int]](list)
    for aggregate_id, version in versions:
        found[aggregate_id].append(version)
    return found


def record(tx: Transaction, accepted: Sequence[Parsed], erased: Sequence[Parsed]) -> None:
    """Update the gaps for an append. Events that were dropped because their user is erased count as received."""
    _receive(tx, accepted, stored=True)
    if dropped := _by_aggregate(versions_of(one.event for one in erased)):
        _receive(tx, erased, stored=False)
        _add_erased(tx, dropped)


def _versions_and_senders(events: Iterable[Parsed]) -> tuple[dict[str, list[int]], dict[str, Senders]]:
    """Both are by aggregate, and in the same order. One pass makes both, since every appended event comes here."""
    versions, senders = dict[str, list[int]](), dict[str, Senders]()
    for one in events:
        if sent := version_of(one.event):
            aggregate_id, version = sent
            key, from_device = one.named_key, bool(one.message.attributes) and one.device_mark is not None
            if (known := senders.get(aggregate_id)) is None:
                known, versions[aggregate_id] = senders.setdefault(aggregate_id, Senders(key)), []
            known.add(key, version, from_device)
            versions[aggregate_id].append(version)
    return versions, senders


def _receive(tx: Transaction, events: Sequence[Parsed], *, stored: bool) -> None:
    received, senders = _versions_and_senders(events)
    if not (ids := by_digest(received)):
        return
    runs: list[tuple[str, int, int, datetime | None]] = []
    late, reused, unlisted = list[Version](), list[str](), dict[str, int]()
    highest, own = arrays.array(map(max, received.values())), arrays.columns(map(columns_of, senders.values()))
    raised = tx.rows(_RAISE, [stored, arrays.array(ids), highest, *own])
    # An aggregate that an older release created is like any other, unless such a release has erased someone.
    is_recorded = not stored and any(row[2] is None for row in raised) and not tombstones.any_legacy(tx)
    for digest, previous, listed, has_erased, _ in raised:
        versions = received[aggregate_id := ids[digest]]
        if stored and listed is False:
            versions.sort()
            unlisted[aggregate_id] = max(previous, versions[-1])
        elif versions != list(range(previous + 1, previous + 1 + len(versions))):
            versions.sort()
            late += [(aggregate_id, version) for version in versions if version < previous]
            if stored or listed or (listed is None and is_recorded):
                runs.append((aggregate_id, previous + 1, versions[-1], None))
            reused += [aggregate_id] if stored and has_erased and versions[0] <= previous else []
    taken = tx.rows(_TAKE, arrays.columns(late)) if late else []
    runs += (row[:4] for row in taken)
    if reused or unlisted:
        erased = erased_versions(tx, [*reused, *unlisted])
        runs += [(name, *run, None) for name, top in unlisted.items() for run in outside(erased.get(name, []), top)]
        rest = {name: [part for run in erased[name] for part in still_missing(run, received[name])] for name in erased}
        _set_erased(tx, rest, list_again=True)
        tx.run(_CLEAR, [arrays.array(unlisted)])  # An older release may have stored gaps for them.
    left = [(name, *run, at) for name, first, last, at in runs for run in still_missing((first, last), received[name])]
    if left:
        of_devices = {ids[row[0]]: row[0] for row in raised if row[4]}
        following = {(name, last): position for name, _, last, _, position in taken}
        following |= {(sent[0], sent[1] - 1): one.position for one in events if (sent := version_of(one.event))}
        tx.run(_ADD, arrays.columns((*gap, of_devices.get(gap[0]), following.get((gap[0], gap[2]))) for gap in left))


def erase(tx: Transaction, versions: Iterable[Version]) -> None:
    """Mark the versions of events about to be deleted as erased. It needs the append lock, and is idempotent."""
    if erased := _add_erased(tx, _by_aggregate(versions)):
        counts = (sum(last - first + 1 for first, last in runs) for runs in erased.values())
        tx.run(_UNLIST, [arrays.array(by_digest(erased)), arrays.array(erased), arrays.array(counts)])


def erased_versions(tx: Statements, aggregate_ids: Iterable[str]) -> dict[str, list[Run]]:
    """The runs of erased versions, for the aggregates that have any."""
    found = tx.rows(_ERASED, [arrays.array(ids := by_digest(aggregate_ids))])
    return {ids[digest]: list(zip(ends[::2], ends[1::2], strict=True)) for digest, ends in found}


def _add_erased(tx: Transaction, versions: Mapping[str, list[int]]) -> dict[str, list[Run]]:
    known = erased_versions(tx, versions)
    erased = {name: joined([*known.get(name, ()), *zip(own, own, strict=True)]) for name, own in versions.items()}
    _set_erased(tx, erased, list_again=False)
    return erased


def _set_erased(tx: Transaction, erased: Mapping[str, list[Run]], *, list_again: bool) -> None:
    ends = (arrays.array(end for run in runs for end in run) for runs in erased.values())
    tx.run(_SET_ERASED, [list_again, arrays.array(by_digest(erased)), arrays.array(ends)])


def oldest(tx: Statements, older_than: float, limit: int | None, offset: int = 0) -> list[tuple[Gap, int | None]]:
    """The oldest gaps, each with the position of the event that follows it."""
    return [(gap, gap.pop("next_position")) for gap in tx.records(_OLDEST, [older_than, limit, offset])]


def count(tx: Statements, older_than: float) -> int:
    return int(tx.value(f"SELECT count(*) {_OLDER_THAN}", [older_than]))
