"""Tombstones: the digests of erased users, whose messages are dropped before anything is stored."""

from collections.abc import Iterable
from datetime import datetime

from models.documents import users_named
from models.keys import digest_of, user_key
from models.message import Rejection
from models.parsing import Parsed
from tasks import arrays
from tasks.database import Statements

_ERASED = """
    SELECT replace(digest::text, '-', '') FROM projection_engine.tombstones
    WHERE digest = ANY(%(digests)s::uuid[]) AND (%(since)s IS NULL OR coalesce(finished_at >= %(since)s, true))
"""


def erased(tx: Statements, ordering_keys: Iterable[str], since: datetime | None = None) -> set[str]:
    """Those of the keys that have a tombstone; with `since`, only if the erasure had not finished by then."""
    keys = {digest_of(key).hex(): key for key in set(ordering_keys)}
    return {keys[digest] for digest in tx.values(_ERASED, {"digests": arrays.array(keys), "since": since})}


def sift(
    tx: Statements, valid: list[Parsed], invalid: list[Rejection]
) -> tuple[list[Parsed], list[Rejection], list[Parsed]]:
    """The valid and invalid messages that may be stored, and the events that may not."""
    named = [set(map(user_key, users_named(rejection.message.data))) for rejection in invalid]
    gone = erased(tx, {parsed.ordering_key for parsed in valid}.union(*named))
    return (
        [parsed for parsed in valid if parsed.ordering_key not in gone],
        [rejection for rejection, keys in zip(invalid, named, strict=True) if keys.isdisjoint(gone)],
        [parsed for parsed in valid if parsed.ordering_key in gone],
    )
