"""Whether PostgreSQL's disk is full. Reads still succeed then, so a process whose write fails records it in Redis.

Only a probe clears the record. A successful write proves nothing, because it may have fitted into a table's free pages.
"""

from contextlib import suppress
from math import ceil
from typing import Any

from redis import Redis, RedisError

from tasks.db.database import Statements
from tasks.db.errors import DiskFull, Outage

_ERROR, _RECENT = "projections:disk_full", "projections:disk_full:recent"
# This query spills 16 MB to a temporary file, which needs no privilege and adds nothing to the write-ahead log.
_PROBE = "SET LOCAL work_mem = '64kB'; SELECT count(*) FROM unnest(array_fill(repeat('x', 65536), ARRAY[256]))"


def record(broker: Redis, seconds: float, error: str) -> None:
    """Report the disk as full for at least `seconds`. After that, `problem` probes it."""
    with suppress(RedisError):
        commands: Any = broker.pipeline()
        commands.set(_ERROR, error).set(_RECENT, 1, px=ceil(seconds * 1000)).execute()


def problem(broker: Redis, database: Statements) -> str | None:
    """A message if the disk is full. None if it is not, or if Redis is unavailable, which is reported separately."""
    with suppress(RedisError):
        found: Any = broker.mget(_ERROR, _RECENT)
        if error := found[0] and (found[0].decode() if found[1] else _probe(database)):
            return f"PostgreSQL's disk is full: {error}; enlarge it, and repeat the requests that failed"
        if found[0]:
            broker.delete(_ERROR)
    return None


def _probe(database: Statements) -> str | None:
    with suppress(Outage):  # Another failure, such as reaching `temp_file_limit`, is not a full disk.
        try:
            database.run(_PROBE)
        except DiskFull as full:
            return str(full).partition(": ")[2]
    return None
