"""Deploying a reaction, and the operator's actions on it: pause, resume, resend and retire."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from models.projection.reactions import Mirror
from models.projection.rollup import Rollup
from models.projection.row import Table
from tasks.audit import actions
from tasks.db import schema_changes, triggers
from tasks.db.database import Statements
from tasks.db.errors import NotFound, Problem
from tasks.db.triggers import Step, Trigger
from tasks.journal.entries import HEAD
from tasks.outbox import records
from tasks.projection import rollups, sink_letters
from tasks.reactions.outbox import Declared, Outbox, locked, sink_name, wake_up, why_fenced
from tasks.reactions.sending import RETRY_NOW, WANTS_NO_MORE
from tasks.runtime.service import Service

_STORED = "SELECT * FROM projection_engine.reactions WHERE name = %s"
# A new version keeps `history_through`, so events that are waiting to be folded still send their messages.
_DEPLOY = f"""
    INSERT INTO projection_engine.reactions AS stored (name, kind, source, version, backfill_after, history_through)
    VALUES (%s, %s, %s, %s, '', {HEAD}) ON CONFLICT (name) DO UPDATE
    SET kind = excluded.kind, source = excluded.source, version = excluded.version, backfill_after = '',
        history_through = CASE WHEN (stored.kind, stored.source) = (excluded.kind, excluded.source)
                               THEN stored.history_through ELSE excluded.history_through END
"""
_EMPTY = """
    SELECT FROM projection_engine.reactions WHERE name = %(name)s FOR UPDATE;
    DELETE FROM projection_engine.row_states WHERE reaction = %(name)s;
    DELETE FROM projection_engine.planned WHERE reaction = %(name)s
"""
_FORGET = """
    DELETE FROM projection_engine.settled WHERE reaction = %(name)s;
    DELETE FROM projection_engine.attempted WHERE reaction = %(name)s;
    DELETE FROM projection_engine.reactions WHERE name = %(name)s
"""
_TRACES = "(SELECT nullif(current_setting('projections.traces', true), '')::jsonb)"
_ONLY_TRACE = f"(SELECT min(value) FROM jsonb_each_text({_TRACES}) HAVING count(*) = 1)"
_IS_NEW = "EXISTS (SELECT FROM projection_engine.reactions WHERE name = '{}' AND backfill_after IS NOT NULL)"
_IS_HISTORY = "coalesce(current_setting('projections.history', true), '') = 'on'"


def declared(service: Service, name: str) -> Declared:
    if name not in service.registry.reactions:
        raise NotFound(f"there is no reaction {name!r}; there are {', '.join(service.registry.reactions) or 'none'}")
    return service.registry.reactions[name]


def changing_with(service: Service, tables: Iterable[Table]) -> list[Declared]:
    """The reactions on these tables, and on the rollups that change in the same transaction."""
    changing = service.registry.changing_with(tables)
    return [one for one in service.registry.reactions.values() if one.source in changing]


def rollups_under(service: Service, reaction: Declared) -> list[str]:
    return sorted(one.name for one in service.registry.upstream(reaction.source) if isinstance(one, Rollup))


def trigger(service: Service, reaction: Declared) -> Trigger:
    """A mirror needs only the keys of changed rows. A notify needs each row as it was and as it is."""
    table = reaction.source
    pairs = ", ".join(f"""'{name}', "{name}\"""" for name in table.key)
    key = f"jsonb_build_object({pairs})"
    # Only erasures use this column, so it is empty for a row without an owner. Planning reads the state instead.
    ordering_key = triggers.ordering_key(table)
    trace = f"{_TRACES} ->> ({ordering_key})" if table.is_owned else _ONLY_TRACE
    is_history = _IS_HISTORY
    if under := rollups_under(service, reaction):  # Until a new notify's rollups are filled, all changes are history.
        is_history += f" OR {rollups.is_any_unfilled(under)} AND {_IS_NEW.format(reaction.name)}"

    def record(relation: str, state: str, *, deleted: bool = False, quiet: str = "false", where: str = "true") -> str:
        return f"""
            INSERT INTO projection_engine.row_states (reaction, ordering_key, state, deleted, quiet, trace)
            SELECT '{reaction.name}', {ordering_key}, {state}, {deleted}, {quiet},
                   {trace}
            FROM {relation} "Row" WHERE {where};
        """

    def action(before: str | None, after: str | None) -> str:
        before, after = (side and rollups.existing(service, table, side) for side in (before, after))
        if after is None:
            return record(str(before), key, deleted=True)
        names = ", ".join(f'"{name}"' for name in table.key)
        # An UPDATE by hand can change a row's key.
        moved = (
            record(before, key, deleted=True, where=f"({names}) NOT IN (SELECT {names} FROM {after})") if before else ""
        )
        if isinstance(reaction, Mirror):
            return moved + record(after, key)
        whole = 'to_jsonb("Row")'
        return (record(before, whole, quiet="true") if before else "") + moved + record(after, whole, quiet=is_history)

    return Trigger(f"reaction_{reaction.name}", table.name, action)


