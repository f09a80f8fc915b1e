"""Whether PostgreSQL's disk is full. Reads do not notice, so any process whose write fails says so in Redis.

Small writes can still fit into a table's free pages, and nobody may write at all. So only a probe can end it.
"""

from contextlib import suppress
from math import ceil
from typing import Any

from redis import Redis, RedisError

from tasks.db.database import Statements
from tasks.db.errors import DiskFull, Outage

_MET, _RECENT = "projections:disk_full", "projections:disk_full:recent"
# It spills 16 MB to a temporary file, which needs no privilege and adds nothing to the write-ahead log.
_PROBE = "SET LOCAL work_mem = '64kB'; SELECT count(*) FROM unnest(array_fill(repeat('x', 65536), ARRAY[256]))"


def record(broker: Redis, seconds: float, error: str) -> None:
    """No probe is made for that many seconds."""
    with suppress(RedisError):
        commands: Any = broker.pipeline()
        commands.set(_MET, error).set(_RECENT, 1, px=ceil(seconds * 1000)).execute()


def problem(broker: Redis, database: Statements) -> str | None:
    """None too if Redis is unavailable, which is reported on its own."""
    with suppress(RedisError):
        found: Any = broker.mget(_MET, _RECENT)
        if error := found[0] and (found[0].decode() if found[1] else _probe(database)):
            return f"PostgreSQL's disk is full: {error}; enlarge it, and repeat the requests that failed"
        if found[0]:
            broker.delete(_MET)
    return None


def _probe(database: Statements) -> str | None:
    with suppress(Outage):  # Such as `temp_file_limit`.
        try:
            database.run(_PROBE)
        except DiskFull as full:
            return str(full).partition(": ")[2]
    return None
