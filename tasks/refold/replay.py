"""Replaying an ordering key, an event or a dead letter. Each refolds the key, so no event counts twice."""

from dataclasses import asdict
from typing import Any

from tasks.audit import actions
from tasks.audit.entries import Entry
from tasks.db.arguments import MAX_SERIAL, checked_id, named
from tasks.db.errors import NotFound, Problem
from tasks.journal import aliases, named_events, survey
from tasks.projection import dead_letters
from tasks.refold import retries
from tasks.runtime.extension import extension_running
from tasks.runtime.service import Service


def replay(
    service: Service, key: str | None = None, event_id: str | None = None, dead_letter_id: int | None = None
) -> dict[str, Any]:
    if (key is None and event_id is None) == (dead_letter_id is None):
        raise Problem(
            "name exactly one of user_id, ordering_key, event_id and dead_letter_id, or an event with its key"
        )
    if dead_letter_id is not None:
        letter = dead_letters.show(service, dead_letter_id)
        with actions.recording(service, "replay", **_named(letter)) as entry:
            result = _noted(entry, _replay_letter(service, letter))
            if letter["state"] in dead_letters.OPEN and dead_letters.fate(service, letter)["next_id"]:
                entry.fail("the dead letter is resolved, but the next event fails too")
            return result
    if key is None or event_id is not None:
        key = named_events.require(service.database, [checked_id("event_id", event_id)], key)[0].ordering_key
    elif not survey.has_events(service.database, None, key, 0, MAX_SERIAL):
        raise NotFound(f"the journal has no {named(key).removeprefix('the ')}")
    with actions.recording(service, "replay", key=key, event_id=event_id) as entry:
        key = aliases.resolved(service.database, key)
        attempts = _refold(service, key, list(service.registry.projectors)) | _retry_rows(service, key)
        return _noted(entry, _result(key, attempts))


def discard(service: Service, dead_letter_id: int) -> dict[str, Any]:
    """Skip the event for good, and apply the events held behind it. The discard stands even if one of them fails."""
    with actions.recording(service, "discard", **_named(dead_letters.show(service, dead_letter_id))) as entry:
        letter = dead_letters.discard(service, dead_letter_id)
        entry.count({"dead_letters": 1})
        declared = [name for name in service.registry.projectors if name == letter["projector"]]
        return _replay(service, letter["ordering_key"], declared)


def _named(letter: dead_letters.DeadLetter) -> dict[str, Any]:
    return {"dead_letter_id": letter["id"], "key": letter["ordering_key"], "projector": letter["projector"]}


def _noted(entry: Entry, result: dict[str, Any]) -> dict[str, Any]:
    attempts = result["projectors"]
    entry.count({"rows_changed": sum(one["rows_changed"] for one in attempts.values())})
    if failed := [name for name, one in attempts.items() if one["error"]]:
        entry.fail(f"it still fails in {', '.join(failed)}; `projections dlq list` has the error")
    return result


def _replay_letter(service: Service, letter: dead_letters.DeadLetter) -> dict[str, Any]:
    if letter["projector"] is None:
        raise Problem(
            f"dead letter {letter['id']} is a conflict, and the first event with that event_id stands; "
            "send its content again under a new event_id if it is wanted, then discard it"
        )
    if extension := extension_running(service, letter["projector"]):
        error = extension.retry(service, letter)
        outcome = "failed" if error else "released" if letter["state"] in dead_letters.OPEN else "unchanged"
        return _result(letter["ordering_key"], {letter["projector"]: retries.Attempt(outcome, error=error)})
    return _replay(service, letter["ordering_key"], [letter["projector"]])


def _replay(service: Service, key: str, names: list[str]) -> dict[str, Any]:
    return _result(key, _refold(service, key, names))


def _refold(service: Service, key: str, names: list[str]) -> dict[str, retries.Attempt]:
    return {name: retries.attempt(service, service.registry.projector(name), key) for name in names}


def _retry_rows(service: Service, key: str) -> dict[str, retries.Attempt]:
    """Retry the key's source rows on which a derived table has failed."""
    errors = dict[str, str | None]()
    for letter in dead_letters.of_keys(service.database, [key]):
        is_open = letter["event_type"] == dead_letters.DERIVED and letter["state"] in dead_letters.OPEN
        if is_open and (extension := extension_running(service, name := letter["projector"])):
            errors[name] = extension.retry(service, letter) or errors.get(name)
    return {name: retries.Attempt("failed" if error else "released", error=error) for name, error in errors.items()}


def _result(key: str, attempts: dict[str, retries.Attempt]) -> dict[str, Any]:
    outcomes = {name: asdict(one) for name, one in attempts.items()}
    return {"ordering_key": key, "ok": not any(one.error for one in attempts.values()), "projectors": outcomes}
