"""Tombstones: the digests of erased keys, whose messages are dropped before anything is stored.

A tombstone has three stages. It is *unfinished* while the engine deletes the key's data, *pending* while a copy such as
BigQuery still holds the key, and then *released*, when only its digest stays. Only a released key can be readmitted. A
person who was erased for inactivity is readmitted automatically on release.
"""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

from models.events.keys import by_digest, digest_of
from tasks.db import arrays
from tasks.db.database import Statements, Transaction
from tasks.journal import aliases
from tasks.journal.append_lock import Head

_ADD = """
    INSERT INTO projection_engine.tombstones AS known (digest, ordering_key, person, part_of, returns_from)
    SELECT *, %s, %s::timestamptz FROM unnest(%s::uuid[], %s::text[], %s::uuid[])
    ON CONFLICT (digest) DO UPDATE SET ordering_key = excluded.ordering_key, finished_at = NULL, readmitted_at = NULL,
        part_of = coalesce(excluded.part_of, known.part_of),
        returns_from = CASE WHEN excluded.returns_from < known.readmitted_at THEN known.readmitted_at
                            ELSE excluded.returns_from END,
        started_at = CASE WHEN known.ordering_key IS NULL THEN now() ELSE known.started_at END,
        person = CASE WHEN known.person IS NOT NULL AND known.ordering_key IS NULL THEN excluded.person
                      ELSE known.person END
"""
_ADD_FINISHED = """
    INSERT INTO projection_engine.tombstones (digest, person, finished_at, readmitted_at, returns_from)
    SELECT digest, digest, now(), since, CASE WHEN digest = ANY(%s::uuid[]) THEN since END
    FROM unnest(%s::uuid[], %s::timestamptz[]) sent (digest, since)
    ON CONFLICT DO NOTHING
"""
_ANY_LEGACY = "SELECT EXISTS (SELECT FROM projection_engine.tombstones WHERE person IS NULL)"
_NAMED = "FROM projection_engine.tombstones WHERE ordering_key IS NOT NULL"
_UNFINISHED = f"SELECT ordering_key {_NAMED} AND finished_at IS NULL"
_PENDING = f"SELECT ordering_key, extract(epoch FROM now() - started_at)::float {_NAMED} AND finished_at IS NOT NULL"
_TIMES = f"SELECT ordering_key, started_at, coalesce(finished_at, now()) {_NAMED} AND ordering_key = ANY(%s::text[])"
UNFINISHED_SINCE = f"SELECT started_at {_NAMED} AND finished_at IS NULL ORDER BY 1"
# A tombstone that began later belongs to an id that came back as a separate person, so it is left out.
_OF_PERSON = f"""
    SELECT ordering_key {_NAMED} AND EXISTS (
        SELECT FROM projection_engine.tombstones own WHERE own.digest = %s AND own.started_at >= tombstones.started_at
            AND coalesce(own.person, own.digest) = coalesce(tombstones.person, tombstones.digest)
    ) ORDER BY 1
"""
_FINISH = """
    UPDATE projection_engine.tombstones SET ordering_key = key, finished_at = clock_timestamp()
    FROM unnest(%s::uuid[], %s::text[]) sent (digest, key) WHERE tombstones.digest = sent.digest
"""
_RELEASE = """
    UPDATE projection_engine.tombstones
    SET ordering_key = NULL, former_keys = NULL, part_of = NULL, readmitted_at = coalesce(readmitted_at, returns_from)
    WHERE ordering_key = ANY(%s::text[]) AND finished_at IS NOT NULL
"""
_ADD_FORMER = """
    UPDATE projection_engine.tombstones SET former_keys = ARRAY(SELECT DISTINCT unnest(former_keys || %s::text[]))
    WHERE digest = %s
"""
_FORGET_FORMER = """
    UPDATE projection_engine.tombstones
    SET former_keys = ARRAY(SELECT unnest(former_keys) EXCEPT SELECT unnest(%(keys)s::text[]))
    WHERE ordering_key IS NOT NULL AND former_keys && %(keys)s::text[]
"""
_FORMER = f"SELECT ordering_key, former_keys {_NAMED} AND ordering_key = ANY(%s::text[]) AND former_keys <> '{{}}'"
_COUNT = "UPDATE projection_engine.head SET erasures = erasures + 1"
_REOPEN = "UPDATE projection_engine.tombstones SET ordering_key = %s, finished_at = NULL WHERE digest = %s"
_HEX = "replace(digest::text, '-', '')"
_ERASED = f"""
    SELECT {_HEX} FROM projection_engine.tombstones WHERE digest = ANY(%(digests)s::uuid[])
        AND CASE WHEN %(since)s IS NULL THEN readmitted_at IS NULL ELSE coalesce(finished_at >= %(since)s, true) END
"""
_FINISHED = f"""
    SELECT {_HEX} FROM projection_engine.tombstones
    WHERE digest = ANY(%s::uuid[]) AND finished_at IS NOT NULL AND readmitted_at IS NULL AND returns_from IS NULL
"""
_INACTIVE = f"""
    SELECT {_HEX}, returns_from FROM projection_engine.tombstones
    WHERE digest = ANY(%s::uuid[]) AND returns_from IS NOT NULL
"""
_PART_OF = f"SELECT ordering_key, coalesce(person, digest)::text {_NAMED} AND part_of = %s"
_READMISSIONS = f"SELECT {_HEX}, readmitted_at FROM projection_engine.tombstones WHERE digest = ANY(%s::uuid[])"
_ALL = f"""
    SELECT {_HEX}, coalesce(readmitted_at, returns_from), returns_from IS NOT NULL FROM projection_engine.tombstones
    ORDER BY 2 NULLS FIRST, digest
"""
_READMIT = """
    UPDATE projection_engine.tombstones SET readmitted_at = coalesce(readmitted_at, %s, clock_timestamp())
    WHERE digest = %s AND ordering_key IS NULL RETURNING readmitted_at
"""


