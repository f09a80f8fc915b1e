"""Exporting everything that is held on one person."""

from typing import Any

from models.events.corrections import MERGED
from models.events.documents import users_named
from models.events.keys import user_of
from tasks.audit import actions
from tasks.db.arguments import named
from tasks.db.database import Statements
from tasks.db.errors import NotFound
from tasks.derived import records as derived
from tasks.inbox import of_a_key as inbox
from tasks.ingest import quarantine
from tasks.journal import aliases
from tasks.journal.selection import with_message
from tasks.operations.exporting import READER_SECONDS
from tasks.projection import dead_letters, projector_state
from tasks.queries import stored_events
from tasks.queries.event_filter import Filter
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service

_WITHHELD = "(withheld, because it also names someone else)"


def of_person(service: Service, key: str) -> dict[str, Any]:
    held = held_on(service, key)
    if not any(found for name, found in held.items() if name != "user_ids"):
        raise NotFound(f"the service holds nothing on {named(key)}")
    actions.record_export(service, ordering_key=key)
    return held


def held_on(service: Service, key: str) -> dict[str, Any]:
    with service.database.transaction(snapshot=True, idle=READER_SECONDS) as tx:
        keys = aliases.of_person(tx, key)
        users = [user_of(one) for one in keys]
        pages = stored_events.pages(service, tx, Filter(ordering_key=key))
        held: dict[str, Any] = {
            "events": [_as_sent(service, one, users) for page in pages for one in page],
            "rows": _rows(tx, keys),
            "dead_letters": [_without_digest(one) for one in dead_letters.of_keys(tx, keys)],
            "rejected": [_own_part(one, users) for one in quarantine.rejected_of(tx, users)],
            "inbox": [
                {"recorded_at": entry.published_at, "event": _WITHHELD if is_shared else entry.data.decode()}
                for entry, is_shared in inbox.held_on(tx, service.registry.parser, keys)
            ],
        }
        for extension in extensions_of(service):
            held |= extension.held_on(tx, keys)
    return {"user_ids": users, **held}


def _as_sent(service: Service, found: stored_events.Found, users: list[str | None]) -> stored_events.SentEvent:
    """The event as it was sent. The text of a merge that is not in effect is withheld, since it names someone else."""
    sent = stored_events.as_sent(service, found)
    if sent["event_type"] == MERGED and not set(users_named(sent["plain"].encode())) <= set(users):
        return sent | {"plain": _WITHHELD, "original": _WITHHELD, "attributes": {}}
    return sent


def _own_part(rejected: dict[str, Any], users: list[str | None]) -> dict[str, Any]:
    """Withhold the content of a rejected message that also names other people."""
    if (own := [one for one in rejected["user_ids"] if one in users]) != rejected["user_ids"]:
        rejected |= {"user_ids": own, "reason": _WITHHELD, "data": _WITHHELD.encode(), "attributes": None}
    return _without_digest(rejected)


def _rows(tx: Statements, keys: list[str]) -> dict[str, list[dict[str, Any]]]:
    ids = [user_of(key) for key in keys]
    tables = [table for one in projector_state.of_all(tx).values() for table in one.tables_of(keys[0]).items()]
    tables += derived.owners_of(tx, keys[0]).items()
    found = {
        name: tx.records(f'SELECT * FROM "{name}" WHERE "{column}" = ANY(%s::text[])', [ids]) for name, column in tables
    }
    return {name: rows for name, rows in sorted(found.items()) if rows}


def _without_digest(record: dict[str, Any]) -> dict[str, Any]:
    return with_message({name: value for name, value in record.items() if name != "digest"})
