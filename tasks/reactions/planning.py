"""From the recorded states of rows to what must be sent. It needs no receiver, so it goes on through any outage."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import starmap, takewhile
from operator import itemgetter
from typing import NamedTuple
from uuid import UUID

import msgspec

from models.events.calendar import Calendar
from models.events.keys import digest_of
from models.projection.reactions import Mirror, Notify
from tasks.db import arrays, rows
from tasks.projection.parking import Failure
from tasks.reactions.outbox import THE_ROW, Outbox, Planned, key_of, row_of

STATES_AT_A_TIME = 2000

_TAKE = f"""
    WITH taken AS (
        DELETE FROM projection_engine.row_states WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM projection_engine.row_states WHERE reaction = %s ORDER BY id LIMIT {STATES_AT_A_TIME}
        )) RETURNING *
    ) SELECT state, deleted, quiet, changed_at, trace, id FROM taken ORDER BY id
"""
_OF_ROWS = """
    id = ANY(ARRAY(
        SELECT id FROM unnest(%(keys)s::text[], %(digests)s::uuid[]) wanted (key, digest), LATERAL (
            SELECT id FROM projection_engine.planned
            WHERE (ordering_key, row_digest, reaction) = (key, digest, %(reaction)s) OFFSET 0
        ) found
    ))
"""
_PLAN = """
    INSERT INTO projection_engine.planned AS stored
        (reaction, ordering_key, row_digest, name, body, at, until, trace, due_at)
    SELECT %s, key, digest, name, body, at, until, trace,
           greatest(at, now() - (count(*) OVER () - place) * interval '1 microsecond')
    FROM unnest(%s::text[], %s::uuid[], %s::text[], %s::text[], %s::timestamptz[], %s::timestamptz[], %s::text[])
        WITH ORDINALITY AS sent (key, digest, name, body, at, until, trace, place)
    ON CONFLICT (ordering_key, row_digest, reaction, name) DO UPDATE SET
    body = excluded.body, at = excluded.at, until = excluded.until,
    due_at = CASE WHEN stored.at IS DISTINCT FROM excluded.at AND stored.due_at IS NOT NULL THEN excluded.due_at
                  ELSE stored.due_at END,
    retry_at = CASE WHEN stored.at IS NOT DISTINCT FROM excluded.at THEN stored.retry_at END
"""
_PASS = """
    INSERT INTO projection_engine.settled (reaction, ordering_key, name, outcome)
    SELECT %s, *, 'passed' FROM unnest(%s::text[], %s::text[])
"""


class State(NamedTuple):
    text: str
    deleted: bool
    quiet: bool
    changed_at: datetime
    trace: str | None = None
    number: int = 0


class _Wanted(NamedTuple):
    body: str
    at: datetime | None
    until: datetime | None


_Place = tuple[str, str]  # A row's ordering key, and the digest of its key.
_Called = dict[str, _Wanted]


@dataclass
class _History:
    """One row's states in order, with what each calls for, and what was planned for it before them."""

    states: list[State] = field(default_factory=list)
    called: list[_Called] = field(default_factory=list)
    failure: Failure | None = None  # Of the last state.
    planned: dict[str, Planned] = field(default_factory=dict)

    def since(self, name: str, wanted: _Wanted) -> int:
        """The number of the state from which on the message was called for as it is now."""
        latest_first = zip(reversed(self.states), reversed(self.called), strict=True)
        return min(
            (state.number for state, _ in takewhile(lambda pair: pair[1].get(name) == wanted, latest_first)), default=0
        )


def plan(outbox: Outbox, *, backfill: bool) -> bool:
    """One step. Returns False if recorded states are left, which could still withdraw a message."""
    # The page is read first. So if a change shows in it, the states that are taken next have that change.
    page, page_end = _page(outbox) if backfill else ([], outbox.state["backfill_after"])
    taken = list(starmap(State, outbox.tx.rows(_TAKE, [outbox.reaction.name])))
    histories = _by_row(outbox, taken)
    if drained := len(taken) < STATES_AT_A_TIME:
        histories |= {place: one for place, one in _by_row(outbox, page).items() if place not in histories}
        outbox.state["backfill_after"] = page_end
    _plan(outbox, histories)
    return drained


def plan_again(outbox: Outbox, failed: Planned) -> None:
    """For a row on which `messages` failed."""
    _plan(outbox, _by_row(outbox, [State(failed.body, False, True, failed.until or outbox.now)]))


def _page(outbox: Outbox) -> tuple[list[State], str | None]:
    reaction, table = outbox.reaction, outbox.reaction.source
    if (after := outbox.state["backfill_after"]) is None:
        return [], None
    size = reaction.batch_size if isinstance(reaction, Mirror) else STATES_AT_A_TIME
    found = rows.load_after(outbox.tx, table, key_of(reaction, after) if after else None, size)
    keys = [msgspec.json.encode(dict(zip(table.key, key, strict=True))).decode() for key in found]
    texts = keys if isinstance(reaction, Mirror) else [msgspec.json.encode(row).decode() for row in found.values()]
    return [State(text, False, True, outbox.now) for text in texts], keys[-1] if len(found) == size else None


