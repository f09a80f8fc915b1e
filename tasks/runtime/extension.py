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
Sample = tuple[str, tuple[str, ...], Any]  # A metric's name, labels and value, or a histogram's buckets and sum.


@dataclass(frozen=True)
class Finding:
    """Something that health reports. A finding whose verdict is "healthy" is shown as a note."""

    verdict: Verdict
    words: str  # Public, so it holds only the service's own words, numbers and declared names.
    quoting: str | None = None  # The fuller text for operators, which may quote an error, an id or other outside text.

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
    cause: (
        str  # What holds the data, and why. It is public, and has no colon, since health withholds text after a colon.
    )
    queue: str | None = None  # Set if a worker on this queue should remove the data in a moment.
    by_itself: bool = False  # True if no operator is needed however long it takes, or if health reports it elsewhere.
    error: str | None = None  # The outside service's error.

    @property
    def text(self) -> str:
        return f"{self.cause}: {self.error}" if self.error else self.cause


@dataclass
class Extension(Manifest):
    """The hooks that the engine calls. An extension overrides only the hooks that it needs."""

    def schema_steps(self, service: Service, connection: "Connection") -> Iterable["Step"]:
        """The extension's steps for `migrate`. They are planned before the declared tables exist, and run after."""
        return ()

    def on_change(self, service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
        """Record the work that follows from changed rows, in their transaction. One call may cover several writes."""

    def on_write(self, service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
        """Like `on_change`, but called right after each write, while the transaction still names the write's cause."""

    def on_mend(self, service: Service, tx: Transaction, table: Table) -> None:
        """A rollup was filled or repaired in SQL, so only the triggers on its table saw which rows changed."""

    def before_rows_erased(self, service: Service, tx: Transaction, table: str, ordering_keys: Sequence[str]) -> None:
        """An erasure is about to delete these keys' rows from this table, with no `on_change`."""

    def news_after(self, tx: Statements, tables: Sequence[Table]) -> Mapping[Table, list[int]]:
        """For each table where it treats history differently: the positions up to which every event is history."""
        return {}

    def on_steps(self, tx: Transaction, of_rows: Sequence[Steps]) -> None:
        """Rows of the tables from `news_after` are about to be written from a mix of history and newer events."""

    def before_erasure(self, service: Service, ordering_keys: Sequence[str]) -> None:
        """The keys have tombstones, and their events are about to be deleted. After a crash this is called again."""

    def on_erasure(self, service: Service, tx: Transaction, ordering_keys: Sequence[str]) -> None:
        """The keys' events and rows are gone. After a crash this is called again."""

    def after_erasure(self, service: Service) -> None:
        """An operator is waiting for an erasure, so do now what would otherwise be left to the workers."""

    def holding(self, service: Service, ordering_keys: Collection[str]) -> Iterable[Holder]:
        """What still holds data of these erased keys. This hook may read only PostgreSQL."""
        return ()

    def on_rewrite(self, service: Service, tx: Transaction, before: Mapping[int, tuple[str, str]]) -> None:
        """The events at these positions were changed or deleted. `before` has each one's earlier id and key."""

    def on_redaction(
        self, service: Service, tx: Transaction, events: Mapping[int, tuple[str, str]], refolded: Collection[str]
    ) -> None:
        """An operator removed a field from the events at these positions, each given with its id and ordering key.

        No copy may keep the field. The keys in `refolded` lost a field that folds can read, so their rows may hold its
        value until each projector has applied the journal up to its present head.
        """

    def redacting(self, service: Service) -> Iterable[Holder]:
        """What may still hold a field that was redacted or newly marked personal. It may read only PostgreSQL."""
        return ()

    def behind_on(self, service: Service, ordering_keys: Collection[str], by: datetime) -> Iterable[Holder]:
        """What still holds earlier values of these keys' rows, because it lacks the changes made up to `by`."""
        return ()

    def on_worker_start(self, service: Service, queues: Collection[str]) -> None:
        """A worker is about to serve these queues."""

    def on_maintenance(self, service: Service) -> None:
        """Beat's periodic call, to find work whose wake-up was lost."""

    def held_on(self, tx: Statements, ordering_keys: Sequence[str]) -> Mapping[str, Any]:
        """The extension's part of the export of the person with these keys."""
        return {}

    def runs(self, service: Service, name: str | None) -> bool:
        """Whether it runs the reaction or table `name`. If so, it must implement the next three hooks."""
        return False

    def set_paused(self, service: Service, name: str, paused: bool) -> None:
        raise NotImplementedError

    def rebuild(self, service: Service, tx: Transaction, name: str, rebuild_id: int, key: str | None) -> None:
        raise NotImplementedError

    def retry(self, service: Service, letter: Mapping[str, Any]) -> str | None:
        """Retry a dead letter. Returns the error if it failed again."""
        raise NotImplementedError

    def discard(self, service: Service, tx: Transaction, letter: Mapping[str, Any]) -> None:
        """A dead letter is being discarded. Every extension is told, whether or not the letter is its own."""

    def report(self, service: Service) -> Report:
        """What the extension adds to health and the metrics. This hook may read only PostgreSQL."""
        return Report()


def extensions_of(service: Service) -> list[Extension]:
    return [one for one in service.registry.extensions if isinstance(one, Extension)]


def extension_running(service: Service, name: str | None) -> Extension | None:
    return next((one for one in extensions_of(service) if one.runs(service, name)), None)
