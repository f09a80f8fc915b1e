"""One reaction's planned and settled work, locked for a transaction."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from datetime import datetime
from decimal import Decimal
from functools import partial
from itertools import starmap
from typing import Any

import msgspec

from models.projection.reactions import Mirror, Notify
from models.projection.row import Key
from tasks.db import arrays
from tasks.db.database import Transaction
from tasks.db.errors import Problem
from tasks.journal import tombstones
from tasks.outbox import records, waking
from tasks.projection import dead_letters, sink_letters
from tasks.runtime.service import Service
from tasks.runtime.wakeups import Work

Declared = Mirror | Notify
THE_ROW = ""  # The `name` of an entry that stands for a whole row, and not for a message.
_decode_exactly = msgspec.json.Decoder(float_hook=Decimal).decode


@dataclass
class Planned:
    id: int
    ordering_key: str
    row_digest: str
    name: str
    body: str
    at: datetime | None
    until: datetime | None
    attempts: int
    error: str | None
    dead_letter_id: int | None
    trace: str | None
    retry_at: datetime | None

    @property
    def pair(self) -> tuple[str, str]:
        return self.ordering_key, self.name


class Settled(dict[tuple[str, str], datetime | None]):
    """By ordering key and name: when a message was passed, or None if it had another outcome."""

    def covers(self, pair: tuple[str, str], at: datetime | None) -> bool:
        """Whether the message is settled. A passed timer that is then set for a later time is not."""
        return pair in self and not (at and (passed_at := self[pair]) and at > passed_at)


PLANNED = ", ".join(field.name for field in fields(Planned))

_LOCK = "SELECT *, clock_timestamp() AS now FROM projection_engine.reactions WHERE name = %s FOR UPDATE"
_REPLACE_PASSED = """
    ON CONFLICT (ordering_key, reaction, name) DO UPDATE SET outcome = excluded.outcome, settled_at = now()
    WHERE settled.outcome = 'passed'
"""
_REMOVE = f"""
    WITH removed AS (DELETE FROM projection_engine.planned WHERE id = ANY(%(ids)s::bigint[]) RETURNING *),
    forgotten AS (
        DELETE FROM projection_engine.attempted WHERE %(outcome)s IS NOT NULL
            AND (ordering_key, reaction, name) IN (SELECT ordering_key, reaction, name FROM removed)
    )
    INSERT INTO projection_engine.settled (ordering_key, reaction, name, outcome)
    SELECT DISTINCT ordering_key, reaction, name, %(outcome)s FROM removed WHERE name <> '' AND %(outcome)s IS NOT NULL
    {_REPLACE_PASSED}
"""
_SETTLE = f"""
    INSERT INTO projection_engine.settled (reaction, ordering_key, name, outcome)
    SELECT %s, *, %s FROM unnest(%s::text[], %s::text[]) {_REPLACE_PASSED}
"""
_CUT_ERRORS = """
    UPDATE projection_engine.planned SET error = split_part(error, ': ', 1) || ': (redacted)'
    WHERE ordering_key = ANY(%s::text[]) AND strpos(error, ': ') > 0
"""
_MAKE_DEAD = """
    UPDATE projection_engine.planned
    SET due_at = NULL, retry_at = NULL, attempts = attempts + 1, error = %s, dead_letter_id = %s WHERE id = %s
