"""How an integration, such as the BigQuery sync, plugs into the engine. The bootstrap hands the engine a list."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from models.projection.changes import Change, Steps
from models.projection.row import Table
from tasks.db.database import Statements, Transaction
from tasks.runtime.manifest import Manifest
from tasks.runtime.service import Service

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from tasks.db.triggers import Step

Verdict = Literal["healthy", "degraded", "unhealthy"]
Sample = tuple[str, tuple[str, ...], Any]  # A metric's name, labels and value. A histogram's is its buckets and sum.


@dataclass(frozen=True)
class Finding:
    """One that leaves the service healthy is a note."""

    verdict: Verdict
    words: str  # Anyone can read these, so they hold only the service's own words, numbers and declared names.
    quoting: str | None = None  # What an operator reads instead, if that quotes an error, an id or other foreign text.

    @property
    def text(self) -> str:
        return self.quoting or self.words

    @classmethod
    def because(cls, verdict: Verdict, words: str, cause: str | None) -> "Finding":
        return cls(verdict, words, cause and f"{words}: {cause}")


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # Added to /health. See `tasks.monitoring.open_answer`.
    samples: list[Sample] = field(default_factory=list)


@dataclass
class Holder:
    """Something that still holds data of erased keys, or a redacted field."""

    keys: Collection[str]
    cause: str  # What it is and why. Anyone can read it. It has no colon, since what follows one is withheld.
    queue: str | None = None  # Set if a worker of this queue should be done with it in a moment.
    by_itself: bool = False  # It needs no operator, however long it takes; or else health says so already.
    error: str | None = None  # What the other service said.

    @property
    def text(self) -> str:
        return f"{self.cause}: {self.error}" if self.error else self.cause


@dataclass
class Extension(Manifest):
    """Every part is optional."""

    def schema_steps(self, service: Service, connection: "Connection") -> Iterable["Step"]:
        """What `migrate` must do for it. This is asked before the declared tables are made, and applied after."""
        return ()

    def on_change(self, service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
        """Record what must follow from these rows, in the transaction that wrote them. They may be several writes'."""

    def on_write(self, service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
        """The same directly after each write, while the transaction still declares that write's cause."""

    def on_mend(self, service: Service, tx: Transaction, table: Table) -> None:
        """A rollup was filled or mended, of which only the triggers on its table know the changes."""

    def before_rows_erased(self, service: Service, tx: Transaction, table: str, ordering_keys: Sequence[str]) -> None:
        """An erasure is about to delete these keys' rows from this table, with no `on_change`."""

    def news_after(self, tx: Statements, tables: Sequence[Table]) -> Mapping[Table, list[int]]:
        """For those of the tables whose history it tells from news: the positions up to which all is history to it."""
        return {}

    def on_steps(self, tx: Transaction, of_rows: Sequence[Steps]) -> None:
        """Rows of those tables are about to be written with history and news at once."""

    def before_erasure(self, service: Service, ordering_keys: Sequence[str]) -> None:
        """The keys have tombstones, and their events are about to be deleted. After a crash this is called again."""

    def on_erasure(self, service: Service, tx: Transaction, ordering_keys: Sequence[str]) -> None:
        """The keys' events and rows are gone. After a crash this is called again."""

    def after_erasure(self, service: Service) -> None:
        """An operator waits for an erasure. Do now what would otherwise be left to the workers."""

    def holding(self, service: Service, ordering_keys: Collection[str]) -> Iterable[Holder]:
        """What it still has of these erased keys. It may read only PostgreSQL."""
        return ()

    def on_rewrite(self, service: Service, tx: Transaction, before: Mapping[int, tuple[str, str]]) -> None:
        """The events at these positions were changed or deleted. Each had this `event_id` and ordering key."""

    def on_redaction(
        self, service: Service, tx: Transaction, events: Mapping[int, tuple[str, str]], refolded: Collection[str]
    ) -> None:
        """An operator removed a field from the events at these positions, each given with its id and ordering key.

        No copy may keep it. The keys in `refolded` lost a field that folds can read, so their rows may have it too,
        until each projector has applied the journal as it is now.
        """

    def redacting(self, service: Service) -> Iterable[Holder]:
        """What may still have a field that was redacted, or that has become personal. It may read only PostgreSQL."""
        return ()

    def behind_on(self, service: Service, ordering_keys: Collection[str], by: datetime) -> Iterable[Holder]:
        """What has yet to follow the changes that were made to these keys' rows by then, and so has earlier values."""
        return ()

    def on_worker_start(self, service: Service, queues: Collection[str]) -> None:
        """A worker is about to serve these queues."""

    def on_maintenance(self, service: Service) -> None:
        """Beat's periodic call, to find work whose wake-up was lost."""

    def held_on(self, tx: Statements, ordering_keys: Sequence[str]) -> Mapping[str, Any]:
        """What it adds to the export of a person."""
        return {}

    def runs(self, service: Service, name: str | None) -> bool:
        """Whether this is its reaction or table. Then it is asked to pause that, and to retry its dead letters."""
        return False

    def set_paused(self, service: Service, name: str, paused: bool) -> None:
        raise NotImplementedError

    def rebuild(self, service: Service, tx: Transaction, name: str, rebuild_id: int, key: str | None) -> None:
        raise NotImplementedError

    def retry(self, service: Service, letter: Mapping[str, Any]) -> str | None:
        """Returns the error, if it failed again."""
        raise NotImplementedError

    def discard(self, service: Service, tx: Transaction, letter: Mapping[str, Any]) -> None:
        """A dead letter is being discarded, which may be one of its own."""

    def report(self, service: Service) -> Report:
        """What it adds to health and the metrics. It may read only PostgreSQL."""
        return Report()


def extensions_of(service: Service) -> list[Extension]:
    return [one for one in service.registry.extensions if isinstance(one, Extension)]


def runner_of(service: Service, name: str | None) -> Extension | None:
    return next((one for one in extensions_of(service) if one.runs(service, name)), None)
