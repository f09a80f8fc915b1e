"""Why a learner's streak was what it was: the days around a date, and the events that changed them afterwards."""

import datetime as dt
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from models.errors import Invalid
from models.events.corrections import Correction
from models.events.envelope import RESERVED, Event
from models.events.keys import user_of
from models.events.message import Entry
from models.learning.stats import DailyStats, StudyEvent, stats
from models.projection.changes import State
from models.projection.row import table_of
from tasks.db import rows
from tasks.journal import aliases, browsing, corrections, entries, merges
from tasks.journal.stored_text import JournalRow
from tasks.learning.learners import Progress, are_on, past_progress, with_learners_day
from tasks.projection import discards, reconcile
from tasks.queries import history
from tasks.queries.history import Past
from tasks.queries.stored_events import counts_as
from tasks.runtime.service import Service

Cause = Literal["voided", "moved away", "moved here", "amended", "restored", "merged", "late", "discarded", "waiting"]

_DAY = dt.timedelta(days=1)
_AROUND_THE_DATE, _AROUND_A_BREAK = range(-10, 4), range(-1, 2)
_BY_A_CORRECTION = {"voided", "moved away", "moved here", "amended", "restored"}
_SAMPLE = 2


@dataclass
class StreakDay:
    date: dt.date
    reviews: int | None  # None if the learner did not study.
    studied_as_known: bool | None  # Judged by the events that had arrived then. None after the date asked for.


@dataclass
class NamedEvent:
    position: int
    event_id: str
    event_type: str


@dataclass
class Revision:
    """A group of one study day's events that arrived late, were corrected or are not applied, with the cause."""

    date: dt.date
    cause: Cause
    other: str | None  # The day that they moved to or from, or the merged user that they were sent as.
    received_at: dt.datetime  # When the last of them, or of their corrections, arrived.
    events: int
    sample: list[NamedEvent]


@dataclass
class Streak:
    first: dt.date | None  # The streak's first day. If the streak is 0, the previous streak's.
    last: dt.date | None
    missed: dt.date | None  # The missed day before the streak, or after it if it has ended.
    days: list[StreakDay]  # The days around the date and around each break. Days between may be omitted.
    revisions: list[Revision]
    as_known: Progress | None  # From the events, corrections and merges that had arrived at the time.


class _Run(NamedTuple):
    first: dt.date
    last: dt.date
    gap: dt.date


class _Revised(NamedTuple):
    date: dt.date
    cause: Cause
    other: str | None = None


def explained(service: Service, key: str, past: Past) -> Streak | None:
    """Explain the learner's streak at a past point. None if the `stats` projector's rows are not available."""
    if not are_on(service) or stats.name in past.left_out:
        return None
    with service.database.transaction(snapshot=True) as tx:
        head = entries.head(tx)
        own = list(browsing.at(tx, browsing.positions_of(tx, [key], 0, head)))
        effect = corrections.of_keys(tx, {key: head})
        present = _reviews(rows.load_owned(tx, [table_of(DailyStats)], [key]))
    senders = _senders(service, key, own)
    known = _as_known(service, key, own, senders, past)
    studied, studied_as_known = _reviews(past.state), _reviews(known.state)
    run = _run(studied, past.day)
    today = service.settings.calendar.study_day(service.now(), past.timezone)
    dates = _dates(past.day, today, [run, _run(studied_as_known, past.day)])
    return Streak(
        first=run and run.first,
        last=run and run.last,
        missed=run.gap if run and run.gap > min(studied) else None,
        days=[
            StreakDay(day, present.get(day), None)
            if day > past.day
            else StreakDay(day, studied.get(day), day in studied_as_known)
            for day in dates
        ],
        revisions=_revisions(service, key, own, effect, senders, set(dates)),
        as_known=past_progress(service, str(user_of(key)), known),
    )


def _reviews(state: State) -> dict[dt.date, int]:
    days = state.get(table_of(DailyStats), {}).values()
    return {one.date: sum(one.hour_distribution.values()) for one in days if isinstance(one, DailyStats)}


def _run(studied: Collection[dt.date], today: dt.date) -> _Run | None:
    firsts = sorted(day for day in studied if day - _DAY not in studied)
    runs = list(zip(firsts, sorted(day for day in studied if day + _DAY not in studied), strict=True))
    if current := [(first, last) for first, last in runs if last >= today - _DAY]:
        first, last = max(current, key=lambda run: run[1] - run[0])
        return _Run(first, last, first - _DAY)
    return _Run(*runs[-1], runs[-1][1] + _DAY) if runs else None


