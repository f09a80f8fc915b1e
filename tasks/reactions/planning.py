"""Turning recorded row states into planned messages or rows. This needs no receiver, so outages do not stop it."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import starmap, takewhile, zip_longest
from operator import itemgetter
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from models.events.concealing import conceal
from models.events.keys import digest_of
from models.projection.columns import key_text
from models.projection.reactions import Mirror, Notify
from tasks.db import arrays, rows
from tasks.outbox import row_functions
from tasks.projection.parking import Failure
from tasks.reactions.outbox import THE_ROW, Outbox, Planned, Settled, key_of

log = logging.getLogger(__name__)

STATES_AT_A_TIME = 2000

_STATES = """
    SELECT state, deleted, quiet OR coalesce(position <= %(history)s, false), changed_at, trace, id, steps
    FROM projection_engine.row_states WHERE reaction = %(reaction)s
"""
_NEXT = f"{_STATES} ORDER BY id LIMIT %(limit)s"
# A rollup's writers hold its lock until they commit, so one transaction's states have consecutive ids.
_REST_OF_TRANSACTION = f"""
    {_STATES} AND id > %(last)s AND id < coalesce((
        SELECT id FROM projection_engine.row_states
        WHERE reaction = %(reaction)s AND id > %(last)s AND changed_at <> %(began)s ORDER BY id LIMIT 1
    ), {2**63 - 1}) AND changed_at = %(began)s ORDER BY id
"""
_DONE = "DELETE FROM projection_engine.row_states WHERE reaction = %s AND id = ANY(%s::bigint[])"
_CLEAR_ERROR = "UPDATE projection_engine.planned SET error = NULL WHERE id = %s"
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


class State(NamedTuple):
    text: str
    deleted: bool
    quiet: bool
    changed_at: datetime
    trace: str | None = None
    number: int = 0
    is_step: bool = False  # An intermediate state within one write, which was never stored in the table.


class _Wanted(NamedTuple):
    body: str
    at: datetime | None
    until: datetime | None


_Place = tuple[str, str]  # A row's ordering key, and the digest of its key.
_Called = dict[str, _Wanted]


@dataclass
class _Timeline:
    """One row's states in order, the messages that each calls for, and what was already planned for the row."""

    states: list[State] = field(default_factory=list)
    called: list[_Called] = field(default_factory=list)
    failure: Failure | None = None  # Set if `messages` failed on the last state.
    planned: dict[str, Planned] = field(default_factory=dict)

    def add_answers(self, answers: Iterator[_Called | BaseException]) -> None:
        """Fills in `called`. If `messages` failed on a state, the previous stored state's messages are used."""
        last = {name: _Wanted(one.body, one.at, one.until) for name, one in self.planned.items() if name != THE_ROW}
        for state in self.states:
            answer = {} if state.deleted else next(answers)
            self.failure = Failure.of("", 0, answer) if isinstance(answer, BaseException) else None
            self.called.append(last if isinstance(answer, BaseException) else answer)
            last = last if state.is_step else self.called[-1]

    def lasting(self, *, of_a_rollup: bool) -> Iterator[tuple[State, _Called]]:
        """Each state with its messages, except for a rollup's transient states in history.

        A rollup applies a write's inserts, updates and deletes one after another, so a group has transient states. As
        news, their messages are withdrawn by the next state. As history, they would be passed for ever.
        """
        for state, following, called in zip_longest(self.states, self.states[1:], self.called):
            is_history = following and all(one.quiet and not one.is_step for one in (state, following))
            if not (of_a_rollup and is_history and state.changed_at == following.changed_at):
                yield state, called

    def since(self, name: str, wanted: _Wanted) -> int:
        """The number of the state since which the row has called for this message in its current form."""
        latest_first = zip(reversed(self.states), reversed(self.called), strict=True)
        return min(
            (state.number for state, _ in takewhile(lambda pair: pair[1].get(name) == wanted, latest_first)), default=0
        )


def plan(outbox: Outbox, *, backfill: bool) -> bool:
    """Plans one batch. Returns False if recorded states are left, since those could still withdraw a message."""
    # Read the backfill's page first. Then any change that it shows is also among the states that are read next.
    page, page_end = _backfill_page(outbox) if backfill else ([], outbox.state["backfill_after"])
    taken = _next_states(outbox)
    timelines = _by_row(outbox, [state for record in taken for state in _states_in(outbox, *record)])
    if drained := len(taken) < STATES_AT_A_TIME:
        timelines |= {place: one for place, one in _by_row(outbox, page).items() if place not in timelines}
    done = _plan(outbox, timelines)
    if numbers := {state.number for one in done for state in one.states}:
        outbox.tx.run(_DONE, [outbox.reaction.name, arrays.array(numbers)])
    if drained := drained and len(done) == len(timelines):
        outbox.state["backfill_after"] = page_end
    return drained


