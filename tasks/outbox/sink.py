"""What the delivery loop runs: destinations, their sinks, and each sink's rounds of work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from tasks.outbox.calls import Calls, Line, Send
from tasks.outbox.policy import Outcomes, Pace, Policy
from tasks.runtime.service import Service


@dataclass(frozen=True)
class Round:
    """A sink's next batches. `send` is called for each, outside any transaction.

    Either `send` or `settle` must remove the finished work from the sink's table, or it is sent again.
    """

    lines: Sequence[Line] = ()  # One for each key whose order must be kept.
    send: Send = lambda batch: None
    # Records the outcomes, and returns how many items were delivered.
    settle: Callable[[Outcomes], int] = lambda outcomes: sum(len(batch) for batch, error in outcomes if not error)
    more: bool = False  # Whether another round may have work.
    # Gives the final outcomes. It may repeat calls first.
    review: Callable[[Calls], Outcomes] = lambda calls: calls.outcomes


@dataclass(frozen=True)
class Sink:
    name: str
    take: Callable[[Service, Pace], Round]
    policy: Policy
    # SQL for the time of the next work: NULL if there is none, and -infinity if it need not wait for a backoff. Without
    # this SQL the sink runs in every pass, and causes a wake-up only at the end of a backoff.
    due: str | None = None
    arguments: Sequence[object] = ()  # The parameters of `due`.


@dataclass(frozen=True)
class Destination:
    """An outside service. Its sinks share one task, one lock and one connection, and each has a thread."""

    name: str  # Also the name of its lock.
    queue: str
    sinks: Sequence[Sink]
    seconds: float  # After this long a pass starts no further round.
    silence: float = 0  # How long a round's calls may take. A holder that is silent for longer loses the lock.
    recheck: float = 1  # While one sink is slow, the others look for new work this often.
    longest: float = inf  # They stop looking after this many seconds, so that the pass ends.
    hold: float | None = None  # After this long, the task frees its pool process and a thread goes on.
    gather: float = 0  # If set, that thread makes a pass at this interval for as long as work keeps coming.
    has_status: bool = False  # Whether its extension reports its failures. If not, `waking.failures` does.
    before: Callable[[Service], object] = lambda service: None  # Runs at the start of each pass, under the lock.
    after: Callable[[Service], bool] = lambda service: False  # Runs at the end. Returns whether more work is left.
