"""Why each background task last failed, for `status` and health. It is in Redis, since PostgreSQL may be the cause."""

from contextlib import suppress
from typing import Any

from msgspec import Struct, json
from redis import Redis, RedisError

WAITING = "waiting"  # In place of a task: events wait for a strict projector.
INBOX = "inbox"  # The same: a runner cannot move some of the inbox's entries.
SERVER_FULL = "server full"  # The same: a server has reached a limit on streams or waits, which is the cause.
UNAUTHENTICATED = "unauthenticated"  # The same: a push had no valid token, or push is off. Anyone can cause it.
_KEY = "projections:troubles"
_KEPT_SECONDS = 3600  # At least. All troubles share the key, so a brief one must not make the others expire.


class Trouble(Struct):
    task: str
    projector: str | None
    cause: str
    until: float = 0  # By Redis's clock.


def record(broker: Redis, name: str, trouble: Trouble, seconds: float) -> None:
    """It shows until the task of that name succeeds, or has not failed for that many seconds."""
    with suppress(RedisError):
        clock: Any = broker.time()
        trouble.until = clock[0] + seconds
        commands: Any = broker.pipeline(transaction=False)
        commands.hset(_KEY, name, json.encode(trouble)).expire(_KEY, round(max(seconds, _KEPT_SECONDS))).execute()


def clear(broker: Redis, name: str) -> None:
    with suppress(RedisError):
        broker.hdel(_KEY, name)


def current(broker: Redis) -> list[Trouble]:
    """Empty if Redis is unavailable, which is reported on its own."""
    commands: Any = broker.pipeline(transaction=False)
    try:
        (now, _), recorded = commands.time().hvals(_KEY).execute()
    except RedisError:
        return []
    return [trouble for text in sorted(recorded) if (trouble := json.decode(text, type=Trouble)).until > now]