def _next_states(outbox: Outbox) -> list[Any]:
    asked = {"history": outbox.state["history_through"], "reaction": outbox.reaction.name}
    taken = outbox.tx.rows(_NEXT, asked | {"limit": STATES_AT_A_TIME})
    if len(taken) == STATES_AT_A_TIME and _is_on_a_rollup(outbox):
        last = State(*taken[-1][:-1])
        taken += outbox.tx.rows(_REST_OF_TRANSACTION, asked | {"last": last.number, "began": last.changed_at})
    return taken


def _is_on_a_rollup(outbox: Outbox) -> bool:
    return outbox.reaction.source.name in outbox.service.registry.rollups


def plan_again(outbox: Outbox, failed: Planned) -> None:
    """Retries a row on which `messages` failed, with the full time limit."""
    outbox.tx.run(_CLEAR_ERROR, [failed.id])
    _plan(outbox, _by_row(outbox, [State(failed.body, False, True, failed.until or outbox.now)]))


def _states_in(outbox: Outbox, *record: Any) -> Iterator[State]:
    state, steps = State(*record[:-1]), record[-1]
    for cause, text in msgspec.json.decode(steps) if steps else ():
        yield state._replace(text=text, deleted=False, quiet=cause <= outbox.state["history_through"], is_step=True)
    yield state


def _backfill_page(outbox: Outbox) -> tuple[list[State], str | None]:
    reaction, table = outbox.reaction, outbox.reaction.source
    if (after := outbox.state["backfill_after"]) is None:
        return [], None
    size = reaction.batch_size if isinstance(reaction, Mirror) else STATES_AT_A_TIME
    found = rows.load_after(outbox.tx, table, key_of(reaction, after) if after else None, size)
    keys = [msgspec.json.encode(dict(zip(table.key, key, strict=True))).decode() for key in found]
    texts = keys if isinstance(reaction, Mirror) else [msgspec.json.encode(row).decode() for row in found.values()]
    return [State(text, False, True, outbox.now) for text in texts], keys[-1] if len(found) == size else None


def _by_row(outbox: Outbox, states: Sequence[State]) -> dict[_Place, _Timeline]:
    table, timelines = outbox.reaction.source, defaultdict[_Place, _Timeline](_Timeline)
    for state in states:
        key = key_of(outbox.reaction, state.text)
        digest = UUID(bytes=digest_of(key_text(key)))
        timelines[table.ordering_key(key), str(digest)].states.append(state)
    return timelines


def _plan(outbox: Outbox, timelines: dict[_Place, _Timeline]) -> list[_Timeline]:
    """Returns the timelines that were planned. There may not be time for all."""
    if not timelines:
        return []
    for one in _planned_for(outbox, list(timelines)):
        timelines[one.ordering_key, one.row_digest].planned[one.name] = one
    if isinstance(outbox.reaction, Mirror):
        _plan_rows(outbox, timelines)
    else:
        _plan_messages(outbox, timelines := _evaluated(outbox, outbox.reaction, timelines))
    return list(timelines.values())


def _plan_rows(outbox: Outbox, timelines: dict[_Place, _Timeline]) -> None:
    """Plans a mirror's rows. A waiting row is sent once however often it changes, and a refused row is retried."""
    refused = [
        one.planned.pop(THE_ROW) for one in timelines.values() if one.planned and one.planned[THE_ROW].dead_letter_id
    ]
    outbox.end(refused, "withdrawn")
    _store(
        outbox,
        [(*at, THE_ROW, one.states[0].text, None, None, None) for at, one in timelines.items() if not one.planned],
    )


def _store(outbox: Outbox, records: Sequence[Sequence[object]]) -> None:
    if records:
        types = ("text", "text", "text", "text", "timestamptz", "timestamptz", "text")
        columns = starmap(arrays.column, zip(zip(*records, strict=True), types, strict=True))
        outbox.tx.run(_PLAN, [outbox.reaction.name, *columns])


def _planned_for(outbox: Outbox, places: Sequence[_Place]) -> list[Planned]:
    keys, digests = arrays.columns(places)
    return outbox.select(_OF_ROWS, keys=keys, digests=digests)


