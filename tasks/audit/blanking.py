"""Finding the ids that an action's details name, and blanking those of erased people."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import msgspec

from models.events.keys import PREFIXES, user_key
from tasks.db import arrays
from tasks.db.database import Database, Statements
from tasks.journal import lookup
from tasks.journal.selection import sought

ERASED = "(erased)"
_FREE_TEXT, EVENT_FIELDS = ("reason", "error", "group", "cause"), ("event_id", "event_ids")
# An id that is long, or mixes letters and digits, is no ordinary word, so it is blanked wherever it stands alone.
_DISTINCTIVE = re.compile(r".{8,}|(?=.*[0-9])(?=.*[^\W\d_]).{4,}", re.DOTALL)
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


def keys_in(details: dict[str, Any], who: str) -> Iterator[str]:
    if who.startswith("user "):
        yield user_key(who.removeprefix("user "))
    yield from subjects(details).values()


def subjects(details: dict[str, Any]) -> dict[str, str]:
    """Maps each field of the details that names an ordering key to that key."""
    prefixes = {"user_id": PREFIXES["user_id"], "item_id": PREFIXES["item_id"], "key": ""}
    return {
        name: f"{prefix}{value}"
        for name, value in details.items()
        for ending, prefix in prefixes.items()
        if name.endswith(ending) and value != ERASED
    }


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: each_text(one, change) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [each_text(one, change) for one in value]
    return change(value) if isinstance(value, str) else value


def as_json(details: Any) -> str:
    return msgspec.json.encode(details).decode()


def forget(tx: Statements, ordering_keys: Collection[str]) -> None:
    """Blank these erased keys in the record."""
    ids = {key: key.partition(":")[2] for key in ordering_keys}

    def named(who: str, details: dict[str, Any]) -> list[str]:
        text = " ".join(str(details[name]) for name in details.keys() & _FREE_TEXT)
        return sorted(ids.keys() & keys_in(details, who) | {key for key in (ids if text else ()) if ids[key] in text})

    numbers = [number for number, *entry in tx.rows(_MAY_NAME, [sought(ids.values())]) if named(*entry)]
    for number, who, details in tx.rows(_NUMBERED, [numbers]):
        before = [who, as_json(details)]
        for key in named(who, details):
            who = blank_key(details, who, key)
        if (after := [who, as_json(details)]) != before:
            tx.run(_REWRITE, [*after, number])


def blank_key(details: dict[str, Any], who: str, ordering_key: str) -> str:
    """Blank the key in `details`, in place, and return `who` with the key blanked.

    In an entry about someone else, a short id could be any number or word, so it is blanked only after its kind, as in
    "user 12".
    """
    kind, _, erased_id = ordering_key.partition(":")
    own = [name for name, key in subjects(details).items() if key == ordering_key]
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
                tx.run(_REWRITE, [who, as_json(details), number])


def _event_ids(details: dict[str, Any]) -> set[str]:
    return {*details.get("event_ids", ()), *([details["event_id"]] if "event_id" in details else ())}


def _blank_events(details: dict[str, Any], event_ids: set[str]) -> None:
    for event_id in event_ids & _event_ids(details) - {ERASED}:
        _blank_word(details, str(event_id))
    for name in details.keys() & EVENT_FIELDS:
        details[name] = each_text(details[name], lambda text: ERASED if text in event_ids else text)


def _blank_word(details: dict[str, Any], word: str, lookbehind: str = "") -> None:
    alone = re.compile(rf"{lookbehind}(?<![\w-]){re.escape(word)}(?![\w-])")
    for name in details.keys() & _FREE_TEXT:
        details[name] = each_text(details[name], lambda text: alone.sub(ERASED, text))
