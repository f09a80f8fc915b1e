"""The settings, registry and connections that the engine's functions are handed. `workers.bootstrap` builds it."""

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
    """What a pool process knows about its worker, and what it has learned about the projectors while running them."""

    projectors: Sequence[Projector] = ()
    processes: int = 1  # How many pool processes can run at once.
    apart_until: dict[str, float] = field(default_factory=dict)  # See `tasks.projection.shared_step`.
    reduced_sizes: dict[str, int] = field(default_factory=dict)  # Batch sizes, after a statement timed out.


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
    expendable: bool = False  # True in a pool process, which may be ended to stop a fold, since Celery replaces it.
    worker: Worker = field(default_factory=Worker)
    # Threads queue here before they take the append lock. Waiting in PostgreSQL, they would use up the connection pool.
    append_queue: FairLock = field(default_factory=FairLock)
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
        """Yield a copy of the service on one connection that holds a named lock. See `Database.exclusively`."""
        with self.database.exclusively(name, wait=wait, idle=idle, pause=pause) as session:
            yield replace(self, database=session) if session else None

    def with_short_lock_timeout(self, lock_wait: float = 0) -> "Service":
        """A copy for background work, which is tried again later and so should not keep a worker waiting for a lock."""
        return replace(self, database=self.database.with_short_lock_timeout(lock_wait))

    def now(self) -> datetime:
        """The time by the database's clock. It may take a connection, so it is not for use inside a transaction."""
        return self.clock.now(self.database, self.timing.clock_reading)

    def batch_size(self, projector: Projector) -> int:
        return projector.batch_size or self.settings.batch_size

    def sweep_interval(self, projector: Projector) -> float:
        return projector.poll_interval or self.settings.flush_interval_seconds

    def wake_after(self, tx: Transaction, *work: Work) -> None:
        """Send these wake-ups after the commit, together with the transaction's other wake-ups."""
        if work and not tx.wake_ups:
            tx.after_commit.append(lambda: self.wake(tx.wake_ups))
        tx.wake_ups += work
