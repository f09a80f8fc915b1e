"""The engine's hooks for reactions. They are always loaded, since an erasure must also reach undeclared reactions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from models.projection.changes import Change
from models.projection.row import Table
from tasks.db.database import Statements, Transaction
from tasks.outbox.sink import Destination
from tasks.outbox.waking import Delivering
from tasks.reactions import deployment, erasure, running, status, steps, trigger_fallback
from tasks.reactions.outbox import Outbox, cut_errors, wake_up
from tasks.reactions.senders import Factory, Senders
from tasks.runtime.service import Service


class Reactions(Delivering):
    schema_steps = staticmethod(deployment.schema_steps)
    set_paused = staticmethod(deployment.set_paused)
    news_after = staticmethod(steps.news_after)
    on_steps = staticmethod(steps.record)
    before_rows_erased = staticmethod(trigger_fallback.record_erasure)
    on_erasure = staticmethod(erasure.erase)
    holding = staticmethod(erasure.holding)
    behind_on = staticmethod(erasure.behind_on)
    report = staticmethod(status.report)

    def __init__(self, factory: Factory) -> None:
        super().__init__(metrics=status.METRICS, default_fields={"reactions": None})
        self._senders = Senders(factory)

    def runs(self, service: Service, name: str | None) -> bool:
        return name in service.registry.reactions

    def destinations(self, service: Service) -> Sequence[Destination]:
        return [running.destination(service, one, self._senders.send) for one in service.registry.reactions.values()]

    def on_write(self, service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
        if service.registry.reactions:
            trigger_fallback.record_changes(service, tx, changes)
            _wake(service, tx, {change.table for change in changes})

    def on_mend(self, service: Service, tx: Transaction, table: Table) -> None:
        _wake(service, tx, service.registry.downstream(table))

    def on_redaction(
        self, service: Service, tx: Transaction, events: Mapping[int, tuple[str, str]], refolded: Collection[str]
    ) -> None:
        cut_errors(tx, refolded)

    def held_on(self, tx: Statements, ordering_keys: Sequence[str]) -> Mapping[str, Any]:
        return {"messages": list(map(vars, status.of_keys(tx, ordering_keys)))}

    def retry(self, service: Service, letter: Mapping[str, Any]) -> str | None:
        reaction = deployment.declared(service, letter["projector"])
        return running.retry(service, reaction, letter["id"], letter["ordering_key"], self._senders.send)

    def discard(self, service: Service, tx: Transaction, letter: Mapping[str, Any]) -> None:
        if letter["kind"] == "message":
            outbox = Outbox(service, tx, deployment.declared(service, letter["projector"]))
            dead = outbox.select("ordering_key = %(ordering_key)s AND dead_letter_id = %(id)s", **letter)
            outbox.end(dead, "discarded")
            outbox.save()


def _wake(service: Service, tx: Transaction, tables: Iterable[Table]) -> None:
    service.wake_after(tx, *(wake_up(one.name) for one in deployment.changing_with(service, tables)))