"""


def sink_name(reaction: str) -> str:
    return f"reaction {reaction}"


def wake_up(reaction: str) -> Work:
    return waking.wake_up(sink_name(reaction), reaction)


def key_of(reaction: Declared, state: str) -> Key:
    """Decodes only the key. The rest of the state may no longer fit the row class, but a key never changes."""
    table, values = reaction.source, _decode_exactly(state)
    return table.key_from_json(values[name] for name in table.key)


def why_fenced(reaction: Declared, stored: dict[str, Any] | None) -> str | None:
    """Why this process may not plan and send, or None. Only the code that `migrate` deployed may."""
    if stored is None:
        return f"the reaction {reaction.name} is not deployed; run `projections migrate`"
    deployed, declared = (
        f"version {version} of a {kind} on {source}"
        for version, kind, source in (
            (stored["version"], stored["kind"], stored["source"]),
            (reaction.version, reaction.kind, reaction.source.name),
        )
    )
    advice = "deploy the newer code, or run `projections migrate` with it"
    return None if deployed == declared else f"{reaction.name} is {deployed}, but this code has {declared}; {advice}"


class Outbox:
    """Locks the reaction's row in `reactions`, which is `state`. `save` stores `state`, `pace` and `counts`."""

    def __init__(self, service: Service, tx: Transaction, reaction: Declared) -> None:
        self.service, self.tx, self.reaction = service, tx, reaction
        found = tx.records(_LOCK, [reaction.name])
        if cause := why_fenced(reaction, found[0] if found else None):
            raise Problem(cause)
        self.now: datetime = found[0].pop("now")
        self.state, self._stored, self.counts = found[0], dict(found[0]), Counter[str]()
        self.pace = self._stored_pace = records.read(tx, sink_name(reaction.name))

    def save(self) -> None:
        records.save(self.tx, sink_name(self.reaction.name), self._stored_pace, self.pace)
        changed = {name: value for name, value in self.state.items() if value != self._stored[name]}
        if self.counts.total():
            changed["counters"] = msgspec.json.encode(self.counts + Counter(self.state["counters"])).decode()
        if changed:
            assignments = ", ".join(f"{name} = %({name})s" for name in changed)
            self.tx.run(
                f"UPDATE projection_engine.reactions SET {assignments} WHERE name = %(name)s", self.state | changed
            )

    def select(self, rest: str, **parameters: Any) -> list[Planned]:
        """`rest` continues the WHERE clause."""
        sql = f"SELECT {PLANNED} FROM projection_engine.planned WHERE reaction = %(reaction)s AND {rest}"
        return list(starmap(Planned, self.tx.rows(sql, {"reaction": self.reaction.name, "now": self.now} | parameters)))

    def settled(self, names: Collection[tuple[str, str]]) -> Settled:
        """Looks up which of these pairs of an ordering key and a name already have an outcome."""
        sql = """
            SELECT key, wanted, passed_at FROM unnest(%s::text[], %s::text[]) pairs (key, wanted), LATERAL (
                SELECT CASE WHEN outcome = 'passed' THEN settled_at END AS passed_at FROM projection_engine.settled
                WHERE (ordering_key, reaction, name) = (key, %s, wanted) LIMIT 1
            ) found
        """
        found = self.tx.rows(sql, [*arrays.columns(names), self.reaction.name]) if names else []
        return Settled({(key, name): passed_at for key, name, passed_at in found})

    def settle(self, names: Collection[tuple[str, str]], outcome: str) -> None:
        """Records an outcome for messages that have no row in `planned`."""
        if names:
            self.tx.run(_SETTLE, [self.reaction.name, outcome, *arrays.columns(names)])

    def end(self, planned: Collection[Planned], outcome: str) -> None:
        """Removes planned work and records its outcome. A withdrawal leaves no record, so the message can come back."""
        if ids := [one.id for one in planned]:
            self.tx.run(_REMOVE, {"ids": arrays.array(ids), "outcome": None if outcome == "withdrawn" else outcome})
            self.counts[outcome] += len(ids)
        letters = {one.dead_letter_id: one.ordering_key for one in planned if one.dead_letter_id}
        sink_letters.close(self.tx, letters, "discarded" if outcome == "discarded" else "resolved")
        if letters and (erased := tombstones.erased(self.tx, letters.values())):
            dead_letters.delete(self.tx, [number for number, key in letters.items() if key in erased])

    def make_dead_letter(self, planned: Planned, error: str, traceback: str, message_id: str | None = None) -> None:
        if tombstones.erased(self.tx, [planned.ordering_key]):  # The error may quote the row as it was.
            error, traceback = "the receiver refused a change of an erased key", ""
        message_id = message_id or self.reaction.id_of(planned.ordering_key, planned.name or planned.row_digest)
        refusal = {"projector": self.reaction.name, "ordering_key": planned.ordering_key, "event_id": message_id}
        refusal |= {"event_type": planned.name, "text": planned.body, "error": error, "traceback": traceback}
        record = partial(dead_letters.record, self.tx, failure={**refusal, "attempts": planned.attempts + 1})
        letter_id = record(planned.dead_letter_id) or record(None)  # An erasure may have deleted its letter.
        self.tx.run(_MAKE_DEAD, [error, letter_id, planned.id])
        self.counts["refused"] += 1
        if self.counts["refused"] == 1:
            self.service.wake_after(self.tx, *self.service.registry.after_dead_letter)


@contextmanager
def locked(service: Service, reaction: Declared) -> Iterator[Outbox]:
    with service.database.transaction() as tx:
        yield (outbox := Outbox(service, tx, reaction))
        outbox.save()


def cut_errors(tx: Transaction, keys: Collection[str]) -> None:
    """Cuts errors down to their class, since they may quote a redacted field. The refold replaces the bodies."""
    tx.run(_CUT_ERRORS, [arrays.array(keys)])
