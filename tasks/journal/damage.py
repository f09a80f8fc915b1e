"""Finding the archive's damaged segments, and noticing when one is mended.

Redis holds the list, because most readers that meet one cannot write to PostgreSQL. If it is lost, the search makes it
again.
"""

from contextlib import suppress
from typing import Any

from redis import RedisError

from tasks.journal import archive, segments
from tasks.runtime.service import Service

_KNOWN, _SEARCHED = "projections:damaged-segments", "projections:segments-searched"
_AT_ONCE = 100  # Segments.
_SHOWN = 10


def note(service: Service, cause: str) -> None:
    with suppress(RedisError):
        if (number := segments.named_in(cause)) is not None:
            service.heartbeats.broker.sadd(_KNOWN, number)


def search(service: Service) -> None:
    """Check the next few segments. After the last it begins again."""
    broker: Any = service.heartbeats.broker
    with suppress(RedisError):
        ids = archive.ids_from(service.database, int(broker.get(_SEARCHED) or 0) + 1, _AT_ONCE)
        if damaged := archive.damaged_among(service.database, ids):
            broker.sadd(_KNOWN, *damaged)
        broker.set(_SEARCHED, ids[-1] if len(ids) == _AT_ONCE else 0)


def _checked_again(service: Service) -> tuple[list[int], list[int]]:
    """Some of the known ones: those that are still damaged, and those that are mended or gone."""
    broker: Any = service.heartbeats.broker
    try:
        known = sorted(map(int, broker.srandmember(_KNOWN, _AT_ONCE)))
    except RedisError:
        return [], []
    damaged = archive.damaged_among(service.database, known)
    return damaged, [number for number in known if number not in damaged]


def lines(service: Service) -> list[str]:
    """For `status` and health."""
    damaged = _checked_again(service)[0]
    more = [f"at least {len(damaged) - _SHOWN} more segments are damaged"] if damaged[_SHOWN:] else []
    return [*map(segments.why_damaged, damaged[:_SHOWN]), *more]


def mended(service: Service) -> list[int]:
    return _checked_again(service)[1]


def forget(service: Service, number: int) -> None:
    with suppress(RedisError):
        service.heartbeats.broker.srem(_KNOWN, number)
