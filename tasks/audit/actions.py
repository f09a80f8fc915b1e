"""The record of operators' changes and exports: who, what and when. An action is recorded before it starts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from datetime import datetime
from functools import wraps
from inspect import signature
from typing import Any, Literal, ParamSpec, TypeVar, cast

import msgspec
from typing_extensions import TypedDict

from models.errors import storable
from tasks.audit import actors
from tasks.audit.blanking import ERASED, EVENT_FIELDS, as_json, blank_key, each_text, forget, keys_in, subjects
from tasks.audit.entries import Entry
from tasks.db import arrays
from tasks.db.arguments import key_of_user
from tasks.db.database import Statements
from tasks.db.errors import NotFound, Problem
from tasks.journal import aliases, tombstones
from tasks.runtime.service import Service

P = ParamSpec("P")
T = TypeVar("T")

State = Literal["started", "done", "pending", "failed"]

_LONGEST_TEXT = 1000
_START = "INSERT INTO projection_engine.actions (who, via, action, details) VALUES (%s, %s, %s, %s) RETURNING id"
# A user's export of their own data replaces the entry of their previous export, so a token cannot grow the record.
_EXPORTED = """
    WITH earlier AS (
        DELETE FROM projection_engine.actions WHERE action = 'export' AND who = %(who)s AND starts_with(who, 'user ')
            AND details -> 'ordering_key' = %(details)s::jsonb -> 'ordering_key'
        RETURNING coalesce(details ->> 'times', '1')::bigint AS times,
                  coalesce((details ->> 'first_at')::timestamptz, at) AS first_at
    )
    INSERT INTO projection_engine.actions (who, via, action, details, outcome)
    SELECT %(who)s, %(via)s, 'export', %(details)s::jsonb || jsonb_strip_nulls(
        jsonb_build_object('times', sum(times) + 1, 'first_at', min(first_at))
    ), 'done' FROM earlier
"""
_END = "UPDATE projection_engine.actions SET outcome = %s, details = details || %s::jsonb WHERE id = %s"
_DROP = "DELETE FROM projection_engine.actions WHERE id = %s"
_FOUND = """
    FROM projection_engine.actions
    WHERE (%(action)s IS NULL OR action = %(action)s) AND (%(outcome)s IS NULL OR outcome = %(outcome)s)
      AND (%(keys)s::text[] IS NULL OR EXISTS (
          SELECT FROM jsonb_each_text(details)
          WHERE CASE WHEN key LIKE '%%user\\_id' THEN 'user:' || value WHEN key LIKE '%%key' THEN value END
              = ANY(%(keys)s)
      ))
      AND (%(text)s IS NULL OR EXISTS (
          SELECT FROM (SELECT value FROM jsonb_each_text(details) UNION ALL VALUES (who), (action)) words
          WHERE strpos(lower(value), lower(%(text)s)) > 0
      ))
