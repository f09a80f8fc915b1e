"""The record of what operators changed: who, what and when. An action is recorded before it starts."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

import msgspec

from models.errors import storable
from models.events.keys import user_key
from tasks.db.database import Statements
from tasks.db.errors import NotFound, Problem
from tasks.journal import tombstones
from tasks.runtime import actors
from tasks.runtime.service import Service

P = ParamSpec("P")
T = TypeVar("T")

ERASED = "(erased)"
_FREE_TEXT = ("reason", "error", "event_id", "event_ids")
_LONGEST_TEXT = 1000
_START = "INSERT INTO projection_engine.actions (who, via, action, details) VALUES (%s, %s, %s, %s) RETURNING id"
_END = "UPDATE projection_engine.actions SET outcome = %s WHERE id = %s"
_DROP = "DELETE FROM projection_engine.actions WHERE id = %s"
_NAMING = """
    SELECT id, who, details FROM projection_engine.actions
    WHERE who = 'user ' || %(id)s OR strpos(details::text, left(substr(to_jsonb(%(id)s::text)::text, 2), -1)) > 0
    FOR UPDATE
"""
_REWRITE = "UPDATE projection_engine.actions SET who = %s, details = %s WHERE id = %s"
_LATEST = "SELECT * FROM projection_engine.actions ORDER BY id DESC OFFSET %s LIMIT %s"


def recorded(action: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a function that takes the service first. Its other arguments are the details."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def run(*arguments: P.args, **named: P.kwargs) -> T:
            given = signature(function).bind(*arguments, **named).arguments
            with recording(given.pop("service"), action, **given) as entry:
                result = function(*arguments, **named)
                entry["ok"] = not isinstance(result, dict) or result.get("ok", True)
                return result

        return run

    return decorate


@contextmanager
def recording(service: Service, action: str, /, **given: Any) -> Iterator[dict[str, bool]]:
    """Its steps are not recorded again. An action on something that does not exist changed nothing, and is left out."""
    entry, actor = {"ok": True}, actors.current.get()
    if actor is None:
        yield entry
        return
    details = _details(given)
    number = service.database.value(_START, [storable(actor.who), actor.via, action, _json(details)])
    try:
        with actors.acting(None):
            yield entry
    except BaseException as error:
        entry["ok"] = False
        if isinstance(error, NotFound):
            service.database.run(_DROP, [number])
        raise
    finally:
        with suppress(Problem), service.database.transaction() as tx:  # Otherwise it stays `started`, which is true.
            tx.run(_END, ["done" if entry["ok"] else "failed", number])
            for key in tombstones.erased(tx, _keys_in(details, actor.who)):
                forget(tx, key)


def _details(given: Mapping[str, Any]) -> Any:
    flat = dict[str, Any]()
    for name, value in given.items():
        flat |= vars(value) if is_dataclass(value) else {name: value}
    plain = msgspec.to_builtins(flat, enc_hook=str)
    stated = {name: value for name, value in plain.items() if value is not False and value not in (None, [], ())}
    return _each_text(stated, lambda text: storable(text[:_LONGEST_TEXT]))


def _keys_in(details: dict[str, Any], who: str) -> Iterator[str]:
    yield from [user_key(who.removeprefix("user "))] * who.startswith("user ")
    for name, value in details.items():
        if name.endswith(("user_id", "key")):
            yield str(value) if name.endswith("key") else user_key(str(value))


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: _each_text(one, change) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(one, change) for one in value]
    return change(value) if isinstance(value, str) else value


def _json(details: Any) -> str:
    return msgspec.json.encode(details).decode()


def forget(tx: Statements, ordering_key: str) -> None:
    """Take an erased id out of the record: where it names the user, or is a word of a reason or an event's id."""
    erased_id = ordering_key.partition(":")[2]
    word = re.compile(rf"(?<![A-Za-z0-9]){re.escape(erased_id)}(?![A-Za-z0-9])")
    for number, who, details in tx.rows(_NAMING, {"id": erased_id}):
        for name, value in details.items():
            if name in _FREE_TEXT:
                details[name] = _each_text(value, lambda text: word.sub(ERASED, text))
            elif name.endswith(("_id", "key")) and value in (erased_id, ordering_key):
                details[name] = ERASED
        tx.run(_REWRITE, [f"user {ERASED}" if who == f"user {erased_id}" else who, _json(details), number])


def latest(service: Service, limit: int, offset: int = 0) -> list[dict[str, Any]]:
    return service.database.records(_LATEST, [offset, limit])


def count(service: Service) -> int:
    return int(service.database.value("SELECT count(*) FROM projection_engine.actions"))
