"""Counting the notices of accepted events, by kind and event type."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from models.events.message import Noticed
from models.events.notices import in_both_cases, in_other_case
from models.events.parsed import Parsed
from models.plurals import counted
from tasks.db import arrays
from tasks.db.database import Statements, Transaction

MAX_KEPT = 200

_COUNT = f"""
    INSERT INTO projection_engine.notices AS known (event_type, kind, count, text, position)
    SELECT * FROM unnest(%s::text[], %s::text[], %s::bigint[], %s::text[], %s::bigint[])
    ON CONFLICT (event_type, kind) DO UPDATE
    SET count = known.count + excluded.count, text = excluded.text, position = excluded.position, noticed_at = now();
    DELETE FROM projection_engine.notices WHERE (event_type, kind) IN (
        SELECT event_type, kind FROM projection_engine.notices ORDER BY position DESC OFFSET {MAX_KEPT}
    )
"""
_LATEST = """
    SELECT event_type, kind, count, text, position, noticed_at FROM projection_engine.notices
    WHERE %(hours)s IS NULL OR noticed_at > now() - %(hours)s * interval '1 hour' ORDER BY position DESC, kind
"""
_PRUNE = "DELETE FROM projection_engine.notices WHERE noticed_at < now() - %s * interval '1 day'"


def mark_both_cases(events: Sequence[Parsed], known: Callable[[Collection[str]], set[str]]) -> None:
    """For UUID ids that arrive in both letter cases. `known` gives those of some keys that have events, new or old."""
    others = {other: key for key in {parsed.ordering_key for parsed in events} if (other := in_other_case(key))}
    doubled = {others[other] for other in known(others)}
    for parsed in events if doubled else ():
        if parsed.ordering_key in doubled:
            parsed.notices += (in_both_cases(parsed.ordering_key),)


def of_events(events: Iterable[Parsed]) -> list[Noticed]:
    return summed(
        Noticed(notice.kind, parsed.event_type, 1, notice.text, parsed.position, parsed.message.line)
        for parsed in events
        if parsed.notices
        for notice in {notice.kind: notice for notice in parsed.notices}.values()
    )


def summed(found: Iterable[Noticed]) -> list[Noticed]:
    """One for each kind and type, of which only the latest are kept."""
    totals: dict[tuple[str, str], Noticed] = {}
    for one in found:
        earlier = totals.pop((one.kind, one.event_type), None)
        totals[one.kind, one.event_type] = replace(one, count=one.count + earlier.count) if earlier else one
    return list(totals.values())[-MAX_KEPT:]


def record(tx: Transaction, found: Sequence[Noticed]) -> None:
    """The example is kept as a position, so that erasing its event leaves nothing here."""
    if found:
        rows = [(one.event_type, one.kind, one.count, one.text, one.position) for one in found]
        tx.run(_COUNT, arrays.columns(rows))


def latest(tx: Statements, hours: float | None = None) -> list[Any]:
    return tx.records(_LATEST, {"hours": hours})


def described(event_type: str, count: int, text: str) -> str:
    return f"{counted(count, 'event')} of the type {event_type!r}: {text}"


def prune(tx: Statements, days: float) -> None:
    tx.run(_PRUNE, [days])
