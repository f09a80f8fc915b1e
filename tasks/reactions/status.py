"""The status of each reaction, and the messages that were sent or are planned for a key."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from models.quantities import counted
from tasks.db.database import Statements
from tasks.journal import aliases
from tasks.outbox import records as sinks
from tasks.reactions import deployment, holding
from tasks.reactions.outbox import Declared, sink_name, why_fenced
from tasks.reactions.sending import NOTHING_TAKEN, WANTS_NO_MORE
from tasks.runtime.extension import Finding, Report, Verdict
from tasks.runtime.service import Service
from tasks.runtime.timing import Timing
from tasks.runtime.waiting import MOST_COUNTED, Waiting

OUTCOMES = ("sent", "failed", "refused", "expired", "withdrawn", "passed", "discarded")
METRICS = {
    "reaction_waiting": (("reaction",), "Changes and due messages that a reaction has yet to send."),
    "reaction_oldest_seconds": (
        ("reaction",),
        "How long the reaction's oldest unsent change or due message has waited.",
    ),
    "reaction_failing": (("reaction",), "Messages or rows of the reaction whose last attempt failed."),
    "reaction_dead_letters": (("reaction",), "Messages or rows of the reaction that are dead letters."),
    "reaction_paused": (("reaction",), "1 if an operator or the receiver has paused the reaction."),
    "reaction_deliveries_total": (("reaction", "outcome"), "The reaction's messages or rows, by outcome."),
}
# Causes that health may show to a caller without a token.
_PUBLIC_CAUSE = re.compile(rf"(the receiver answered \d+|Refused)({NOTHING_TAKEN})?")
_MOST_HELD = 10_000  # Only this many of the oldest due messages are looked at.
_PLANNED = "FROM projection_engine.planned WHERE reaction = reactions.name"
_STORED = f"""
    SELECT *,
        (SELECT count(*) FROM (SELECT {_PLANNED} AND retry_at IS NOT NULL LIMIT {MOST_COUNTED}) some_of) AS failing,
        (SELECT count(*) {_PLANNED} AND due_at IS NULL) AS dead_letters,
        (SELECT min(error) {_PLANNED} AND due_at IS NULL AND name = '' AND kind = 'notify') AS row_error,
        (SELECT min(due_at) {_PLANNED} AND due_at > now()) AS next_at
    FROM projection_engine.reactions
"""
_DUE = "SELECT due_at FROM projection_engine.planned WHERE reaction = %s AND due_at <= now() ORDER BY due_at"
_HELD = f"""
    SELECT ordering_key, name, why FROM (
        SELECT ordering_key, name, {{why}} AS why FROM projection_engine.planned
        WHERE reaction = %(reaction)s AND due_at <= now() AND (%(keys)s::text[] IS NULL OR ordering_key = ANY(%(keys)s))
        ORDER BY due_at LIMIT {_MOST_HELD}
    ) due WHERE why IS NOT NULL
"""
_CHANGED = "SELECT changed_at FROM projection_engine.row_states WHERE reaction = %s ORDER BY id"
_OF_KEYS = """
    SELECT reaction, ordering_key, name, outcome AS state, settled_at AS at, NULL AS until, NULL AS body, NULL AS error
    FROM projection_engine.settled WHERE ordering_key = ANY(%(keys)s)
    UNION ALL
    SELECT reaction, ordering_key, name, CASE
        WHEN due_at IS NULL THEN 'dead' WHEN retry_at IS NOT NULL THEN 'failing'
        WHEN due_at > now() THEN 'planned' ELSE 'due'
    END, due_at, CASE WHEN name <> '' THEN until END, body, error
    FROM projection_engine.planned WHERE ordering_key = ANY(%(keys)s)
    ORDER BY reaction, at, name
