"""Why each background task last failed, for `status` and health. It is in Redis, since PostgreSQL may be the cause."""

from contextlib import suppress
from typing import Any

from msgspec import Struct, json
from redis import Redis, RedisError

# Values of `Trouble.task` for work that is not a Celery task.
WAITING = "waiting"  # Events wait for a strict projector.
INBOX = "inbox"  # A runner cannot move some of the inbox's entries.
SERVER_FULL = "server full"  # A server has reached a limit on streams or waits. The cause names the limit.
UNAUTHENTICATED = "unauthenticated"  # A push had no valid token, or push is off. Anyone can cause this.

_KEY = "projections:troubles"
_KEPT_SECONDS = 3600  # The key's shortest lifetime, so that a brief trouble does not make the others expire.


class Trouble(Struct):
    task: str
    projector: str | None
    cause: str
    until: float = 0  # When the record expires, by Redis's clock.


def record(broker: Redis, name: str, trouble: Trouble, seconds: float) -> None:
    """Report the trouble for `seconds`, or until `clear` is called with the same name."""
    with suppress(RedisError):
        clock: Any = broker.time()
        trouble.until = clock[0] + seconds
        commands: Any = broker.pipeline(transaction=False)
        commands.hset(_KEY, name, json.encode(trouble)).expire(_KEY, round(max(seconds, _KEPT_SECONDS))).execute()


def clear(broker: Redis, name: str) -> None:
    with suppress(RedisError):
        broker.hdel(_KEY, name)


def current(broker: Redis) -> list[Trouble]:
    """Empty if Redis is unavailable, which is reported separately."""
    commands: Any = broker.pipeline(transaction=False)
    try:
        (now, _), recorded = commands.time().hvals(_KEY).execute()
    except RedisError:
        return []
    return [trouble for text in sorted(recorded) if (trouble := json.decode(text, type=Trouble)).until > now]
