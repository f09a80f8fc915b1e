"""Everything that the engine's functions are handed. `workers.bootstrap` makes it."""

from dataclasses import dataclass

from redis import Redis

from models.projector import Projector
from tasks.database import Database, Transaction
from tasks.presence import Presence
from tasks.registry import Registry
from tasks.settings import Settings
from tasks.work import Wake, Work


@dataclass(frozen=True)
class Service:
    settings: Settings
    registry: Registry
    database: Database
    wake: Wake
    presence: Presence
    cache: Redis
    expendable: bool = False  # A worker's child: it is replaced if it has to be ended to stop a fold.

    def batch_size(self, projector: Projector) -> int:
        return projector.batch_size or self.settings.batch_size

    def wake_after(self, tx: Transaction, *work: Work) -> None:
        tx.after_commit.append(lambda: self.wake(work))
