"""Deleting erased users from BigQuery. Due users share each statement, since BigQuery bills for every statement.

If one recently streamed row fails a statement, the list of users is halved. A merge or a reread can leave copies of a
user's events under another `user_id`; finding those reads `position`, `event_id` and `origin` of the whole table.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from models.errors import storable
from models.events.keys import user_of
from models.projection.exports import Export
from tasks.bigquery import withholding
from tasks.bigquery.encoding import Encoder, Queued
from tasks.bigquery.erasure import BUFFERED, EVENTS_AT_ONCE, NOTED, clear, record
from tasks.bigquery.journal_export import EVENTS, queue
from tasks.bigquery.settings import settings_of
from tasks.db import arrays, bisection
from tasks.db.errors import Problem
from tasks.journal import lookup
from tasks.outbox.policy import Pace, Policy
from tasks.outbox.sink import Round, Sink
from tasks.runtime.service import Service

if TYPE_CHECKING:
    from tasks.bigquery.client import BigQuery

log = logging.getLogger(__name__)

USERS_AT_ONCE = 10_000

# A worker of an older release finishes an erasure without deleting its events, so reopen such erasures.
_RESUME = """
    INSERT INTO projection_engine.bq_erasures (user_id, due_at)
    SELECT DISTINCT user_id, now() FROM projection_engine.bq_erased_events
    WHERE NOT EXISTS (SELECT FROM projection_engine.bq_erasures) ON CONFLICT DO NOTHING
"""
_ANY_DUE = "EXISTS (SELECT FROM projection_engine.bq_erasures WHERE due_at <= now())"
_DONE_TABLES = "CASE WHEN done_for = due_at THEN done ELSE '{}' END"
# Erasures that wait after a failure join any round that is due, so that they share its statements.
_ROUND = f"""
    SELECT user_id, due_at, {_DONE_TABLES} FROM (
        SELECT * FROM projection_engine.bq_erasures
        WHERE (due_at <= now() OR problem IS NOT NULL) AND {_ANY_DUE} ORDER BY due_at LIMIT %s
    ) due ORDER BY streamed_at NULLS FIRST
"""
_UNLABELLED = """
    SELECT table_name, id, stamp, operation, payload FROM projection_engine.bq_sync_queue
    WHERE table_name = ANY(%(tables)s::text[]) AND user_id IS NULL AND payload IS NOT NULL AND id > %(after)s
    ORDER BY id LIMIT 500
"""
_LABEL = """
    UPDATE projection_engine.bq_sync_queue queued SET user_id = found.user_id
    FROM unnest(%s::bigint[], %s::text[]) found (id, user_id) WHERE queued.id = found.id
"""
# An erasure that was recorded again during the round has another `due_at`, and the round leaves it alone.
_THESE = "(user_id, due_at) IN (SELECT * FROM unnest(%s::text[], %s::timestamptz[]))"
_TABLE_DONE = f"""
    UPDATE projection_engine.bq_erasures SET done = {_DONE_TABLES} || %s::text, done_for = due_at WHERE {_THESE}
"""
_MOVE = "UPDATE projection_engine.bq_erasures SET due_at = {0}, done_for = CASE WHEN done_for = due_at THEN {0} END"
_PUT_OFF = _MOVE.format("now() + make_interval(secs => %s)") + f", problem = %s WHERE {_THESE}"
END_WAITS = _MOVE.format("now()") + " WHERE problem IS NOT NULL AND due_at > now()"
_FINISH = f"DELETE FROM projection_engine.bq_erasures WHERE {_THESE}"
_WITH_EVENTS = f"SELECT DISTINCT user_id {NOTED}"
_EVENTS = f"SELECT user_id, position, event_id {NOTED} ORDER BY 1, 2 LIMIT %(limit)s"
_FORGET_EVENTS = """
    DELETE FROM projection_engine.bq_erased_events
    WHERE (user_id, position) IN (SELECT * FROM unnest(%s::text[], %s::bigint[]))
