"""Queueing the changes of an exported rollup. A trigger writes its rows, so another trigger queues them."""

from collections.abc import Iterator
from functools import partial

from sqlalchemy import Connection

from models.projection.row import Table
from tasks.db.schema_changes import statements_on
from tasks.db.triggers import Step, Trigger
from tasks.runtime.service import Service

_IS_ON = "(SELECT enabled FROM projection_engine.bq_tables WHERE table_name = '{}')"
_QUEUE = """
    INSERT INTO projection_engine.bq_sync_queue (table_name, record_id, operation, user_id, payload, stamp)
    SELECT '{name}', json_build_array({key})::text, '{operation}', {user}, {payload}::text,
           (SELECT projection_engine.bq_stamp())
    FROM {relation} written;
"""


def _triggers(service: Service) -> Iterator[Trigger]:
    for name, rollup in service.registry.rollups.items():
        if name in service.registry.exports:
            yield Trigger(f"export_{name}", name, partial(_queue, rollup.table), _IS_ON.format(name))


def schema_steps(service: Service, connection: Connection) -> Iterator[Step]:
    tx = statements_on(connection)
    for trigger in _triggers(service):
        name = trigger.table
        yield from (steps := list(trigger.steps(connection, tx, f"queue the changes of {name} for BigQuery")))
        if steps and tx.value(f"SELECT {_IS_ON.format(name)}"):
            yield f"queue every group of {name} again", partial(tx.run, trigger.action(None, f'"{name}"'))


def faults(service: Service) -> Iterator[str]:
    for trigger in _triggers(service):
        if fault := trigger.fault(service.database):
            yield f"the trigger that queues {trigger.table} for BigQuery {fault}; run `projections migrate`"


def _queue(table: Table, before: str | None, after: str | None) -> str:
    only_key = ", ".join(f"'{name}', \"{name}\"" for name in table.key)
    return _QUEUE.format(
        name=table.name,
        key=", ".join(f'"{name}"' for name in table.key),
        operation="DELETE" if after is None else "INSERT" if before is None else "UPDATE",
        user="user_id::text" if "user_id" in table.key else "NULL",
        payload="to_json(written.*)" if after else f"json_build_object({only_key})",
        relation=after or before,
    )
