"""What the loop is given. A sink is a function that takes the next round of its work, and a policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf

from tasks.outbox.calls import Calls, Line, Send
from tasks.outbox.policy import Outcomes, Pace, Policy
from tasks.runtime.service import Service


@dataclass(frozen=True)
class Round:
    """`send` is called for each batch, outside any transaction. It or `settle` clears the work, or else it repeats."""

    lines: Sequence[Line] = ()  # One for each key whose order must be kept.
    send: Send = lambda batch: None
    # Returns how many items were delivered.
    settle: Callable[[Outcomes], int] = lambda outcomes: sum(len(batch) for batch, error in outcomes if not error)
    more: bool = False  # Whether another round may have work.
    review: Callable[[Calls], Outcomes] = lambda calls: calls.outcomes  # It may call again before it judges them.


@dataclass(frozen=True)
class Sink:
    name: str
    take: Callable[[Service, Pace], Round]
    policy: Policy
    # SQL for the time of its next work, which is NULL if it has none and -infinity if that need not wait for a backoff.
    # Without it, the sink is asked in every pass, and wakes nobody but to end its backoff.
    due: str | None = None
    arguments: Sequence[object] = ()


@dataclass(frozen=True)
class Destination:
    """An outside service. Its sinks share one task, one lock and one connection, and each has a thread."""

    name: str  # Also that of its lock.
    queue: str
    sinks: Sequence[Sink]
    seconds: float  # After this long a pass starts no further round.
    silence: float = 0  # How long a round's calls may take. The lock ends with a process that is silent for longer.
    recheck: float = 1  # While one sink is slow, the others look for new work this often,
    longest: float = inf  # for up to this long.
    hold: float | None = None  # The task then leaves the work to a thread, and frees its pool process.
    gather: float = 0  # If set, that thread stays while work keeps coming, and makes a pass this often.
    has_status: bool = False  # Its extension reports its failures. Otherwise they count as those of a task.
    before: Callable[[Service], object] = lambda service: None  # Under the lock, at the start of each pass.
    after: Callable[[Service], bool] = lambda service: False  # At its end. Returns whether it has more to do.