def add(
    tx: Transaction,
    locked: Head,
    ordering_keys: Collection[str],
    part_of: str | None = None,
    returns_from: datetime | None = None,
) -> list[str]:
    """Add tombstones for all the keys of these people, and return those keys. The caller saves `locked`.

    A tombstone holds the key itself until its release, so that an interrupted erasure can be resumed.
    """
    if owners := aliases.of_people(tx, ordering_keys):
        rows = ((digest_of(key).hex(), key, digest_of(owner).hex()) for key, owner in owners.items())
        tx.run(_ADD, [part_of, returns_from, *arrays.columns(rows)])
        aliases.forget(tx, set(owners.values()))
        locked.has_tombstones = True
    return list(owners)


def any_legacy(tx: Statements) -> bool:
    """Whether an older release erased anyone. Those releases did not record which aggregate versions they removed."""
    return bool(tx.value(_ANY_LEGACY))


def finish(tx: Statements, ordering_keys: Collection[str]) -> None:
    """Record that the engine has deleted the keys' data. A mirror or another copy may still have it."""
    tx.run(_FINISH, arrays.columns(by_digest(ordering_keys).items()))
    tx.run(_FORGET_FORMER, {"keys": arrays.array(ordering_keys)})


def reopen(tx: Statements, ordering_key: str) -> None:
    """Make a tombstone unfinished again, because more of the key's data was found."""
    tx.run(_REOPEN, [ordering_key, digest_of(ordering_key).hex()])


def finished(tx: Statements, ordering_keys: Iterable[str]) -> set[str]:
    """The keys, among these, that were erased on request and whose data the engine has deleted."""
    keys = by_digest(ordering_keys)
    return {keys[digest] for digest in tx.values(_FINISHED, [arrays.array(keys)])}


