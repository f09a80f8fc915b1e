"""Tombstones: the digests of erased users, whose messages are dropped before anything is stored."""

from collections.abc import Iterable
from datetime import datetime

from models.events.keys import digest_of, user_key
from models.events.message import Rejection
from models.events.parsed import Parsed
from tasks.db import arrays
from tasks.db.database import Statements

_ADD = """
    INSERT INTO projection_engine.tombstones AS known (digest, ordering_key, person) VALUES (%s, %s, %s)
    ON CONFLICT (digest) DO UPDATE SET ordering_key = excluded.ordering_key, finished_at = NULL,
        started_at = CASE WHEN known.ordering_key IS NULL THEN now() ELSE known.started_at END,
        person = CASE WHEN known.person IS NOT NULL THEN excluded.person END
"""
_ADD_FINISHED = """
    INSERT INTO projection_engine.tombstones (digest, person, finished_at)
    SELECT digest, digest, now() FROM unnest(%s::uuid[]) digest ON CONFLICT DO NOTHING
"""
_BY_A_RELEASE = "SELECT EXISTS (SELECT FROM projection_engine.tombstones WHERE person IS NULL)"
_UNFINISHED = "SELECT ordering_key FROM projection_engine.tombstones WHERE ordering_key IS NOT NULL"
UNFINISHED_SINCE = "SELECT started_at FROM projection_engine.tombstones WHERE ordering_key IS NOT NULL ORDER BY 1"
_FINISH = """
    UPDATE projection_engine.tombstones SET ordering_key = NULL, finished_at = clock_timestamp() WHERE digest = %s
"""
_ERASED = """
    SELECT replace(digest::text, '-', '') FROM projection_engine.tombstones
    WHERE digest = ANY(%(digests)s::uuid[]) AND (%(since)s IS NULL OR coalesce(finished_at >= %(since)s, true))
"""


def add(tx: Statements, ordering_key: str, person_key: str | None = None) -> None:
    """The tombstone holds the key itself for now, so that an interrupted erasure can be resumed.

    `person_key` is the key that this one was merged into.
    """
    tx.run(_ADD, [digest_of(ordering_key).hex(), ordering_key, digest_of(person_key or ordering_key).hex()])


def any_by_a_release(tx: Statements) -> bool:
    """Such an erasure did not record which versions it removed."""
    return bool(tx.value(_BY_A_RELEASE))


def finish(tx: Statements, ordering_key: str) -> None:
    tx.run(_FINISH, [digest_of(ordering_key).hex()])


def digests(tx: Statements) -> list[str]:
    return tx.values("SELECT replace(digest::text, '-', '') FROM projection_engine.tombstones ORDER BY digest")


def add_finished(tx: Statements, hex_digests: Iterable[str]) -> None:
    tx.run(_ADD_FINISHED, [arrays.array(hex_digests)])


def unfinished(tx: Statements) -> list[str]:
    return tx.values(_UNFINISHED)


def erased(tx: Statements, ordering_keys: Iterable[str], since: datetime | None = None) -> set[str]:
    """Those of the keys that have a tombstone; with `since`, only if the erasure had not finished by then."""
    keys = {digest_of(key).hex(): key for key in set(ordering_keys)}
    return {keys[digest] for digest in tx.values(_ERASED, {"digests": arrays.array(keys), "since": since})}


def sift(
    tx: Statements, valid: list[Parsed], invalid: list[Rejection]
) -> tuple[list[Parsed], list[Rejection], list[Parsed]]:
    """The valid and invalid messages that may be stored, and the events that may not."""
    named = [set(map(user_key, rejection.user_ids)) for rejection in invalid]
    gone = erased(tx, {parsed.ordering_key for parsed in valid}.union(*named))
    dropped = {id(one): one for one in valid if one.ordering_key in gone} if gone else {}
    return (
        [parsed for parsed in valid if id(parsed) not in dropped] if dropped else valid,
        [rejection for rejection, keys in zip(invalid, named, strict=True) if keys.isdisjoint(gone)],
        list(dropped.values()),
    )