def _plan_messages(outbox: Outbox, timelines: dict[_Place, _Timeline]) -> None:
    settled = outbox.settled({(key, name) for (key, _), one in timelines.items() for own in one.called for name in own})
    before, changed, withdrawn = dict(settled), [], list[Planned]()
    for place, timeline in timelines.items():
        wanted, planned = _wanted(place[0], timeline, settled, _is_on_a_rollup(outbox)), timeline.planned
        withdrawn += (one for name, one in planned.items() if name not in wanted)
        stored = {name: (one.body, one.at, one.until) for name, one in planned.items()}
        trace = next((state.trace for state in reversed(timeline.states) if state.trace), None)
        new = {name: one for name, one in wanted.items() if stored.get(name) != one}
        changed += [(timeline.since(name, one), (*place, name, *one, trace)) for name, one in new.items()]
    outbox.end(withdrawn, "withdrawn")
    _store(outbox, [record for _, record in sorted(changed, key=itemgetter(0))])
    outbox.settle(passed := [pair for pair, _ in settled.items() - before.items()], "passed")
    outbox.counts["passed"] += len(passed)
    failures = {place: one.failure for place, one in timelines.items() if one.failure}
    for where in {one.where for one in failures.values()}:
        log.error("the messages of %s failed on a row%s; see `projections dlq list`", outbox.reaction.name, where)
    for one in _planned_for(outbox, list(failures)) if failures else ():
        if one.name == THE_ROW:
            failure = failures[one.ordering_key, one.row_digest]
            outbox.make_dead_letter(one, failure.error, failure.traceback)


def _evaluated(outbox: Outbox, notify: Notify, timelines: dict[_Place, _Timeline]) -> dict[_Place, _Timeline]:
    """Runs `messages` on each state. Returns the rows for which there was time."""

    def call(text: str) -> _Called:
        try:
            messages = notify.called_for(notify.source.row_from_json(text), outbox.service.settings.calendar)
            return {name: _Wanted(one.json, one.at, one.until) for name, one in messages.items()}
        except BaseException as error:
            conceal(error, map(msgspec.json.decode(text).get, notify.source.personal))
            with suppress(Exception):  # Reading the row may be what failed.
                conceal(error, notify.source.personal_values(notify.source.row_from_json(text)))
            raise

    jobs = {
        place: row_functions.RowJob[_Called](
            place,
            [state.text for state in one.states if not state.deleted],
            (one.planned[THE_ROW].error or "") if THE_ROW in one.planned else "",
        )
        for place, one in timelines.items()
    }
    limit = min(notify.time_limit, outbox.service.timing.messages_call)
    function = row_functions.Function(f"messages of {notify.name}", "its messages function", call, limit)
    row_functions.evaluate(outbox.service, function, jobs.values(), outbox.tx.keep_alive)
    answered = {place: one.answers for place, one in jobs.items() if not one.unanswered}
    for place, answers in answered.items():
        timelines[place].add_answers(iter(answers))
    return {place: timelines[place] for place in answered}


def _wanted(key: str, timeline: _Timeline, settled: Settled, of_a_rollup: bool) -> _Called:
    """The messages to plan after the row's last state. Adds the passed ones to `settled`.

    A row on which `messages` failed gets an entry of its own. That entry's `until` is when the row changed. Its `at` is
    set if a failed state was news, in which case every later state counts as news too.
    """
    failed_news = THE_ROW in timeline.planned and timeline.planned[THE_ROW].at is not None
    wanted, live = _Called(), {name: one.at for name, one in timeline.planned.items()}
    for state, called in timeline.lasting(of_a_rollup=of_a_rollup):
        wanted, now = {}, state.changed_at
        for name, one in called.items():
            if settled.covers((key, name), one.at) or (name not in live and one.until and one.until < now):
                continue
            was_due = name in live and (live[name] or now) <= now
            if was_due or failed_news or not state.quiet or (one.at and one.at > now):
                wanted[name] = one
            else:
                settled[key, name] = now
        # The steps are followed by the row as it was stored before them, so what was due then must stay due.
        earlier = live if state.is_step else {}
        due = {name: at for name, at in earlier.items() if (at or now) <= now}
        live = earlier | {name: one.at for name, one in wanted.items()} | due
    if timeline.failure:
        last, news = timeline.states[-1], failed_news or not all(state.quiet for state in timeline.states)
        wanted[THE_ROW] = _Wanted(last.text, last.changed_at if news else None, last.changed_at)
    return wanted
