"""The database's part of the service's timing. `tasks.runtime.timing` has the rest."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import ConfigDict, Field, with_config

# PostgreSQL and Redis count in milliseconds, and a timeout of 0 would turn PostgreSQL's limit off.
Seconds = Annotated[float, Field(ge=0.001, le=86_400, allow_inf_nan=False)]
SecondsOrZero = Annotated[float, Field(ge=0, le=86_400, allow_inf_nan=False)]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True, kw_only=True)
class DatabaseTiming:
    """In seconds."""

    lock_wait: Seconds = 10  # The longest wait for a lock. The append lock gets three times as long.
    brief_lock_wait: Seconds = 0.5  # For work that beat starts again, which must not keep its process from other work.
    plan_lifetime: SecondsOrZero = 5  # A prepared plan that was made for a small table can be slow on a large one.

    monitor_tick: Seconds = 0.5  # Between the connection monitor's looks at the statements that are waiting.
    monitor_quiet: Seconds = 2  # The silence after which it asks the server about a statement.
    monitor_uncounted: Seconds = 15  # The same where the system counts no bytes, so that a transfer looks like silence.
    monitor_confirm: Seconds = 1  # It asks twice, since the result may have been on its way the first time.
    monitor_probe: Seconds = 5  # How long the server may take to answer the monitor.
    monitor_unreachable: Seconds = 15  # The silence that is allowed while new connections hang too.
    monitor_unknown: Seconds = 120  # The same while the server cannot be asked, as when PgBouncer's pool is full.