def schema_steps(service: Service, connection: sa.Connection) -> Iterator[Step]:
    tx = schema_changes.statements_on(connection)
    for reaction in service.registry.reactions.values():
        name, source, stored = reaction.name, reaction.source.name, stored_of(tx, reaction.name)
        steps = list(trigger(service, reaction).steps(connection, tx, f"feed {name} by a trigger on {source}"))
        yield from steps
        if stored and (stored["kind"], stored["source"]) != (reaction.kind, source):
            yield f"drop what {name} has yet to send from {stored['source']}", partial(_empty, tx, name)
        if steps or why_fenced(reaction, stored):
            words = "send every row" if isinstance(reaction, Mirror) else "pass over what is already due for the rows"
            yield (
                f"have {name} {words} of {source}",
                partial(tx.run, _DEPLOY, [name, reaction.kind, source, reaction.version]),
            )


def _empty(tx: Statements, name: str) -> None:
    tx.run(_EMPTY, {"name": name})
    sink_letters.discard_all(tx, name)


def deployed(tx: Statements) -> list[str]:
    return tx.values("SELECT name FROM projection_engine.reactions")


def stored_of(tx: Statements, name: str) -> dict[str, object] | None:
    return next(iter(tx.records(_STORED, [name])), None)


def set_paused(service: Service, name: str, paused: bool) -> None:
    """A round in progress still finishes. Resuming also makes every retry due at once."""
    with locked(service, declared(service, name)) as outbox:
        outbox.state["paused"] = paused
        if not paused:
            _end_waits(outbox)


def after_edit(service: Service, reaction: Declared) -> None:
    """After a local reload: makes retries due now, and has a notify re-evaluate every row as for a new version."""
    with locked(service, reaction) as outbox:
        if not isinstance(reaction, Mirror):
            outbox.state["backfill_after"] = ""
        _end_waits(outbox)


def _end_waits(outbox: Outbox) -> None:
    problem = outbox.pace.problem
    outbox.pace = replace(outbox.pace, wait=0, problem=problem and problem.removesuffix(WANTS_NO_MORE))
    outbox.tx.run(RETRY_NOW, [outbox.reaction.name])
    outbox.service.wake_after(outbox.tx, wake_up(outbox.reaction.name))


@actions.recorded("resend")
def resend(service: Service, name: str) -> dict[str, object]:
    if not isinstance(reaction := declared(service, name), Mirror):
        raise Problem(f"{name} is a notify, which sends each message only once; only a mirror can resend")
    with locked(service, reaction) as outbox:
        outbox.state["backfill_after"] = ""
        service.wake_after(outbox.tx, wake_up(name))
    return {"reaction": name, "resending": True}


@actions.recorded("retire")
def retire(service: Service, name: str) -> dict[str, object]:
    """Removes a reaction that is no longer declared, with its unsent work and its record of sent messages."""
    if name in service.registry.reactions:
        raise Problem(f"{name} is still declared; remove it from the code and deploy that first")
    if not stored_of(service.database, name):
        raise NotFound(f"there is no reaction {name!r}; see `projections reactions`")
    failure = f"{name} was not retired"
    schema_changes.apply(service.database, partial(remove, name), schema_changes.DEADLINE_SECONDS, failure)
    return {"reaction": name, "retired": True}


def remove(name: str, connection: sa.Connection) -> None:
    connection.exec_driver_sql(triggers.drop(f"reaction_{name}"))
    _empty(tx := schema_changes.statements_on(connection), name)
    tx.run(_FORGET, {"name": name})
    records.forget(tx, sink_name(name))
