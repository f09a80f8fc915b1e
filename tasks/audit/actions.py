"""The record of operators' changes and exports: who, what and when. An action is recorded before it starts."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from datetime import datetime
from functools import wraps
from inspect import signature
from typing import Any, Literal, ParamSpec, TypeVar, cast

import msgspec
from typing_extensions import TypedDict

from models.errors import storable
from models.events.keys import PREFIXES, user_key
from tasks.audit import actors
from tasks.audit.entries import Entry
from tasks.db import arrays
from tasks.db.arguments import key_of_user
from tasks.db.database import Database, Statements
from tasks.db.errors import NotFound, Problem
from tasks.journal import aliases, lookup, tombstones
from tasks.journal.selection import sought
from tasks.runtime.service import Service

P = ParamSpec("P")
T = TypeVar("T")

State = Literal["started", "done", "pending", "failed"]

ERASED = "(erased)"
_FREE_TEXT, _EVENT_FIELDS = ("reason", "error", "group", "cause"), ("event_id", "event_ids")
# An id that is long, or mixes letters and digits, is no ordinary word, so it is blanked wherever it stands alone.
_DISTINCTIVE = re.compile(r".{8,}|(?=.*[0-9])(?=.*[^\W\d_]).{4,}", re.DOTALL)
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
_WHERE = "SELECT id, who, details FROM projection_engine.actions WHERE {} ORDER BY id FOR UPDATE"
_MAY_NAME = """
    SELECT id, who, details FROM projection_engine.actions WHERE EXISTS (
        SELECT FROM unnest(%s::text[]) sought
        WHERE strpos(who, sought) > 0 OR strpos(details::text, left(substr(to_jsonb(sought)::text, 2), -1)) > 0
    )
"""
_NUMBERED = _WHERE.format("id = ANY(%s::bigint[])")
_NAMING_EVENTS = _WHERE.format(
    "details ->> 'event_id' = ANY(%(ids)s::text[]) OR details -> 'event_ids' ?| %(ids)s::text[]"
)
_EVENT_IDS = """
    SELECT details ->> 'event_id' FROM projection_engine.actions WHERE details ? 'event_id'
    UNION SELECT jsonb_array_elements_text(details -> 'event_ids') FROM projection_engine.actions
    WHERE jsonb_typeof(details -> 'event_ids') = 'array'
