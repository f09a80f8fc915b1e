"""A reaction's round: select the due work, prepare its calls, and record their outcomes."""

import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from time import monotonic

import msgspec

from models.events.concealing import conceal, masked_text
from models.events.masking import parts_in
from models.projection.projector import Refused
from models.projection.reactions import Delivery, Mirror, Notify, RetryAfter, RowChange
from tasks.db import arrays, rows
from tasks.db.errors import Outage
from tasks.journal import aliases
from tasks.outbox.calls import Expired
from tasks.outbox.policy import Outcomes, cause_of
from tasks.outbox.sink import Round
from tasks.projection.parking import Failure
from tasks.reactions import identity, refusals
from tasks.reactions.holding import Holds
from tasks.reactions.outbox import Outbox, Planned, key_of
from tasks.reactions.refusals import Declined, Gone, Group, Suspected
from tasks.runtime import tracing

MESSAGES_AT_A_TIME = 400
PROBE_SECONDS = 5  # The longest wait before a receiver that accepts nothing is tried with other messages.
MAX_PAUSE_SECONDS = 3600
_ROUNDS_OF_AN_OUTAGE = 3
_KEYS_OF_AN_OUTAGE = 4  # If fewer keys fail, their messages are assumed to be at fault, and not the receiver.
_SHRINK = 8  # With each failed attempt, a mirror's rows go in a batch that is this many times smaller.
DIED = Outage("the process ended while it was sending")
NOTHING_TAKEN = ", and nothing has been taken since; check the secret and the address, or the message if it is alone"
WANTS_NO_MORE = " and wants no more"  # The suffix of the sink's problem while the receiver has paused the reaction.

Send = Callable[[Notify, Delivery], object]

# A message that is failing holds back the later ones of its key.
_FRESH = """
    due_at <= %(now)s AND retry_at IS NULL AND {why} IS NULL AND NOT EXISTS (
        SELECT FROM projection_engine.planned failing WHERE failing.ordering_key = planned.ordering_key
            AND failing.reaction || '' = planned.reaction AND failing.retry_at > %(now)s
    ) ORDER BY due_at, id LIMIT %(limit)s
"""
_RETRIES = "retry_at <= %(now)s AND {why} IS NULL ORDER BY retry_at LIMIT %(limit)s"
_SUSPECTS = f"""
    retry_at > %(now)s AND starts_with(error, '{refusals.SUSPECT}') AND {{why}} IS NULL
    ORDER BY retry_at LIMIT %(limit)s
"""
_FAILED = """
    UPDATE projection_engine.planned
    SET attempts = attempts + 1, error = sent.error, retry_at = least(now() + delay * interval '1 second', until)
    FROM unnest(%s::bigint[], %s::text[], %s::float[]) sent (id, error, delay) WHERE planned.id = sent.id
"""
RETRY_NOW = "UPDATE projection_engine.planned SET retry_at = now() WHERE reaction = %s AND retry_at > now()"


def due(outbox: Outbox, holds: Holds) -> list[Planned]:
    """The retries and new work that are due, and the suspects, which are sent only if another call succeeds."""
    reaction = outbox.reaction
    limit = reaction.batch_size if isinstance(reaction, Mirror) else MESSAGES_AT_A_TIME

    def select(rest: str) -> list[Planned]:
        return outbox.select(rest.format(why=holds.why), limit=limit, **holds.parameters)

    retries, fresh = select(_RETRIES), select(_FRESH)
    if len(retries) == limit:  # The limit may have cut off a key's retry, and its later messages must wait for that.
        fresh = fresh if isinstance(reaction, Mirror) else _of_keys_without_retry(outbox, fresh)
    return [*retries, *fresh, *select(_SUSPECTS)] if retries or fresh else []


def _of_keys_without_retry(outbox: Outbox, fresh: list[Planned]) -> list[Planned]:
    keys = arrays.array({one.ordering_key for one in fresh})
    failing = outbox.select("ordering_key = ANY(%(keys)s::text[]) AND attempts > 0 AND due_at IS NOT NULL", keys=keys)
    held = {one.ordering_key for one in failing}
    return [one for one in fresh if one.ordering_key not in held]