def inactive(tx: Statements, ordering_keys: Iterable[str]) -> dict[str, datetime]:
    """The keys, among these, that were last erased for inactivity, each with the time from which it may return."""
    keys = by_digest(ordering_keys)
    return {keys[digest]: since for digest, since in tx.rows(_INACTIVE, [arrays.array(keys)])} if keys else {}


def part_of(tx: Statements, name: str) -> dict[str, str]:
    """The unreleased keys of a mass erasure, each with a digest that identifies its person."""
    return dict(tx.rows(_PART_OF, [name]))


def pending(tx: Statements) -> dict[str, float]:
    """The keys whose tombstones are pending, with the seconds since each erasure began."""
    return dict(tx.rows(_PENDING))


def times(tx: Statements, ordering_keys: Iterable[str]) -> dict[str, tuple[datetime, datetime]]:
    """When each unreleased key's erasure began, and when it finished or, if it has not, the present time."""
    return {key: (started, finished) for key, started, finished in tx.rows(_TIMES, [arrays.array(ordering_keys)])}


def release(tx: Statements, ordering_keys: Iterable[str]) -> None:
    """Keep only the digests of these keys, which nothing holds any more."""
    tx.run(_RELEASE, [arrays.array(ordering_keys)])


def add_former_keys(tx: Statements, ordering_key: str, others: Iterable[str]) -> None:
    tx.run(_ADD_FORMER, [arrays.array(others), digest_of(ordering_key).hex()])


def former_keys(tx: Statements, ordering_keys: Iterable[str]) -> dict[str, list[str]]:
    """Maps each key to the users that it may once have been merged into. Keys with no such users are left out."""
    return dict(tx.rows(_FORMER, [arrays.array(ordering_keys)]))


def of_person(tx: Statements, ordering_key: str) -> list[str]:
    """This key, and the unreleased keys that were erased as the same person."""
    return list(dict.fromkeys([ordering_key, *tx.values(_OF_PERSON, [digest_of(ordering_key).hex()])]))


def count_erasure(tx: Statements) -> None:
    """Record that data was removed from the journal. It needs the append lock."""
    tx.run(_COUNT)


def erasures(tx: Statements) -> int:
    """A counter of removals. Anything read from the journal before it last rose may hold erased data."""
    return int(tx.value("SELECT erasures FROM projection_engine.head"))


def digests(tx: Statements) -> list[tuple[str, datetime | None, bool]]:
    """Each tombstone's digest, readmission time, and whether it was for inactivity. Banned keys come first."""
    return tx.rows(_ALL)


def add_finished(tx: Statements, found: Mapping[str, datetime | None], of_inactive: Iterable[str] = ()) -> None:
    """Import the `digests` of another deployment. An existing tombstone stays as it is."""
    tx.run(_ADD_FINISHED, [arrays.array(of_inactive), arrays.array(found), arrays.array(found.values())])


def unfinished(tx: Statements) -> list[str]:
    return tx.values(_UNFINISHED)


def erased(tx: Statements, ordering_keys: Iterable[str], since: datetime | None = None) -> set[str]:
    """The keys, among these, that are erased and not readmitted.

    With `since`, it gives instead the keys whose erasure had not finished by that time.
    """
    keys = by_digest(set(ordering_keys))
    return {keys[digest] for digest in tx.values(_ERASED, {"digests": arrays.array(keys), "since": since})}


def readmissions(tx: Statements, ordering_keys: Iterable[str]) -> dict[str, datetime | None]:
    """Maps each key that has a tombstone to the time of its readmission, or to None if it is not readmitted."""
    keys = by_digest(set(ordering_keys))
    return {keys[digest]: since for digest, since in tx.rows(_READMISSIONS, [arrays.array(keys)])}


def readmit(tx: Statements, ordering_key: str, since: datetime | None) -> datetime | None:
    """Readmit a key, under the append lock. Returns the time of readmission, or None if the erasure is not complete."""
    found: datetime | None = tx.value(_READMIT, [since, digest_of(ordering_key).hex()])
    return found
