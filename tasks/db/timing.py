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

    # PostgreSQL
    lock_wait: Seconds = 10
    """The longest wait for a lock. An append waits three times as long for the append lock."""
    brief_lock_wait: Seconds = 0.5
    """The longest wait for a lock in background work, which is tried again later."""
    plan_lifetime: SecondsOrZero = 5
    """How long a prepared statement's plan is kept. A plan that was made for a small table can be slow later."""

    monitor_tick: Seconds = 0.5
    """How often the connection monitor checks the statements that are waiting for an answer."""
    monitor_quiet: Seconds = 2
    """How long a connection may be silent before the monitor asks the server about its statement."""
    monitor_uncounted: Seconds = 15
    """The same limit on systems other than Linux, where a long transfer cannot be told from silence."""
    monitor_confirm: Seconds = 1
    """How long the monitor waits to ask again before it drops a connection, in case the result was on its way."""
    monitor_probe: Seconds = 5
    """How long the server may take to answer the monitor."""
    monitor_unreachable: Seconds = 15
    """How long a connection may be silent while new connections hang too."""
    monitor_unknown: Seconds = 120
    """How long a connection may be silent while the server cannot be asked, as when PgBouncer's pool is full."""
