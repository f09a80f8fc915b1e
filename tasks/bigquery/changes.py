"""Queueing changed rows in the transaction that writes them: from a lane, or from a trigger on a rollup."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from msgspec.structs import astuple
from sqlalchemy import Connection

from models.projection.changes import Change
from models.projection.row import Table
from tasks.db import arrays, rows
from tasks.db.database import Transaction
from tasks.db.prepared import Frequent
from tasks.db.schema_changes import statements_on
from tasks.db.triggers import Step, Trigger
from tasks.projection import rollups
from tasks.runtime.service import Service

_IS_ON = "(SELECT enabled FROM projection_engine.bq_tables WHERE table_name = {})"
_EXPORTED = Frequent(
    f"SELECT name FROM unnest(%s::text[]) name WHERE name = ANY(%s::text[]) OR {_IS_ON.format('name')}"
)
_QUEUE = """
    INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, payload, stamp)
    SELECT '{name}', json_build_array({key})::text, '{operation}', {user}, {payload}::text,
           (SELECT projection_engine.bq_stamp())
    FROM {relation} written;
"""


def payload_of(table: Table | None, alias: str) -> str:
    """SQL for a row as JSON, without personal columns: a failed row would keep them beyond their `keep_days`."""
    if not (table and (personal := table.personal)):
        return f"to_json({alias}.*)"
    kept = ", ".join(f'{alias}."{column.name}"' for column in table.columns if column.name not in personal)
    return f"(SELECT to_json(kept.*) FROM (SELECT {kept}) kept)"


def _queue(table: Table, before: str | None, after: str | None) -> str:
    only_key = ", ".join(f"'{name}', \"{name}\"" for name in table.key)
    return _QUEUE.format(
        name=table.name,
        key=", ".join(f'"{name}"' for name in table.key),
        operation="DELETE" if after is None else "INSERT" if before is None else "UPDATE",
        user="user_id::text" if "user_id" in table.key else "NULL",
        payload=payload_of(table, "written") if after else f"json_build_object({only_key})",
        relation=after or before,
    )


def queue_rows(tx: Transaction, changes: Sequence[Change], sources: Collection[str]) -> None:
    """Queue the changes to `sources`, and to every table that the database says is exported.

    Call it after writing them: the stamp must be drawn while the rows are locked.
    """
    names = {change.table.name for change in changes}
    exported = tx.values(_EXPORTED, [arrays.array(names), arrays.array(sources)]) if names else ()
    alike = defaultdict(list)
    for one in changes if exported else ():
        if one.table.name in exported:
            record = one.key if one.after is None else astuple(one.after)
            alike[one.table, one.before is not None, one.after is not None].append(record)
    for (table, had_row, has_row), records in alike.items():
        sent, parameters = rows.as_relation(table, records, "sent")
        tx.run(_queue(table, sent if had_row else None, sent if has_row else None), parameters)


def _queue_groups(service: Service, table: Table, before: str | None, after: str | None) -> str:
    return _queue(table, before, after and rollups.existing(service, table, after))


def _triggers(service: Service) -> Iterator[Trigger]:
    for name, rollup in service.registry.rollups.items():
        if name in service.registry.exports:
            yield Trigger(
                f"export_{name}", name, partial(_queue_groups, service, rollup.table), _IS_ON.format(f"'{name}'")
            )


def schema_steps(service: Service, connection: Connection) -> Iterator[Step]:
    tx = statements_on(connection)
    for trigger in _triggers(service):
        name = trigger.table
        yield from (steps := list(trigger.steps(connection, tx, f"queue the changes of {name} for BigQuery")))
        if steps and tx.value("SELECT " + _IS_ON.format("%s"), [name]):
            yield f"queue every group of {name} again", partial(tx.run, trigger.action(None, f'"{name}"'))


def faults(service: Service) -> Iterator[str]:
    for trigger in _triggers(service):
        if fault := trigger.fault(service.database):
            yield f"the trigger that queues {trigger.table} for BigQuery {fault}; run `projections migrate`"
