"""Doing a trigger's work while it is off. Later, nothing could tell which rows were deleted, or what was news."""

from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import astuple

from models.projection.changes import Change
from tasks.db import rows
from tasks.db.database import Transaction
from tasks.db.triggers import Trigger
from tasks.reactions import deployment
from tasks.reactions.outbox import why_fenced
from tasks.runtime.service import Service


def record_changes(service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
    for trigger in _not_firing(service, tx, {change.table.name for change in changes}):
        own = [change for change in changes if change.table.name == trigger.table]
        before, old = rows.as_relation(own[0].table, [astuple(one.before) for one in own if one.before], "before")
        after, new = rows.as_relation(own[0].table, [astuple(one.after) for one in own if one.after], "after")
        tx.run(trigger.action(before, after), old | new)


def record_erasure(service: Service, tx: Transaction, table: str, column: str, owner: str) -> None:
    for trigger in _not_firing(service, tx, [table]):
        tx.run(trigger.action(f'(SELECT * FROM "{table}" WHERE "{column}" = %(owner)s)', None), {"owner": owner})


def _not_firing(service: Service, tx: Transaction, tables: Collection[str]) -> Iterator[Trigger]:
    for name, reaction in service.registry.reactions.items():
        is_off = reaction.source.name in tables and not deployment.trigger(reaction).fires(tx)
        if is_off and not why_fenced(reaction, deployment.stored_of(tx, name)):
            yield deployment.trigger(reaction)