"""


@dataclass
class ReactionStatus:
    name: str
    kind: str  # mirror or notify
    source: str
    state: str  # running, backfilling, failing, paused, not_deployed or not_declared
    waiting: int = 0  # Capped at 100,000 changes plus 100,000 messages.
    oldest_seconds: float = 0
    failing: int = 0
    dead_letters: int = 0
    next_at: datetime | None = None  # The first timer that is not due yet.
    cause: str | None = None  # Why it fails, is not deployed, or was paused by the receiver.
    totals: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OUTCOMES, 0))
    held: dict[str, int] = field(default_factory=dict)  # How many waiting messages are held back, by cause.
    row_error: str | None = None  # Why `messages` failed on a row that is a dead letter.


@dataclass
class MessageRecord:
    reaction: str
    ordering_key: str
    name: str  # Empty for a row that a mirror has yet to send.
    state: str  # planned, due, held, failing, dead, sent, passed, expired or discarded
    at: datetime | None
    until: datetime | None
    body: Any
    error: str | None


def status(service: Service) -> list[ReactionStatus]:
    with service.database.transaction(snapshot=True) as tx:
        stored = {record["name"]: record for record in tx.records(_STORED)}
        return [_of(service, tx, name, stored.get(name)) for name in sorted({*stored, *service.registry.reactions})]


def _of(service: Service, tx: Statements, name: str, stored: dict[str, Any] | None) -> ReactionStatus:
    reaction, fenced = service.registry.reactions.get(name), None
    if (
        reaction
        and not (fenced := why_fenced(reaction, stored))
        and (fault := deployment.trigger(service, reaction).fault(tx))
    ):
        fenced = f"the trigger that feeds {name} {fault}; run `projections migrate`"
    if stored is None:
        assert reaction
        return ReactionStatus(name, reaction.kind, reaction.source.name, "not_deployed", cause=fenced)
    states = {
        "not_declared": reaction is None,
        "not_deployed": fenced,
        "paused": stored["paused"],
        "failing": stored["failing"],
        "backfilling": stored["backfill_after"] is not None,
    }
    waits = [Waiting.read(tx, query, [name]) for query in (_DUE, _CHANGED)]
    error = sinks.read(tx, sink_name(name)).problem or ""
    return ReactionStatus(
        **{part: stored[part] for part in ("name", "kind", "source", "failing", "dead_letters", "next_at")},
        state=next((state for state, holds in states.items() if holds), "running"),
        waiting=sum(one.count for one in waits),
        oldest_seconds=round(max(one.seconds for one in waits), 3),
        cause=fenced or (error if stored["failing"] or error.endswith(WANTS_NO_MORE) else "") or None,
        totals={outcome: stored["counters"].get(outcome, 0) for outcome in OUTCOMES},
        held=dict(Counter(_held(service, tx, reaction).values())) if reaction and waits[0].count else {},
        row_error=stored["row_error"],
    )


def _held(
    service: Service, tx: Statements, reaction: Declared, keys: list[str] | None = None
) -> dict[tuple[str, str], str]:
    """What each held message waits for, by its ordering key and name."""
    holds = holding.holds(service, tx, reaction)
    found = tx.rows(_HELD.format(why=holds.why), holds.parameters | {"reaction": reaction.name, "keys": keys})
    return {(key, name): cause for key, name, cause in found}


def findings(timing: Timing, one: ReactionStatus) -> Iterator[Finding]:
    """A reaction is at worst degraded, since restarting this service does not bring a receiver back."""
    name, late = f"the reaction {one.name}", one.oldest_seconds >= timing.lag_degraded
    waiting = f"{one.waiting:,} waiting for up to {one.oldest_seconds:,.0f} s"
    verdict: Verdict = "degraded" if late else "healthy"
    if one.state == "not_deployed":
        yield Finding("degraded", str(one.cause))
    elif one.state == "not_declared":
        advice = f"add its module to PROJECTOR_MODULES, or run `projections reactions retire {one.name}`"
        yield Finding(verdict, f"{name} is not declared here, and has {waiting}; {advice}")
    elif one.state == "failing":
        failing, is_public = f"{name} is failing, with {waiting}", _PUBLIC_CAUSE.fullmatch(one.cause or "")
        yield (
            Finding("degraded", f"{failing}: {one.cause}")
            if is_public
            else Finding.because("degraded", failing, one.cause)
        )
    elif one.state == "paused" and (one.cause or "").endswith(WANTS_NO_MORE):
        advice = f"run `projections resume {one.name}` once it does"
        yield Finding("degraded", f"{name} is paused, with {waiting}: {one.cause}; {advice}")
    elif one.state != "running":
        yield Finding("healthy", f"{name} is {one.state}, with {waiting}")
    elif late and one.waiting > sum(one.held.values()):
        advice = f"check its queue's workers, and that {one.source} is up to date"
        yield Finding("degraded", f"{name} has {waiting}; {advice}")
    for cause, count in one.held.items():
        yield Finding(verdict, f"{name} holds back {counted(count, 'message')} for {cause}")
    if one.dead_letters:
        dead = f"{name} has {counted(one.dead_letters, 'dead letter')}"
        advice = f"see `projections dlq list --projector {one.name}`"
        quoting = one.row_error and f"{dead}, as a row failed with {one.row_error}; {advice}"
        yield Finding("degraded", f"{dead}; {advice}", quoting)


def report(service: Service) -> Report:
    found = status(service)
    result = Report([finding for one in found for finding in findings(service.timing, one)])
    result.fields = {"reactions": {one.name: one for one in found}}
    for one in found:
        figures = one.waiting, one.oldest_seconds, one.failing, one.dead_letters, one.state == "paused"
        result.samples += ((metric, (one.name,), figure) for metric, figure in zip(METRICS, figures, strict=False))
        result.samples += (("reaction_deliveries_total", (one.name, outcome), n) for outcome, n in one.totals.items())
    return result


def of_person(service: Service, key: str) -> list[MessageRecord]:
    """The messages of this key, and of the users who were merged with it."""
    records = of_keys(tx := service.database, keys := aliases.of_person(tx, key))
    due = {one.reaction for one in records if one.state == "due"} & service.registry.reactions.keys()
    held = {name: _held(service, tx, service.registry.reactions[name], keys) for name in due}
    for one in records:
        if one.state == "due" and (cause := held.get(one.reaction, {}).get((one.ordering_key, one.name))):
            one.state, one.error = "held", f"it waits for {cause}"
    return records


def of_keys(tx: Statements, keys: Sequence[str]) -> list[MessageRecord]:
    """The messages of one person's keys. A message that was recorded under several merged keys is listed once."""
    records = tx.records(_OF_KEYS, {"keys": list(keys)})
    sent = {
        (one["reaction"], one["name"]) for one in records if (one["ordering_key"], one["state"]) == (keys[0], "sent")
    }
    records = [one for one in records if one["ordering_key"] == keys[0] or (one["reaction"], one["name"]) not in sent]
    return [MessageRecord(**one | {"body": one["body"] and msgspec.json.decode(one["body"])}) for one in records]
