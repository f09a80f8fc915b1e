"""What reactions add to the engine. It is always loaded, since an erasure must also reach those that are not."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from models.projection.changes import Change, Steps
from models.projection.row import Table
from models.projection.senders import Sender
from tasks.db.database import Statements, Transaction
from tasks.db.triggers import Step
from tasks.outbox.sink import Destination
from tasks.outbox.waking import Delivering
from tasks.reactions import deployment, erasure, missed, running, status, steps
from tasks.reactions.outbox import Outbox, wake_up
from tasks.reactions.senders import Factory, Senders
from tasks.runtime.extension import Holder, Report
from tasks.runtime.service import Service

# What a mirror has yet to send stays, since that is how it learns of the deletions.
_ERASE = """
    SELECT FROM projection_engine.reactions ORDER BY name FOR UPDATE;
    DELETE FROM projection_engine.row_states WHERE ordering_key = %(key)s
        AND reaction = ANY(ARRAY(SELECT name FROM projection_engine.reactions WHERE kind = 'notify'));
    DELETE FROM projection_engine.planned WHERE ordering_key = %(key)s
        AND reaction IN (SELECT name FROM projection_engine.reactions WHERE kind = 'notify');
    UPDATE projection_engine.planned SET due_at = coalesce(due_at, now()), dead_letter_id = NULL, error = NULL
    WHERE ordering_key = %(key)s;
    DELETE FROM projection_engine.attempted WHERE ordering_key = %(key)s;
    DELETE FROM projection_engine.settled WHERE ordering_key = %(key)s
"""


class Reactions(Delivering):
    def __init__(self, factories: Mapping[type[Sender], Factory]) -> None:
        super().__init__(metrics=status.METRICS, runs_reactions=True, default_fields={"reactions": None})
        self._senders = Senders(factories)

    def destinations(self, service: Service) -> Sequence[Destination]:
        return [running.destination(service, one, self._senders.send) for one in service.registry.reactions.values()]

    def schema_steps(self, service: Service, connection: sa.Connection) -> Iterable[Step]:
        return deployment.schema_steps(service, connection)

    def on_write(self, service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
        if reactions := service.registry.reactions:
            missed.record_changes(service, tx, changes)
            tables = {change.table for change in changes}
            service.wake_after(tx, *(wake_up(name) for name, one in reactions.items() if one.source in tables))

    def before_rows_erased(self, service: Service, tx: Transaction, table: str, column: str, owner: str) -> None:
        missed.record_erasure(service, tx, table, column, owner)

    def news_after(self, tx: Statements, tables: Sequence[Table]) -> Mapping[Table, list[int]]:
        return steps.news_after(tx, tables)

    def on_steps(self, tx: Transaction, of_rows: Sequence[Steps]) -> None:
        steps.record(tx, of_rows)

    def on_erasure(self, service: Service, tx: Transaction, ordering_key: str) -> None:
        tx.run(_ERASE, {"key": ordering_key})
        erasure.restart_backfills(tx, ordering_key)
        service.wake_after(tx, *map(wake_up, service.registry.reactions))

    def holding(self, service: Service, ordering_keys: Collection[str]) -> Iterable[Holder]:
        return erasure.holding(service, ordering_keys)

    def held_on(self, tx: Statements, ordering_keys: Sequence[str]) -> Mapping[str, Any]:
        return {"messages": list(map(vars, status.of_keys(tx, ordering_keys)))}

    def set_paused(self, service: Service, name: str, paused: bool) -> None:
        deployment.set_paused(service, name, paused)

    def retry(self, service: Service, letter: Mapping[str, Any]) -> str | None:
        reaction = deployment.declared(service, letter["projector"])
        return running.retry(service, reaction, letter["id"], letter["ordering_key"], self._senders.send)

    def discard(self, service: Service, tx: Transaction, letter: Mapping[str, Any]) -> None:
        if letter["projector"] and letter["position"] is None:
            outbox = Outbox(service, tx, deployment.declared(service, letter["projector"]))
            dead = outbox.select("ordering_key = %(ordering_key)s AND dead_letter_id = %(id)s", **letter)
            outbox.end(dead, "discarded")
            outbox.save()

    def report(self, service: Service) -> Report:
        return status.report(service)
