"""The list of the archive's damaged segments: finding them, and noticing when they are repaired."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from redis import RedisError

from tasks.db import arrays
from tasks.db.database import Statements
from tasks.journal import archive, segments
from tasks.runtime.service import Service

_SEARCHED = "projections:segments-searched"  # The Redis key of the last id checked. Losing it restarts the search.
_AT_ONCE = 100  # Segments.
_SHOWN = 10

_ADD = "INSERT INTO projection_engine.damaged_segments SELECT unnest(%s::bigint[]) ORDER BY 1 ON CONFLICT DO NOTHING"
_SOME = "SELECT id FROM projection_engine.damaged_segments ORDER BY random() LIMIT %s"
_FORGET = "DELETE FROM projection_engine.damaged_segments WHERE id = %s"


def note(tx: Statements, errors: Iterable[str]) -> None:
    """Add the segments that these error texts name to the list."""
    if numbers := set(filter(None, map(segments.named_in, errors))):
        tx.run(_ADD, [arrays.array(numbers)])


def search(service: Service) -> None:
    """Check the next few segments, and start over after the last."""
    broker: Any = service.broker
    with suppress(RedisError):
        ids = archive.ids_from(service.database, int(broker.get(_SEARCHED) or 0) + 1, _AT_ONCE)
        note(service.database, map(segments.why_damaged, archive.damaged_among(service.database, ids)))
        broker.set(_SEARCHED, ids[-1] if len(ids) == _AT_ONCE else 0)


def _some_listed(tx: Statements) -> list[int]:
    return sorted(tx.values(_SOME, [_AT_ONCE]))


def lines(tx: Statements) -> list[str]:
    """A description of each damaged segment, for `status` and health."""
    damaged = archive.damaged_among(tx, _some_listed(tx))
    more = [f"at least {len(damaged) - _SHOWN} more segments are damaged"] if damaged[_SHOWN:] else []
    return [*map(segments.why_damaged, damaged[:_SHOWN]), *more]


def mended(tx: Statements) -> set[int]:
    """The segments, in a sample of the list, that can be read again or were deleted."""
    listed = _some_listed(tx)
    return set(listed).difference(archive.damaged_among(tx, listed))


def forget(tx: Statements, number: int) -> None:
    tx.run(_FORGET, [number])
