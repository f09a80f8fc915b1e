"""`Personal(keep_days=...)`: beat redacts each such field once its event is that old."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from time import monotonic

from models.errors import Invalid
from models.events.codec import Codec
from models.events.corrections import AMENDED
from models.events.envelope import EPOCH
from models.events.message import Entry
from models.events.personal import Personal, personal_names
from models.events.redacted_messages import RedactableMessage
from models.events.redaction import amended_type, as_folded, without
from models.quantities import counted
from tasks.journal import audit, browsing, entries, expiries
from tasks.journal.kept_messages import KeptMessages
from tasks.journal.segments import DAMAGED
from tasks.journal.stored_text import JournalRow
from tasks.operations.redactor import KEPT, Redactor
from tasks.runtime.extension import Finding, Report
from tasks.runtime.service import Service
from tasks.runtime.wakeups import MAINTENANCE_QUEUE, Work

WORK = Work("projections.redact_expired", MAINTENANCE_QUEUE, merge="redact")
_SCAN_STEP = 20_000
_DUE_AT_ONCE = 10_000  # Events. A large batch means that each key in a backlog is refolded less often.
_RETRY = timedelta(minutes=5)


def policy_of(codec: Codec) -> dict[str, dict[str, float]]:
    """Maps each event type to its expiring fields, and each of those to its `keep_days`."""
    days = {name: dict(_with_days(personal_names(one).items())) for name, one in codec.classes.items()}
    return {name: own for name, own in days.items() if own}


def as_text(policy: dict[str, dict[str, float]]) -> str:
    return json.dumps(policy, sort_keys=True)


def will_lose_a_field(codec: Codec, policy: dict[str, dict[str, float]], event: audit.Stored) -> bool:
    with suppress(Invalid):
        if names := policy.get(amended_type(event.event_type, event.text) or event.event_type):
            return bool(without(codec, event.event_type, event.text, names).values)
    return False


def _with_days(marks: Iterable[tuple[str, Personal]]) -> Iterator[tuple[str, float]]:
    return ((name, float(mark.keep_days)) for name, mark in marks if mark.keep_days)


def redact_expired(service: Service) -> None:
    """Redact for a limited time, and queue the rest behind the other maintenance tasks."""
    ends = monotonic() + service.timing.task_slice
    while step(service):
        if monotonic() > ends:
            return service.wake([WORK])


def step(service: Service) -> bool:
    """Do one batch of scanning and redacting. Returns False if there is no work, or another process is doing it."""
    if not (policy := policy_of(service.registry.parser.codec)):
        return False
    with service.exclusively(WORK.task, idle=60) as alone:
        if alone is None:
            return False
        expiry = _Expiry(alone, policy)
        return any([expiry.scan(), expiry.of_events(), *map(expiry.of_kept_messages, KEPT)])


class _Expiry:
    def __init__(self, service: Service, policy: dict[str, dict[str, float]]) -> None:
        self._service, self._database, self._policy = service, service.database, policy
        self._now: datetime = service.database.value("SELECT now()")

    def _times(self, event: Entry | JournalRow, received_at: datetime) -> dict[str, datetime]:
        """When each of the event's fields is due. Neither a future `occurred_at` nor an amendment can postpone that."""
        event_type, text, start = event.event_type, event.text, received_at
        with suppress(Invalid):
            event_type, text = as_folded(event_type, text)
            if event_type in self._policy:
                start = min(start, self._service.registry.parser.codec.envelope(event_type, text).occurred_at)
        return {name: start + timedelta(days=days) for name, days in self._policy.get(event_type, {}).items()}

    def scan(self) -> bool:
        database, policy = self._database, as_text(self._policy)
        if (after := expiries.scanned(database, policy)) is None:
            with database.transaction(by_key=False) as tx:
                expiries.restart(tx, policy)
                for table in KEPT:
                    table.look_again(tx)
        if (after := after or 0) >= (head := entries.head(database)):
            return False
        types, end = [*self._policy, AMENDED], min(head, after + _SCAN_STEP)
        found, reached = entries.received_since(database, types, after, end, EPOCH)
        times = {
            one.position: self._now if one.event_type == DAMAGED else min(self._times(one, at).values(), default=None)
            for one, at in found
        }
        with database.transaction() as tx:
            expiries.plan(tx, {position: at for position, at in times.items() if at}, {})
            expiries.advance(tx, reached)
        return True

    def of_events(self) -> bool:
        if not (positions := expiries.due(self._database, _DUE_AT_ONCE)):
            return False
        failed, later = dict[int, str](), dict[int, datetime | None].fromkeys(positions)
        redactor = Redactor(self._service, lambda one: self._due(self._times(one, one.received_at)), failed.__setitem__)
        for page in browsing.pages(self._database, positions, on_damaged=failed.__setitem__):
            self._database.keep_alive()
            redactor.redact(page)
            later |= {one.position: self._next(self._times(one, one.received_at).values()) for one in page}
        expiries.plan(self._database, later | dict.fromkeys(failed, self._now + _RETRY), failed)
        return True

    def of_kept_messages(self, table: KeptMessages) -> bool:
        with self._database.transaction() as tx:
            for one in (found := table.due(tx)):
                kept = RedactableMessage(self._service.registry.parser, one.message, one.stored_as)
                start = min(one.arrived_at, kept.occurred_at or one.arrived_at)
                longest_first = sorted(_with_days(kept.personal), key=lambda pair: -pair[1])
                times = {name: start + timedelta(days=days) for name, days in longest_first}
                if cleaned := kept.without(self._due(times)):
                    table.replace(tx, one, *cleaned)
                table.plan(tx, one, self._next(times.values()))
        return bool(found)

    def _due(self, times: dict[str, datetime]) -> list[str]:
        return [name for name, at in times.items() if at <= self._now]

    def _next(self, times: Iterable[datetime]) -> datetime | None:
        return min((at for at in times if at > self._now), default=None)


def is_behind(service: Service) -> bool:
    """Whether a stored event may have a field that is due."""
    if not (policy := policy_of(service.registry.parser.codec)):
        return False
    scanned = expiries.scanned(service.database, as_text(policy)) or 0
    return scanned < entries.head(service.database) or bool(expiries.due(service.database, 1))


def report(service: Service) -> Report:
    if not (policy := policy_of(service.registry.parser.codec)):
        return Report()
    database, work = service.database, "the redaction of personal fields that have expired"
    findings = expiries.overdue(database).findings(service.timing, work, MAINTENANCE_QUEUE)
    count, position, problem = expiries.failing(database)
    if count:
        words = f"{counted(count, 'event')} may keep personal fields past their time, the first at position {position}"
        findings.append(Finding.because("degraded", words, problem))
    if (left := entries.head(database) - (expiries.scanned(database, as_text(policy)) or 0)) > _SCAN_STEP:
        findings.append(Finding("healthy", f"beat has yet to search {left:,} events for personal fields that expire"))
    return Report(findings)
