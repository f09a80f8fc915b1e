"""What Redis's errors mean for an operator."""

from redis import exceptions

from tasks.db.errors import Outage

OLDEST_REDIS = (6, 2)  # kombu uses commands that older versions lack.
FULL = "it is full (at `maxmemory`); free memory or raise the limit"
_CAUSES: dict[type[Exception], str] = {
    exceptions.OutOfMemoryError: FULL,
    exceptions.ReadOnlyError: "it is a read-only replica; the URL must name the primary",
    exceptions.AuthenticationError: "it refuses the login; check the user and password in the URL",
}
_CANNOT_SAVE = "it refuses writes because it cannot save to its disk (MISCONF); see its log"


def redis_outage(error: Exception) -> Outage:
    cause = _CANNOT_SAVE if "MISCONF" in str(error) else _CAUSES.get(type(error))
    outage = Outage(f"Redis is not available: {cause or error}")
    return outage.public() if cause else outage