"""
_NAMES = ("name", "names", "projector", "projectors", "tables", "group", "event_type", *EVENT_FIELDS)
_BOUNDS = (
    "ids",
    "since",
    "until",
    "received_since",
    "received_until",
    "from_position",
    "error",
    "kind",
    "inactive_days",
)
_MOST_NAMED = 5


class Action(TypedDict):
    id: int
    at: datetime
    who: str
    via: Literal["route", "command", "task"]
    action: str
    details: dict[str, Any]
    outcome: State
    ordering_keys: list[str]  # The users or other keys that the action was about.
    subject: str  # For display: those keys and the other names, or else the filters, that the action was given.
    counts: dict[str, int]
    cause: str | None  # Why it failed or is pending.


@dataclass(frozen=True)
class Search:
    user_id: str | None = None
    action: str | None = None
    outcome: State | None = None
    text: str | None = None  # Text to find in the actor, the action's name or its details.


def recorded(
    action: str, listing: str | None = None, *, fails_by: str | None = None
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Record each call of a function whose first argument is the service. Its other arguments become the details.

    The integers in the result become the counts. If the result is a list, `listing` names the count of its items. The
    action is recorded as failed if the count named by `fails_by` is not 0.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def run(*arguments: P.args, **named: P.kwargs) -> T:
            given = signature(function).bind(*arguments, **named).arguments
            with recording(given.pop("service"), action, **given) as entry:
                result = function(*arguments, **named)
                entry.count({listing: len(result)} if isinstance(result, list) and listing else result)
                if left := entry.counts.get(fails_by or ""):
                    entry.fail(f"it skipped {left:,} that were {fails_by}")
                return result

        return run

    return decorate


@contextmanager
def recording(service: Service, action: str, /, **given: Any) -> Iterator[Entry]:
    """Record the block as one action. Actions within the block are not recorded separately.

    An action that raises `NotFound` changed nothing, so its record is deleted.
    """
    actor = actors.current.get()
    entry = Entry(actor and storable(actor.who))
    # An erased user can only be asking whether their erasure is done, and their id must not be stored again.
    if actor is None or tombstones.erased(service.database, keys_in({}, actor.who)):
        yield entry
        return
    details = _details(given)
    number = service.database.value(_START, [entry.who, actor.via, action, as_json(details)])
    try:
        with actors.acting(None):
            yield entry
    except BaseException as error:
        entry.note_error(error)
        if isinstance(error, NotFound):
            service.database.run(_DROP, [number])
        raise
    finally:
        with suppress(Problem), service.database.transaction() as tx:  # If this fails, the entry stays `started`.
            tx.run(_END, [entry.outcome, as_json(_details({"counts": entry.counts, "cause": entry.cause})), number])
            _forget_erased(tx, details, actor.who)


def record_export(service: Service, **chosen: Any) -> None:
    """Record an export. Call this before handing over any data. An erased id is blanked before it is stored."""
    if actor := actors.current.get():
        who, details = storable(actor.who), _details(chosen)
        try:
            for key in tombstones.erased(service.database, keys_in(details, who)):
                who = blank_key(details, who, key)
            service.database.run(_EXPORTED, {"who": who, "via": actor.via, "details": as_json(details)})
            with service.database.transaction() as tx:  # An erasure may have ended in between.
                _forget_erased(tx, details, who)
        except Problem as problem:
            raise type(problem)(f"the export cannot be recorded among the actions: {problem}") from None


def _forget_erased(tx: Statements, details: dict[str, Any], who: str) -> None:
    if keys := tombstones.erased(tx, keys_in(details, who)):
        forget(tx, keys)


def _details(given: Mapping[str, Any]) -> Any:
    flat = dict[str, Any]()
    for name, value in given.items():
        flat |= vars(value) if is_dataclass(value) else {name: value}
    plain = msgspec.to_builtins(flat, enc_hook=str)
    stated = {name: value for name, value in plain.items() if value is not False and value not in (None, [], (), {})}
    return each_text(stated, lambda text: storable(text[:_LONGEST_TEXT]))


def _asked(service: Service, search: Search) -> dict[str, Any]:
    keys = search.user_id and aliases.of_person(service.database, key_of_user(search.user_id))
    return vars(search) | {"keys": keys and arrays.array(keys)}


def latest(service: Service, search: Search, limit: int, offset: int = 0) -> list[Action]:
    sql = f"SELECT * {_FOUND} ORDER BY id DESC OFFSET %(offset)s LIMIT %(limit)s"
    return list(
        map(_shown, service.database.records(sql, _asked(service, search) | {"offset": offset, "limit": limit}))
    )


def count(service: Service, search: Search) -> int:
    return int(service.database.value(f"SELECT count(*) {_FOUND}", _asked(service, search)))


def _shown(record: Any) -> Action:
    details = record["details"]
    ended = {"counts": details.pop("counts", {}), "cause": details.pop("cause", None)}
    keys = [key for _, key in sorted(subjects(details).items(), key=lambda item: item[0].startswith("into"))]
    names = [str(one) for name in _NAMES if (value := details.get(name)) for one in _listed(value)]
    if not keys:
        names += (f"{name} {one}" for name in _BOUNDS if (value := details.get(name)) for one in _listed(value))
    more = [f"and {len(rest):,} more"] if (rest := names[_MOST_NAMED:]) else []
    erased = [ERASED] if ERASED in details.values() else []
    subject = ", ".join([*keys, *erased, *names[:_MOST_NAMED], *more])
    return cast(Action, record | ended | {"ordering_keys": keys, "subject": subject or "all"})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