def _by_row(outbox: Outbox, states: Sequence[State]) -> dict[_Place, _History]:
    table, histories = outbox.reaction.source, defaultdict[_Place, _History](_History)
    for state in states:
        key = key_of(outbox.reaction, state.text)
        digest = UUID(bytes=digest_of(msgspec.json.encode(key).decode()))
        histories[table.ordering_key(key), str(digest)].states.append(state)
    return histories


def _plan(outbox: Outbox, histories: dict[_Place, _History]) -> None:
    if not histories:
        return
    for one in _planned_for(outbox, list(histories)):
        histories[one.ordering_key, one.row_digest].planned[one.name] = one
    if isinstance(outbox.reaction, Mirror):
        _plan_rows(outbox, histories)
    else:
        _plan_messages(outbox, outbox.reaction, histories)


def _plan_rows(outbox: Outbox, histories: dict[_Place, _History]) -> None:
    """A row that waits is sent once, however often it changes. One that was refused gets another try."""
    refused = [
        one.planned.pop(THE_ROW) for one in histories.values() if one.planned and one.planned[THE_ROW].dead_letter_id
    ]
    outbox.end(refused, "withdrawn")
    _store(
        outbox,
        [(*at, THE_ROW, one.states[0].text, None, None, None) for at, one in histories.items() if not one.planned],
    )


def _store(outbox: Outbox, records: Sequence[Sequence[object]]) -> None:
    if records:
        types = ("text", "text", "text", "text", "timestamptz", "timestamptz", "text")
        columns = starmap(arrays.column, zip(zip(*records, strict=True), types, strict=True))
        outbox.tx.run(_PLAN, [outbox.reaction.name, *columns])


def _planned_for(outbox: Outbox, places: Sequence[_Place]) -> list[Planned]:
    keys, digests = arrays.columns(places)
    return outbox.select(_OF_ROWS, keys=keys, digests=digests)


def _plan_messages(outbox: Outbox, notify: Notify, histories: dict[_Place, _History]) -> None:
    for history in histories.values():
        _ask(notify, history, outbox.service.settings.calendar)
    settled = outbox.settled({(key, name) for (key, _), one in histories.items() for own in one.called for name in own})
    before, changed, withdrawn = set(settled), [], list[Planned]()
    for place, history in histories.items():
        wanted, planned = _wanted(place[0], history, settled), history.planned
        withdrawn += (one for name, one in planned.items() if name not in wanted)
        stored = {name: (one.body, one.at, one.until) for name, one in planned.items()}
        trace = next((state.trace for state in reversed(history.states) if state.trace), None)
        new = {name: one for name, one in wanted.items() if stored.get(name) != one}
        changed += [(history.since(name, one), (*place, name, *one, trace)) for name, one in new.items()]
    outbox.end(withdrawn, "withdrawn")
    _store(outbox, [record for _, record in sorted(changed, key=itemgetter(0))])
    if passed := settled - before:
        outbox.tx.run(_PASS, [notify.name, *arrays.columns(passed)])
        outbox.counts["passed"] += len(passed)
    failures = {place: one.failure for place, one in histories.items() if one.failure}
    for one in _planned_for(outbox, list(failures)) if failures else ():
        if one.name == THE_ROW:
            failure = failures[one.ordering_key, one.row_digest]
            outbox.make_dead_letter(one, failure.error, failure.traceback)


def _ask(notify: Notify, history: _History, calendar: Calendar) -> None:
    """A state on which `messages` fails calls for what the one before it did."""
    called = {name: _Wanted(one.body, one.at, one.until) for name, one in history.planned.items() if name != THE_ROW}
    for state in history.states:
        try:
            messages = {} if state.deleted else notify.called_for(row_of(notify, state.text), calendar)
            called = {name: _Wanted(one.json, one.at, one.until) for name, one in messages.items()}
            history.failure = None
        except Exception as error:
            history.failure = Failure.of("", 0, error)
        history.called.append(called)


def _wanted(key: str, history: _History, settled: set[tuple[str, str]]) -> _Called:
    """What must be planned after the row's last state. Adds to `settled` what has passed.

    A row on which `messages` failed is kept as its own entry. Its `at` is set if a state that failed was news, which
    every later state then is too, and its `until` is when it changed.
    """
    failed_news = THE_ROW in history.planned and history.planned[THE_ROW].at is not None
    wanted, live = _Called(), set(history.planned)
    for state, called in zip(history.states, history.called, strict=True):
        wanted = {}
        for name, one in called.items():
            if (key, name) in settled or (name not in live and one.until and one.until < state.changed_at):
                continue
            if name in live or failed_news or not state.quiet or (one.at and one.at > state.changed_at):
                wanted[name] = one
            else:
                settled.add((key, name))
        live = set(wanted)
    if history.failure:
        last, news = history.states[-1], failed_news or not all(state.quiet for state in history.states)
        wanted[THE_ROW] = _Wanted(last.text, last.changed_at if news else None, last.changed_at)
    return wanted
