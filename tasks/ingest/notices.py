"""Counting the notices of accepted events, by kind and event type."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, cast

from msgspec.structs import replace
from typing_extensions import TypedDict

from models.events.message import Noticed
from models.events.notices import in_both_cases, in_other_case
from models.events.parsed import Parsed
from models.quantities import counted
from tasks.audit import actions
from tasks.db import arrays
from tasks.db.arguments import checked_id
from tasks.db.database import Statements, Transaction
from tasks.db.errors import Problem
from tasks.runtime.service import Service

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
_CHOSEN = """
    FROM projection_engine.notices
    WHERE (%(type)s IS NULL OR event_type = %(type)s) AND (%(kind)s IS NULL OR kind = %(kind)s)
"""
_DISMISS = f"""
    WITH gone AS (DELETE {_CHOSEN} AND (%(seen)s IS NULL OR position = %(seen)s) RETURNING kind)
    SELECT count(*) AS dismissed, (SELECT count(*) {_CHOSEN}) - count(*) AS renewed FROM gone
"""


class Dismissed(TypedDict):
    dismissed: int
    renewed: int  # Notices that stay, because a newer event has caused them since they were seen.


def mark_both_cases(events: Sequence[Parsed], known: Callable[[Collection[str]], set[str]]) -> None:
    """Add a notice to events whose UUID key also occurs in the other letter case. `known` picks keys with events."""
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
    """Add up the notices for each kind and event type, and keep the latest MAX_KEPT totals."""
    totals: dict[tuple[str, str], Noticed] = {}
    for one in found:
        earlier = totals.pop((one.kind, one.event_type), None)
        totals[one.kind, one.event_type] = replace(one, count=one.count + earlier.count) if earlier else one
    return list(totals.values())[-MAX_KEPT:]


def record(tx: Transaction, found: Sequence[Noticed]) -> None:
    """Store the counts. An example event is kept only as a position, so erasing the event leaves nothing here."""
    if found:
        rows = [(one.event_type, one.kind, one.count, one.text, one.position) for one in found]
        tx.run(_COUNT, arrays.columns(rows))


def latest(tx: Statements, hours: float | None = None) -> list[Any]:
    return tx.records(_LATEST, {"hours": hours})


def described(event_type: str, count: int, text: str) -> str:
    return f"{counted(count, 'event')} of the type {event_type!r}: {text}"


@actions.recorded("dismiss notices", fails_by="renewed")
def dismiss(
    service: Service, event_type: str | None, kind: str | None, position: int | None = None, everything: bool = False
) -> Dismissed:
    """Dismiss notices until a new event causes them. With `position`, only if that is still their latest event."""
    if not (event_type or kind or everything):
        raise Problem("say which notices to dismiss: give a type, a kind, or --all")
    chosen = {"type": event_type and checked_id("the type", event_type), "kind": kind and checked_id("the kind", kind)}
    return cast(Dismissed, service.database.records(_DISMISS, chosen | {"seen": position})[0])


def prune(tx: Statements, days: float) -> None:
    tx.run(_PRUNE, [days])
