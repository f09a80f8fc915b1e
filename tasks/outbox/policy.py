"""How a sink is called, and how it backs off."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

from models.events.concealing import masked_text
from models.projection.reactions import RetryAfter
from tasks.db.errors import Outage, Problem

Outcomes = list[tuple[Sequence[Any], BaseException | None]]  # What each call sent, and its error.

_THROTTLED_FIRST, _THROTTLED_LAST = 12, 3  # Multiples of the policy's delays.


class Halve(Problem):
    """An item of the batch is at fault. The batch is split until that item is alone, and the others are still sent."""


class TooLarge(Halve):
    """The batch is too large. It is split as for `Halve`, and later batches are kept smaller."""


class Throttled(Problem):
    """A quota is used up. The sink waits longer than after an outage, and its batches are halved."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    first_delay: float = 1  # The backoff after a failed round. It doubles up to `last_delay`.
    last_delay: float = 5
    batch_size: int = 1
    regrow: float = 0  # Halved batches double again after this long.
    seconds: float = inf  # After this long a round starts no further call.
    time_limit: float = inf  # For one call. A client with timeouts of its own needs none.
    concurrency: int = 1
    items_wait: bool = False  # Items have their own retry times, so the loop applies no backoff to the sink.


@dataclass(frozen=True)
class Pace:
    """A sink's backoff and batch size, which follow from how its last rounds went."""

    failures: int = 0  # Consecutive failed rounds.
    problem: str | None = None  # Erasures do not clear this text, so it must not name a user.
    batch_limit: int | None = None
    wait: float = 0  # The seconds that are left of its backoff.
    age: float = field(default=inf, compare=False)  # Seconds since the pace last changed.

    def batch_size(self, policy: Policy) -> int:
        """After a failure, one item goes first as a probe."""
        return 1 if self.failures else min(self.batch_limit or policy.batch_size, policy.batch_size)

    def after(self, policy: Policy, outcomes: Outcomes) -> "Pace":
        limit = min(self.batch_limit or policy.batch_size, policy.batch_size)
        batch, error = next((one for one in reversed(outcomes) if one[1]), ((), None))
        if isinstance(error, TooLarge) and len(batch) > 1:
            return Pace(batch_limit=len(batch) // 2)
        if error is None or isinstance(error, Halve):  # The receiver works, even if it refused an item.
            limit *= 2 if self.age > policy.regrow and not self.failures else 1
            return Pace(batch_limit=limit if limit < policy.batch_size else None)
        first, last = (_THROTTLED_FIRST, _THROTTLED_LAST) if isinstance(error, Throttled) else (1, 1)
        wait = min(first * policy.first_delay * (1 << min(self.failures, 40)), last * policy.last_delay)
        # Too large a request can show as a dropped connection, so an outage halves the batches too.
        shrinks = isinstance(error, Throttled) or (isinstance(error, Outage) and len(batch) > 1)
        return Pace(self.failures + 1, cause_of(error), max(1, limit // 2) if shrinks else self.batch_limit, wait)


def cause_of(error: BaseException) -> str:
    """Describes an error for health and the log. A foreign error may quote user data, so only its class is named."""
    return masked_text(error)[:1000] if isinstance(error, Problem | RetryAfter) else type(error).__name__
