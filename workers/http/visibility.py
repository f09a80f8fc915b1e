"""Which parts of a record a token sees. `workers.http.access` decides which records the token may read at all.

Only an operator sees dead letters, unsent messages and the text of errors, which can quote a secret or any user's data.
A user also does not see what others wrote about a correction, or the id of a user whom they are not merged with.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec

from models.errors import Invalid
from models.events.corrections import AMENDED, MERGED, VOIDED
from models.events.devices import mark_in
from models.events.documents import as_object, encoded, exact_value_of
from models.events.keys import user_key
from models.events.message import Entry
from tasks.monitoring.open_answer import WITHHELD
from tasks.operations.redaction import Redacted
from tasks.queries.history import Step
from workers.http.tokens import Access

Kind = Literal["event", "entry", "step", "past", "export", "erasure", "redaction", "rejection", "cause"]
Record = dict[str, Any]

_CORRECTIONS = (VOIDED, AMENDED, MERGED)
# The fields of a correction that a user sees. The others, such as `reason`, are the sender's notes.
_VISIBLE_CORRECTION_FIELDS = {
    "event_type",
    "event_id",
    "occurred_at",
    "user_id",
    "ordering_key",
    "voided_event_id",
    "event",
    "restores",
}
_WHY_UNCHECKED = re.compile(r"(could not check it|and cannot now): .*", re.DOTALL)


@dataclass(frozen=True)
class Viewer:
    operates: bool = False
    keys: Collection[str] | None = None  # The keys merged with the token's user. None if the token is not limited.

    @classmethod
    def of(cls, access: Access | None, keys: Collection[str] = ()) -> "Viewer":
        return cls("operate" in access.scopes, keys if access.is_limited else None) if access else cls(keys=())


def seen(viewer: Viewer, kind: Kind, record: Any) -> Any:
    """The record as the viewer may see it. Every route and stream filters its records through this function."""
    return record if viewer.operates else _RULES[kind](viewer, record)


def _correction(keys: Collection[str], fields: Record) -> Record:
    is_own = user_key(str(fields.get("into_user_id"))) in keys
    return {
        name: value
        for name, value in fields.items()
        if name in _VISIBLE_CORRECTION_FIELDS or (is_own and name == "into_user_id")
    }


def _correction_text(keys: Collection[str], text: str) -> str:
    with suppress(Invalid):
        return encoded(_correction(keys, as_object(exact_value_of(text)))).decode()
    return "{}"


def _event(viewer: Viewer, event: Record) -> Record:
    if "corrections" in event:
        event = event | {"corrections": [_event(viewer, one) for one in event["corrections"]]}
    if viewer.keys is None or event["event_type"] not in _CORRECTIONS or mark_in(event.get("attributes")):
        return event
    text = _correction_text(viewer.keys, event["plain"])
    notes = dict.fromkeys(event.keys() & {"reason", "author"})
    return event | notes | {"plain": text} | ({"original": text, "attributes": {}} if "original" in event else {})


def _entry(viewer: Viewer, entry: Entry) -> Entry:
    if viewer.keys is None or entry.event_type not in _CORRECTIONS:
        return entry
    return msgspec.structs.replace(entry, text=_correction_text(viewer.keys, entry.text))


def _step(viewer: Viewer, step: Step) -> Record:
    if viewer.keys is not None and step.event_type in _CORRECTIONS:
        step = replace(step, event=_correction(viewer.keys, step.event))
    return _past(viewer, vars(step))


def _past(_: Viewer, past: Record) -> Record:
    causes = {
        name: why if why in ("discarded", "waiting") else f"it fails: {WITHHELD}"
        for name, why in past["left_out"].items()
    }
    return past | {"left_out": causes}


def _export(viewer: Viewer, held: Record) -> Record:
    events = [_event(viewer, one) for one in held["events"]]
    sent = [one for one in held["messages"] if one["state"] == "sent"]  # A sent message's body is not stored.
    own = {"user_ids": held["user_ids"], "events": events, "rows": held["rows"], "messages": sent}
    return dict.fromkeys(held) | own


def _erasure(viewer: Viewer, result: Record) -> Record:
    return result | {
        name: [_cause(viewer, one) for one in result[name]] for name in ("pending", "warnings") if name in result
    }


def _redaction(viewer: Viewer, done: Redacted) -> Redacted:
    failed = {position: _cause(viewer, cause) for position, cause in done.failed.items()}
    return replace(done, failed=failed, pending=[_cause(viewer, one) for one in done.pending])


def _rejection(viewer: Viewer, reason: str) -> str:
    """A user may see why a rule refused their event, but not the error that kept the rule from running."""
    return reason if viewer.keys is None else _WHY_UNCHECKED.sub(rf"\1: {WITHHELD}", reason)


def _cause(_: Viewer, text: str) -> str:
    """Hide the text after the first colon, where the service's own words end and a quoted error begins."""
    words, colon, _quoted = text.partition(": ")
    return f"{words}: {WITHHELD}" if colon else text


_RULES: dict[Kind, Callable[[Viewer, Any], Any]] = {
    "event": _event,
    "entry": _entry,
    "step": _step,
    "past": _past,
    "export": _export,
    "erasure": _erasure,
    "redaction": _redaction,
    "rejection": _rejection,
    "cause": _cause,
}