"""
_REWRITE = "UPDATE projection_engine.actions SET who = %s, details = %s WHERE id = %s"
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
_NAMES = ("name", "names", "projector", "projectors", "tables", "group", "event_type", *_EVENT_FIELDS)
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
    if actor is None or tombstones.erased(service.database, _keys_in({}, actor.who)):
        yield entry
        return
    details = _details(given)
    number = service.database.value(_START, [entry.who, actor.via, action, _json(details)])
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
            tx.run(_END, [entry.outcome, _json(_details({"counts": entry.counts, "cause": entry.cause})), number])
            _forget_erased(tx, details, actor.who)


def record_export(service: Service, **chosen: Any) -> None:
    """Record an export. Call this before handing over any data. An erased id is blanked before it is stored."""
    if actor := actors.current.get():
        who, details = storable(actor.who), _details(chosen)
        try:
            for key in tombstones.erased(service.database, _keys_in(details, who)):
                who = _blank_key(details, who, key)
            service.database.run(_EXPORTED, {"who": who, "via": actor.via, "details": _json(details)})
            with service.database.transaction() as tx:  # An erasure may have ended in between.
                _forget_erased(tx, details, who)
        except Problem as problem:
            raise type(problem)(f"the export cannot be recorded among the actions: {problem}") from None


def _forget_erased(tx: Statements, details: dict[str, Any], who: str) -> None:
    if keys := tombstones.erased(tx, _keys_in(details, who)):
        forget(tx, keys)


def _details(given: Mapping[str, Any]) -> Any:
    flat = dict[str, Any]()
    for name, value in given.items():
        flat |= vars(value) if is_dataclass(value) else {name: value}
    plain = msgspec.to_builtins(flat, enc_hook=str)
    stated = {name: value for name, value in plain.items() if value is not False and value not in (None, [], (), {})}
    return _each_text(stated, lambda text: storable(text[:_LONGEST_TEXT]))


def _keys_in(details: dict[str, Any], who: str) -> Iterator[str]:
    if who.startswith("user "):
        yield user_key(who.removeprefix("user "))
    yield from _subjects(details).values()


def _subjects(details: dict[str, Any]) -> dict[str, str]:
    """Maps each field of the details that names an ordering key to that key."""
    prefixes = {"user_id": PREFIXES["user_id"], "item_id": PREFIXES["item_id"], "key": ""}
    return {
        name: f"{prefix}{value}"
        for name, value in details.items()
        for ending, prefix in prefixes.items()
        if name.endswith(ending) and value != ERASED
    }


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _each_text(one, change) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(one, change) for one in value]
    return change(value) if isinstance(value, str) else value


def _json(details: Any) -> str:
    return msgspec.json.encode(details).decode()


def forget(tx: Statements, ordering_keys: Collection[str]) -> None:
    """Blank these erased keys in the record."""
    ids = {key: key.partition(":")[2] for key in ordering_keys}

    def named(who: str, details: dict[str, Any]) -> list[str]:
        text = " ".join(str(details[name]) for name in details.keys() & _FREE_TEXT)
        return sorted(ids.keys() & _keys_in(details, who) | {key for key in (ids if text else ()) if ids[key] in text})

    numbers = [number for number, *entry in tx.rows(_MAY_NAME, [sought(ids.values())]) if named(*entry)]
    for number, who, details in tx.rows(_NUMBERED, [numbers]):
        before = [who, _json(details)]
        for key in named(who, details):
            who = _blank_key(details, who, key)
        if (after := [who, _json(details)]) != before:
            tx.run(_REWRITE, [*after, number])


def _blank_key(details: dict[str, Any], who: str, ordering_key: str) -> str:
    """Blank the key in `details`, in place, and return `who` with the key blanked.

    In an entry about someone else, a short id could be any number or word, so it is blanked only after its kind, as in
    "user 12".
    """
    kind, _, erased_id = ordering_key.partition(":")
    own = [name for name, key in _subjects(details).items() if key == ordering_key]
    acted = kind == "user" and who == f"user {erased_id}"
    after_its_kind = rf"(?<=\b{re.escape(kind)}[ :])"
    _blank_word(details, erased_id, "" if own or acted or _DISTINCTIVE.fullmatch(erased_id) else after_its_kind)
    if own and kind == "user":
        _blank_events(details, _event_ids(details))
    details |= dict.fromkeys(own, ERASED)
    return f"user {ERASED}" if acted else who


def forget_events(database: Database, ordering_keys: Collection[str]) -> None:
    """Blank the ids of these keys' events, unless another key has the same id. Call it before deleting the events."""
    if own := lookup.ids_only_of(database, ordering_keys, set(database.values(_EVENT_IDS))):
        with database.transaction() as tx:
            for number, who, details in tx.rows(_NAMING_EVENTS, {"ids": arrays.array(own)}):
                for key in {key for event_id in _event_ids(details) for key in own.get(event_id, ())}:
                    _blank_word(details, key.partition(":")[2])
                _blank_events(details, own.keys() & _event_ids(details))
                tx.run(_REWRITE, [who, _json(details), number])


def _event_ids(details: dict[str, Any]) -> set[str]:
    return {*details.get("event_ids", ()), *([details["event_id"]] if "event_id" in details else ())}


def _blank_events(details: dict[str, Any], event_ids: set[str]) -> None:
    for event_id in event_ids & _event_ids(details) - {ERASED}:
        _blank_word(details, str(event_id))
    for name in details.keys() & _EVENT_FIELDS:
        details[name] = _each_text(details[name], lambda text: ERASED if text in event_ids else text)


def _blank_word(details: dict[str, Any], word: str, lookbehind: str = "") -> None:
    alone = re.compile(rf"{lookbehind}(?<![\w-]){re.escape(word)}(?![\w-])")
    for name in details.keys() & _FREE_TEXT:
        details[name] = _each_text(details[name], lambda text: alone.sub(ERASED, text))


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
    keys = [key for _, key in sorted(_subjects(details).items(), key=lambda item: item[0].startswith("into"))]
    names = [str(one) for name in _NAMES if (value := details.get(name)) for one in _listed(value)]
    if not keys:
        names += (f"{name} {one}" for name in _BOUNDS if (value := details.get(name)) for one in _listed(value))
    more = [f"and {len(rest):,} more"] if (rest := names[_MOST_NAMED:]) else []
    erased = [ERASED] if ERASED in details.values() else []
    subject = ", ".join([*keys, *erased, *names[:_MOST_NAMED], *more])
    return cast(Action, record | ended | {"ordering_keys": keys, "subject": subject or "all"})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