def _dates(asked: dt.date, today: dt.date, runs: list[_Run | None]) -> list[dt.date]:
    near = {asked + step * _DAY for step in _AROUND_THE_DATE}
    near.update(run.gap + step * _DAY for run in runs if run for step in _AROUND_A_BREAK)
    return sorted(day for day in near if day <= max(asked, today))


def _senders(service: Service, key: str, own: list[JournalRow]) -> dict[int, str]:
    """Map the position of each event that came from a merged user to the key that it was sent with."""
    if not (merged := aliases.merged_into(service.database, [key])):
        return {}
    named = ((one.position, service.registry.parser.named_key(one.event_type, one.text)) for one in own)
    return {position: sender for position, sender in named if sender and sender in merged}


def _as_known(service: Service, key: str, own: list[JournalRow], senders: dict[int, str], past: Past) -> Past:
    through = past.position or max((one.position for one in own if one.received_at <= past.instant), default=0)
    joined = {key, *merges.joined(service.database, key, through)}
    known = history.known_at(service, key, past, through, lambda entry: senders.get(entry.position, key) in joined)
    return with_learners_day(service, key, known)


def _revisions(
    service: Service,
    key: str,
    own: list[JournalRow],
    effect: dict[int, Correction],
    senders: dict[int, str],
    dates: set[dt.date],
) -> list[Revision]:
    received = {one.position: one.received_at for one in own}
    unapplied = _unapplied(service, key, own)
    groups = defaultdict[_Revised, list[tuple[JournalRow, dt.datetime]]](list)
    for event in (one for one in own if not one.event_type.startswith(RESERVED)):
        correction = effect.get(event.position)
        with suppress(Invalid):  # `Past.unreadable` reports it.
            for revised in _causes(
                service, event, correction, senders.get(event.position), unapplied.get(event.position)
            ):
                by = correction if correction and revised.cause in _BY_A_CORRECTION else event
                groups[revised].append((event, received.get(by.position, event.received_at)))
    return [_revision(revised, groups[revised]) for revised in groups if revised.date in dates]


def _unapplied(service: Service, key: str, own: list[JournalRow]) -> dict[int, Cause]:
    """Map the position of each study event that `stats` has not applied to the cause."""
    through = reconcile.positions(service.database, stats, [key]).get(key, 0)
    discarded = discards.of_keys(service.database, stats, [key]).get(key, ())
    positions = (one.position for one in own if one.event_type in (stats.event_types or ()))
    return {at: "discarded" if at in discarded else "waiting" for at in positions if at in discarded or at > through}


def _revision(revised: _Revised, events: list[tuple[JournalRow, dt.datetime]]) -> Revision:
    sample = [NamedEvent(one.position, one.event_id, one.event_type) for one, _ in events[:_SAMPLE]]
    return Revision(*revised, max(at for _, at in events), len(events), sample)


def _causes(
    service: Service, event: JournalRow, correction: Correction | None, sender: str | None, unapplied: Cause | None
) -> Iterator[_Revised]:
    """Why the event revised a day. It is late if it arrived after its study day had ended in its own zone."""
    sent, sent_for = _dated(service, event)
    if (meant := correction.replacement if correction else event) is None:
        yield _Revised(sent_for, "voided")
        return
    counted, day = _dated(service, meant) if correction else (sent, sent_for)
    if day != sent_for:
        yield from (_Revised(sent_for, "moved away", str(day)), _Revised(day, "moved here", str(sent_for)))
    elif correction:
        yield _Revised(day, counts_as(event, correction) or "restored")
    if unapplied:
        yield _Revised(day, unapplied)
    if sender:
        yield _Revised(day, "merged", user_of(sender))
    elif day == sent_for and service.settings.calendar.study_day(event.received_at, counted.timezone) > day:
        yield _Revised(day, "late")


def _dated(service: Service, stored: Entry | JournalRow) -> tuple[Event, dt.date]:
    event, calendar = service.registry.parser.codec.decode(stored.event_type, stored.text), service.settings.calendar
    if isinstance(event, StudyEvent):
        return event, DailyStats.date_of(event, calendar)
    return event, calendar.study_day(event.occurred_at, event.timezone)
