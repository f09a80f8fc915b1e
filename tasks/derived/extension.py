"""The engine's hooks for derived tables. They also cover deployed tables that this process does not declare."""

from collections.abc import Mapping, Sequence
from typing import Any

from models.projection.changes import Change, differences
from models.projection.derived import Derived
from models.projection.row import Table
from tasks.db import rows
from tasks.db.database import Transaction
from tasks.db.errors import NotFound
from tasks.derived import deployment, erasing, failed, keys, owed, records, sink, status
from tasks.outbox.sink import Destination
from tasks.outbox.waking import Delivering
from tasks.projection import outbox
from tasks.runtime.service import Service


class DerivedTables(Delivering):
    schema_steps = staticmethod(deployment.schema_steps)
    holding = staticmethod(erasing.holders)
    behind_on = staticmethod(erasing.behind_on)
    on_steps = staticmethod(owed.add_steps)
    report = staticmethod(status.report)

    def __init__(self) -> None:
        super().__init__(metrics=status.METRICS, default_fields={"derived": None})

    def runs(self, service: Service, name: str | None) -> bool:
        return name in service.registry.derived

    def destinations(self, service: Service) -> Sequence[Destination]:
        return [sink.destination(service, one) for one in service.registry.derived.values()]

    def on_write(self, service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
        if service.registry.derived:
            _wake(service, tx, {change.table for change in changes})

    def on_mend(self, service: Service, tx: Transaction, table: Table) -> None:
        _wake(service, tx, {table})

    def set_paused(self, service: Service, name: str, paused: bool) -> None:
        with service.database.transaction() as tx:
            if not records.of(tx, name):
                raise NotFound(f"the derived table {name} is not deployed; run `projections migrate`")
            records.interrupt(tx, name)
            records.update(tx, name, paused=paused)
            service.wake_after(tx, sink.wake_up(name))

    def rebuild(self, service: Service, tx: Transaction, name: str, rebuild_id: int, key: str | None) -> None:
        records.require(service, tx, service.registry.derived[name])
        owed.add_fill(tx, name, key, rebuild_id)
        service.wake_after(tx, sink.wake_up(name))

    def retry(self, service: Service, letter: Mapping[str, Any]) -> str | None:
        derived = service.registry.derived[letter["projector"]]
        if row := failed.of_letter(service.database, letter["id"]):
            sink.recompute(service, derived, keys.decode(derived.source, [row.key]))
        still = failed.of_letter(service.database, letter["id"])
        return still.error if still else None

    def discard(self, service: Service, tx: Transaction, letter: Mapping[str, Any]) -> None:
        """Deletes the source row's derived rows. It has none for as long as the function fails on it."""
        derived: Derived | None = service.registry.derived.get(letter["projector"])
        if letter["kind"] == "row" and derived is None:
            raise NotFound(f"the derived table {letter['projector']} is not in this process's PROJECTOR_MODULES")
        if derived:
            records.interrupt(tx, derived.name)
            if row := failed.of_letter(tx, letter["id"]):
                failed.discard(tx, row.letter_id)
                stale = rows.load_under(tx, derived.table, keys.decode(derived.source, [row.key]))
                outbox.caused_by(tx, outbox.HISTORY)
                outbox.store(service, tx, list(differences({derived.table: stale}, {})))


def _wake(service: Service, tx: Transaction, written: set[Table]) -> None:
    tables = service.registry.changing_with(written)
    readers = (name for name, one in service.registry.derived.items() if not tables.isdisjoint(one.inputs))
    service.wake_after(tx, *map(sink.wake_up, readers))
