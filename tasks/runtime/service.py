"""Everything that the engine's functions are handed. `workers.bootstrap` makes it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TypeVar

from redis import Redis

from models.projection.projector import Projector
from tasks.broker.heartbeats import Heartbeats
from tasks.db.clock import Clock
from tasks.db.database import Database, Transaction
from tasks.db.fair_lock import FairLock
from tasks.runtime.registry import Registry
from tasks.runtime.settings import EngineSettings
from tasks.runtime.timing import Timing
from tasks.runtime.wakeups import Wake, Work

Part = TypeVar("Part")


@dataclass(frozen=True)
class Worker:
    """What a process knows of the worker that it belongs to, and what it has learned of the projectors."""

    projectors: Sequence[Projector] = ()
    processes: int = 1  # How many of the pool can work at once.
    apart_until: dict[str, float] = field(default_factory=dict)  # See `tasks.projection.shared_step`.
    reduced_sizes: dict[str, int] = field(default_factory=dict)  # After PostgreSQL cancelled a statement as too slow.


@dataclass(frozen=True)
class Service:
    settings: EngineSettings
    registry: Registry
    database: Database
    wake: Wake
    broker: Redis
    heartbeats: Heartbeats
    cache: Redis
    clock: Clock = field(default_factory=Clock)
    expendable: bool = False  # True in a worker's pool process, which is replaced if it is ended to stop a fold.
    worker: Worker = field(default_factory=Worker)
    # Threads queue here rather than at the append lock, where each would hold a connection that the first one needs.
    append_turn: FairLock = field(default_factory=FairLock)
    hindered: set[str] = field(default_factory=set)  # The inline projectors whose last step in an append could not run.
    logged_at: dict[str, float] = field(default_factory=dict)  # When each recent failure of a task was logged.

    @property
    def timing(self) -> Timing:
        return self.settings.timing

    def settings_as(self, kind: type[Part]) -> Part:
        """An integration's view of the settings, which the bootstrap has combined with the engine's."""
        assert isinstance(self.settings, kind)
        return self.settings

    def extension(self, kind: type[Part]) -> Part:
        return next(one for one in self.registry.extensions if isinstance(one, kind))

    @contextmanager
    def exclusively(
        self, name: str, *, wait: bool = False, idle: float = 0, pause: float = 0
    ) -> Iterator["Service | None"]:
        """This service on one connection that holds a named lock. See `Database.exclusively`."""
        with self.database.exclusively(name, wait=wait, idle=idle, pause=pause) as session:
            yield replace(self, database=session) if session else None

    def with_short_lock_timeout(self, lock_wait: float = 0) -> "Service":
        """For background work, which is started again later: it gives up a worker rather than wait for a lock."""
        return replace(self, database=self.database.with_short_lock_timeout(lock_wait))

    def now(self) -> datetime:
        """By the database's clock. Do not call it in a transaction."""
        return self.clock.now(self.database, self.timing.clock_reading)

    def batch_size(self, projector: Projector) -> int:
        return projector.batch_size or self.settings.batch_size

    def sweep_interval(self, projector: Projector) -> float:
        return projector.poll_interval or self.settings.flush_interval_seconds

    def wake_after(self, tx: Transaction, *work: Work) -> None:
        """All of a transaction's wake-ups are sent together."""
        if work and not tx.wake_ups:
            tx.after_commit.append(lambda: self.wake(tx.wake_ups))
        tx.wake_ups += work