"""


class _Erasure(NamedTuple):
    user_id: str
    due_at: datetime
    done: list[str]


def _delete_due(service: Service, _: Pace) -> Round:
    """Deletes from every table. Each statement is recorded as soon as it succeeds, so the round has no calls left."""
    service.database.run(_RESUME)
    if due := [_Erasure(*row) for row in service.database.rows(_ROUND, [USERS_AT_ONCE])]:
        _label_queued_rows(service, users := {one.user_id for one in due})
        with service.database.transaction(by_key=False) as tx:
            if queued := clear(tx, users):
                record(service, tx, queued)
        if ready := [one for one in due if one.user_id not in queued]:
            _settle(service, ready, _delete(service, ready))
    return Round(more=bool(due))


SINK = Sink("deletes in bigquery", _delete_due, Policy(items_wait=True))


def _label_queued_rows(service: Service, users: set[str]) -> None:
    """Fills in `user_id` for these users' queued rows whose source has no such column, by running the export."""
    exports = filter(_has_users, service.registry.exports.values())
    encoders = {one.source: Encoder(one, withholding.before_sending(service, one)) for one in exports}
    asked = {"tables": arrays.array(encoders), "after": 0}
    while rows := service.database.rows(_UNLABELLED, asked):
        owners = [(row[0], encoders[table].user_of(Queued(*row))) for table, *row in rows]
        if theirs := [(number, user_id) for number, user_id in owners if user_id in users]:
            service.database.run(_LABEL, arrays.columns(theirs))
        asked["after"] = owners[-1][0]


def _settle(service: Service, erasures: Sequence[_Erasure], problems: dict[str, Problem]) -> None:
    by_problem, wait = defaultdict(list), settings_of(service).longest_wait
    for one in erasures:
        by_problem[problems.get(one.user_id)].append(one)
    for problem, alike in by_problem.items():
        if problem:
            log.info("erased users' rows cannot be deleted from BigQuery yet: %r", str(problem))
            service.database.run(_PUT_OFF, [wait, wait, storable(str(problem)), *_these(alike)])
        else:
            service.database.run(_FINISH, _these(alike))


def _these(erasures: Sequence[_Erasure]) -> list[str]:
    return arrays.columns(one[:2] for one in erasures)


def _delete(service: Service, erasures: Sequence[_Erasure]) -> dict[str, Problem]:
    """Returns the problem of each user who is left. The streaming buffer clears by itself, so other problems win."""
    from tasks.bigquery.client import BigQuery

    bigquery, problems = BigQuery(settings_of(service)), dict[str, Problem]()
    for export in filter(_has_users, service.registry.exports.values()):
        path = f"{bigquery.dataset}.{export.table}"
        left = [one for one in erasures if path not in one.done]
        failed = _delete_until_buffered(partial(_delete_users, service, bigquery, export, path), left)
        if export is EVENTS:
            users = {*service.database.values(_WITH_EVENTS, {"users": arrays.array(one.user_id for one in erasures)})}
            left = [one for one in erasures if one.user_id in users and one.user_id not in failed]
            failed |= _delete_until_buffered(partial(_delete_events, service, bigquery), left)
        problems = problems | failed | {user: one for user, one in problems.items() if BUFFERED not in str(one)}
    return problems


def _delete_until_buffered(
    delete: Callable[[Sequence[_Erasure]], None], erasures: Sequence[_Erasure]
) -> dict[str, Problem]:
    """Deletes as many users as it can, and returns the problem of each user who is left.

    One row in the streaming buffer fails the whole statement, so under steady erasures no statement might ever succeed.
    The users are in the order in which their rows were streamed, so bisection finds the first who is buffered.
    """
    left = dict.fromkeys(one.user_id for one in erasures)

    def attempt(some: Sequence[_Erasure]) -> None:
        delete(some)
        for one in some:
            del left[one.user_id]

    try:
        for _, buffered in bisection.failing(erasures, attempt, lambda error: BUFFERED in str(error)):
            raise buffered
    except Problem as problem:
        return dict.fromkeys(left, problem)
    return {}


def _delete_users(
    service: Service, bigquery: "BigQuery", export: Export, path: str, erasures: Sequence[_Erasure]
) -> None:
    service.database.keep_alive()
    if bigquery.exists(export.table):
        bigquery.delete_users(export, [one.user_id for one in erasures])
        service.database.run(_TABLE_DONE, [path, *_these(erasures)])


def _delete_events(service: Service, bigquery: "BigQuery", erasures: Sequence[_Erasure]) -> None:
    """Deletes all copies of the users' events. An event that is still stored for another user is then sent again."""
    users, exists = arrays.array(one.user_id for one in erasures), bigquery.exists(EVENTS.table)
    while events := service.database.rows(_EVENTS, {"users": users, "limit": EVENTS_AT_ONCE}):
        service.database.keep_alive()
        if exists:
            bigquery.delete_events(EVENTS.table, [event[1:] for event in events])
        with service.database.transaction() as tx:
            tx.run(_FORGET_EVENTS, arrays.columns(noted := {event[:2] for event in events}))
            stored = lookup.identities(tx, {position for _, position in noted}, placeholders=True)
            queue(
                tx, (one for one in stored if one.event_id and (user_of(one.ordering_key), one.position) not in noted)
            )


def _has_users(export: Export) -> bool:
    return any(field.name == "user_id" and field.mode != "REPEATED" for field in export.fields)