def prepare(outbox: Outbox, planned: list[Planned], send: Send) -> Round:
    reaction = outbox.reaction
    if isinstance(reaction, Mirror):
        return _of_rows(outbox, reaction, planned)
    return _of_messages(outbox, reaction, _unsettled(outbox, planned), send)


def _round(outbox: Outbox, lines: list[list[list[Planned]]], call: Callable[[Group], object]) -> Round:
    """After a failed round the lines are shuffled, so that a few bad messages cannot block all others."""
    if outbox.pace.failures:
        random.shuffle(lines)
    if lines and lines[0][0][0].error == _text(DIED):  # After a crash, send one batch alone to find the cause.
        lines = [lines[0][:1]]
    outbox.state["sending"] = [one.id for line in lines for one in line[0]] or None
    ready = [line for line in lines if (line[0][0].retry_at or outbox.now) <= outbox.now]
    return Round(ready, call, more=True, review=partial(refusals.review, [one for line in lines for one in line]))


def _of_rows(outbox: Outbox, mirror: Mirror, planned: list[Planned]) -> Round:
    table, batches = mirror.source, defaultdict[int, list[list[Planned]]](lambda: [[]])
    for one in planned:
        splits = 5 if refusals.is_suspect(one) else min(one.attempts, 5)
        if len((own := batches[splits])[-1]) >= max(1, mirror.batch_size // _SHRINK**splits):
            own.append([])
        own[-1].append(one)
    keys = {one.id: key_of(mirror, one.body) for one in planned}
    current = rows.load(outbox.tx, table, keys.values())
    version = outbox.state["stamp"] = max(outbox.state["stamp"] + 1, int(outbox.now.timestamp() * 1e6))

    def call(batch: Group) -> None:
        found = ((keys[one.id], current.get(keys[one.id])) for one in batch)
        try:
            mirror.send([RowChange(key, row and table.copy(row), version) for key, row in found])
        except BaseException as error:
            conceal(error, table.personal_values(*(current.get(keys[one.id]) for one in batch)))
            conceal(error, [msgspec.json.decode(one.body).get(name) for name in table.personal for one in batch])
            raise

    return _round(outbox, [[batch] for own in batches.values() for batch in own], call)


def _unsettled(outbox: Outbox, planned: list[Planned]) -> list[Planned]:
    """Removes settled and expired messages, and skips those of users who have just been merged."""
    settled = identity.settled(outbox, planned)
    merged = aliases.of_keys(outbox.tx, {one.ordering_key for one in planned})
    by_outcome, seen = defaultdict[str, list[Planned]](list), set[tuple[str, str]]()
    for one in planned:
        if one.pair in settled:
            by_outcome["passed"].append(one)
        elif one.until and one.until <= outbox.now:
            by_outcome["expired"].append(one)
        elif one.pair not in seen and merged.resolved(one.ordering_key) == one.ordering_key:
            seen.add(one.pair)  # Two rows of a key may call for one name.
            by_outcome["send"].append(one)
    for outcome in ("passed", "expired"):
        outbox.end(by_outcome[outcome], outcome)
    return by_outcome["send"]


def _of_messages(outbox: Outbox, notify: Notify, planned: list[Planned], send: Send) -> Round:
    by_key, now, started = defaultdict[str, list[list[Planned]]](list), outbox.now, monotonic()
    for one in planned:
        by_key[one.ordering_key].append([one])
    ids = identity.attempt(outbox, planned)

    def call(alone: Group) -> None:
        (one,) = alone
        if one.until and one.until < now + timedelta(seconds=monotonic() - started):
            raise Expired
        message_id, body = ids[one.pair], msgspec.json.decode(one.body)
        parents: list[tracing.Parent] = [(one.trace, {"message_id": message_id})] if one.trace else []
        with tracing.spans(f"send {notify.name}", parents) as traceparents:
            try:
                send(notify, Delivery(message_id, one.ordering_key, one.name, body, *traceparents))
            except BaseException as error:
                if notify.source.personal:  # Any part of the message may come from a personal column.
                    conceal(error, parts_in([one.name, msgspec.json.decode(one.body)], keys=False))
                raise

    return _round(outbox, list(by_key.values()), call)


def record(outbox: Outbox, outcomes: Outcomes) -> None:
    reaction, failed = outbox.reaction, list[tuple[Group, BaseException]]()
    offered, outbox.state["sending"] = len(outbox.state["sending"] or ()), None
    outbox.end(sent := [one for group, error in outcomes if error is None for one in group], "sent")
    identity.share(outbox, sent if isinstance(reaction, Notify) else ())
    for group, error in outcomes:
        if isinstance(error, Expired):
            outbox.end(group, "expired")
        elif error and len(group) == 1 and (isinstance(error, Refused) or group[0].dead_letter_id):
            message_id = reaction.id_of(*identity.first_tried(outbox, group)[group[0].pair]) if group[0].name else None
            outbox.make_dead_letter(group[0], _text(error), Failure.of("", 0, error).traceback, message_id)
        elif error:
            failed.append((group, error))
    if any(error is None or isinstance(error, Refused) for _, error in outcomes):
        if outbox.pace.failures >= _ROUNDS_OF_AN_OUTAGE:
            outbox.tx.run(RETRY_NOW, [reaction.name])
        outbox.pace = replace(outbox.pace, failures=0)
    elif failed:
        outbox.pace = replace(outbox.pace, failures=outbox.pace.failures + 1)
    if failed:
        retries = [retry for group, error in failed for retry in _retries(outbox, group, error)]
        outbox.tx.run(_FAILED, arrays.columns(retries))
        outbox.counts["failed"] += len(retries)
        problem = _cause(failed[-1][1], is_down=outbox.pace.failures > 0)
        outbox.pace = replace(outbox.pace, problem=problem, wait=_wait(outbox, failed, offered))
    if gone := gone_in(outcomes):
        outbox.state["paused"], outbox.pace = True, replace(outbox.pace, problem=f"{gone}{WANTS_NO_MORE}")


def gone_in(outcomes: Outcomes) -> Gone | None:
    return next((error for _, error in outcomes if isinstance(error, Gone)), None)


def _wait(outbox: Outbox, failed: list[tuple[Group, BaseException]], offered: int) -> float:
    """How long the whole reaction pauses, if the receiver asks for that or seems down. It never shortens a pause."""
    pauses = [min(error.seconds, MAX_PAUSE_SECONDS) for _, error in failed if isinstance(error, RetryAfter)]
    keys = len({one.ordering_key for group, _ in failed for one in group})
    if outbox.pace.failures >= _ROUNDS_OF_AN_OUTAGE:  # A round of a mirror that is down tries only one batch.
        keys = max(keys, offered)
    if outbox.pace.failures and keys >= _KEYS_OF_AN_OUTAGE:
        pauses.append(_with_jitter(min(outbox.reaction.delay(outbox.pace.failures), PROBE_SECONDS)))
    return max([outbox.pace.wait, *pauses])


def _retries(outbox: Outbox, group: Group, error: BaseException) -> list[tuple[int, str, float]]:
    """Each item's id, error and delay. There is no delay for a refused batch, which is split, or after `RetryAfter`."""
    at_once = isinstance(error, RetryAfter) and error.seconds > 0
    if isinstance(error, Suspected) and len(group) > 1:
        at_once, error = True, error.refusal
    delay, text = 0 if at_once else _with_jitter(outbox.reaction.delay(group[0].attempts + 1)), _text(error)
    return [(one.id, text, delay) for one in group]


def _with_jitter(seconds: float) -> float:
    return seconds * random.uniform(0.5, 1)


def _cause(error: BaseException, *, is_down: bool = False) -> str:
    """Describes the error for health, without the text of an error from a user's sender."""
    if isinstance(error, Suspected):
        return _cause(error.refusal) + (NOTHING_TAKEN if is_down else "")
    return cause_of(error)


def _text(error: BaseException) -> str:
    if isinstance(error, Suspected):
        return refusals.SUSPECT + _text(error.refusal).removeprefix("Refused: ")
    text = f"Refused: {masked_text(error)}" if isinstance(error, Declined) else Failure.of("", 0, error).error
    return text.removeprefix("Outage: ").removeprefix("Problem: ")
