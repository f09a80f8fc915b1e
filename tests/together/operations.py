"""The operations. Each says what it does to the model and to the service, and can be run in any state."""

import json
from copy import deepcopy
from dataclasses import MISSING, dataclass, fields
from datetime import timedelta
from random import Random

from models.events.message import Message
from tasks.files.rows import split_rows
from tasks.ingest import intake
from tests import damage
from tests.together import comparison, remains
from tests.together.declared import FIRST_DAY, outside
from tests.together.journal import AMENDED, MERGED, OPEN_TYPES, PREFIX, VOIDED, by_time, is_correction
from tests.together.model import PROJECTORS
from tests.together.tables import (
    ALARM,
    CHAIN,
    COMPLETED,
    CREATED,
    RECALLED,
    ROLLUPS,
    SCHEDULED,
    STARTED,
    STUDIED,
    TABLES,
)

OPERATIONS = {}
ITEMS = ("cat", "dog")
MOST_LANES = 3
TAMPERING = {
    "gaps": "DELETE FROM gaps",
    "archived ids": "DELETE FROM archived_ids",
    "marks": "UPDATE journal SET refolds = NULL WHERE starts_with(event_type, 'projections.')",
    "corrections": "DELETE FROM corrections",
    "device marks": "UPDATE corrections SET device_mark = NULL",
    "links": "UPDATE corrections SET target = 1",
    "aliases": "DELETE FROM aliases",
    "slots": "UPDATE journal SET slot = 0; UPDATE segments SET slot = 0",
}
_TOO_LONG_FOR_AN_INDEX = Random(0).randbytes(1600).hex()
LONG_AGO = -1000  # Hours. An event that occurred this early is history.


def _instant(hours):
    return (FIRST_DAY + timedelta(hours=hours)).isoformat()


def event_id(number):
    return f"evt-{number:04}"


# Each kind of event: its type, and its fields given an item and a small number.
KINDS = {
    "recall": (RECALLED, lambda item, value: {"item_id": item, "progress_id": item, "recall_quality": value % 6}),
    "study": (STUDIED, lambda item, value: {"item_id": item, "progress_id": item}),
    "schedule": (
        SCHEDULED,
        lambda item, value: (
            {"item_id": item, "progress_id": item, "scheduled_for": _instant(24 * value)}
            | {"interval_days": 10 * value, "easiness_factor": 2.5, "repetition_number": value}
        ),
    ),
    "start": (
        STARTED,
        lambda item, value: {"planned_items": value, "session_type": _TOO_LONG_FOR_AN_INDEX * (value % 2) + item},
    ),
    "complete": (COMPLETED, lambda item, value: {"duration_seconds": 50 * value}),
    "create": (CREATED, lambda item, value: {"item_id": item, "title": f"title {value}"}),
    "alarm": (ALARM, lambda item, value: {"item_id": item, "hour": value}),
    "unknown": ("Unknown", lambda item, value: {"value": value}),
}


class Operation:
    def __init_subclass__(cls):
        dataclass(cls, frozen=True, repr=False)
        if not cls.__name__.startswith("_"):
            OPERATIONS[cls.__name__] = cls

    def __repr__(self):
        """As Python, without the fields that have their defaults."""
        given = [(one, getattr(self, one.name)) for one in fields(self)]
        shown = (f"{one.name}=" * (one.default is not MISSING) + repr(v) for one, v in given if v != one.default)
        return f"{type(self).__name__}({', '.join(shown)})".replace("'", '"')

    def is_possible(self, live, model):
        return True

    def expect(self, model):
        """Change the model."""

    def perform(self, live, before, after):
        """Do it to the service, given the model before and after. Returns whether it had an effect."""

    def differences(self, live, model):
        return ()


def _as_row(event):
    """In a carrier, so that it can share a batch with the others. Its time is as PostgreSQL writes it."""
    event = event | {"occurred_at": event["occurred_at"].replace("T", " ").replace("+00:00", "+00")}
    text = "\n".join(";".join(map(str, line)) for line in (event, event.values()))
    [row] = [one for piece in split_rows([text.encode()], {}) for one in piece]
    return {"data": row.data.decode(), "attributes": row.attributes}


class _Send(Operation):
    """An event. With `batched`, it goes in one append with the next. With `imported`, it is a line of an export.

    With `device`, it has the mark that a user's token gives it. With `row`, it comes in a CSV file.
    """

    imported = device = row = False

    def event(self, model): ...

    def expect(self, model):
        event = self.event(model)
        model.receive(event, history=self.imported or event["occurred_at"] < _instant(LONG_AGO / 2))

    def message(self, model):
        sent = dict(self.event(model))
        source, device = sent.pop("source", None), sent.pop("device", None)
        mark = "|".join(OPEN_TYPES) if is_correction(sent) else "true"
        sent = _as_row(sent) if self.row else sent
        sent = {"specversion": "1.0", "source": source, "data": sent} if source else sent
        sent = {"data": sent, "attributes": {"projections_device": mark}} if device else sent
        return sent | {"projections_history": True} if self.imported else sent

    def perform(self, live, before, after):
        live.batch.append(self.message(before))
        if not self.batched:
            live.append()
        return before.journal.effective() != after.journal.effective()


class Append(_Send):
    number: int
    user: str
    kind: str = "recall"
    item: str = "cat"
    value: int = 1
    at: int = 0
    zone: str = ""
    aggregate: str = ""
    version: int = 1
    prefixed: bool = False
    batched: bool = False
    imported: bool = False
    device: bool = False
    row: bool = False

    def texts(self, number):
        """Only the message with this number has these values. A type with a prefix is not known to have an email."""
        texts = {"note": f"note{number:04}"} | ({} if self.prefixed else {"email": f"mail{number:04}@example"})
        return texts if self.kind == "alarm" else {}

    def event(self, model):
        event_type, own = KINDS[self.kind]
        return (
            {"event_type": PREFIX * self.prefixed + event_type, "event_id": event_id(self.number)}
            | {"occurred_at": _instant(self.at), "user_id": self.user, "session_id": f"session-{self.item}"}
            | own(self.item, self.value)
            | self.texts(self.number)
            | ({"timezone": self.zone} if self.zone else {})
            | ({"aggregate_id": self.aggregate, "aggregate_version": self.version} if self.aggregate else {})
            | ({"device": True} if self.device else {})
        )


class Duplicate(_Send):
    """Send an event again: as it was, for another user, with other content, or as a CloudEvent of some source."""

    number: int
    user: str = ""
    changed: bool = False
    batched: bool = False
    source: str = ""

    def is_possible(self, live, model):
        """The model knows an event that fails by its id alone, so no other event may take that id."""
        failed = {one for _, one in model.suspect | model.discarded}
        return event_id(self.number) in model.sent.keys() - (failed if self.user or self.source else set())

    def event(self, model):
        first = model.sent[event_id(self.number)]
        return (
            first
            | ({"user_id": self.user} if self.user and not is_correction(first) and "title" not in first else {})
            | ({"occurred_at": _instant(1)} if self.changed else {})
            | ({"source": self.source} if self.source and not is_correction(first) else {})
        )

    def perform(self, live, before, after):
        super().perform(live, before, after)
        return self.event(before) in before.journal.kept()


def _correction(event_type, number, key, at, device=False):
    field = "item_id" if key in ITEMS else "user_id"
    envelope = {"event_type": event_type, "event_id": event_id(number), "occurred_at": _instant(at)}
    return envelope | {field: key} | ({"device": True} if device else {})


class Void(_Send):
    number: int
    key: str
    target: int
    at: int = 0
    batched: bool = False
    device: bool = False

    def event(self, model):
        return _correction(VOIDED, self.number, self.key, self.at, self.device) | {
            "voided_event_id": event_id(self.target)
        }


class Amend(_Send):
    number: int
    by: Append
    at: int = 0
    batched: bool = False
    device: bool = False

    def event(self, model):
        key = self.by.item if self.by.kind == "create" else self.by.user
        event = self.by.event(model) | self.by.texts(self.number)
        return _correction(AMENDED, self.number, key, self.at, self.device) | {"event": event}


class Merge(_Send):
    number: int
    user: str
    into: str
    at: int = 0
    batched: bool = False
    imported: bool = False

    def event(self, model):
        return _correction(MERGED, self.number, self.user, self.at) | {"into_user_id": self.into}


class Unmerge(Operation):
    user: str

    def is_possible(self, live, model):
        return self.user in model.journal.merged

    def expect(self, model):
        own = (one for one in model.journal.merges() if one["user_id"] == self.user)
        for merge in sorted(own, key=by_time, reverse=True):  # So that no later one takes effect meanwhile.
            void = _correction(VOIDED, 0, self.user, 1000) | {"voided_event_id": merge["event_id"]}
            model.receive(void | {"event_id": f"void-of-{merge['event_id']}"})

    def perform(self, live, before, after):
        live.site.json("unmerge", self.user, "--yes")
        return before.journal.effective() != after.journal.effective()


class Park(_Send):
    """Send an event that one projector fails on, until `Mend`."""

    projector: str
    append: Append
    batched: bool = False

    def is_possible(self, live, model):
        return event_id(self.append.number) not in model.sent

    def event(self, model):
        return self.append.event(model)

    def expect(self, model):
        for pairs in (model.failing, model.suspect):
            pairs.add((self.projector, event_id(self.append.number)))
        super().expect(model)

    def perform(self, live, before, after):
        outside.failing = set(after.failing)
        super().perform(live, before, after)
        return after.holders(self.projector, after.failing)


class Hindered(Operation):
    """Send one batch while the strict projector cannot run, and then again what had to wait."""

    appends: tuple
    locked: bool = False

    def is_possible(self, live, model):
        return model.sent.keys().isdisjoint(event_id(one.number) for one in self.appends)

    def _waiting(self, model):
        journal, keys = model.journal, set()
        for at, event in enumerate(one.event(model) for one in self.appends):
            if (key := journal.key_of(event)) in keys or (journal.type_of(event) == STARTED and _is_kept(event, model)):
                keys.add(key)
                yield at

    def expect(self, model):
        waiting = list(self._waiting(model))
        for at in sorted(range(len(self.appends)), key=waiting.__contains__):
            self.appends[at].expect(model)

    def perform(self, live, before, after):
        events = [one.event(before) for one in self.appends]
        waiting = live.append_while_hindered(events, self.locked)
        assert waiting == list(self._waiting(before)), f"those that waited are {waiting}"
        receipt = live.site.append([events[at] for at in waiting])
        assert receipt.accepted + receipt.erased == len(waiting)
        return 0 < len(waiting) < len(events)


def _is_kept(event, model):
    (journal := deepcopy(model.journal)).receive(event)
    return event in journal.kept()


class Mend(Operation):
    """Deploy the fix for every fold and function that fails. Their keys stay parked until they are tried again."""

    def expect(self, model):
        model.failing.clear()
        model.refused.clear()
        model.left_out = dict.fromkeys(model.left_out, False)

    def perform(self, live, before, after):
        outside.failing, outside.refused = set(), set()
        return live.letters()


class Retry(Operation):
    """`dlq retry --all`"""

    def expect(self, model):
        model.suspect, model.once_refused = set(model.failing), set(model.refused)
        affected = {model.corrupt, *(user for _, user in model.referred)}
        model.stalled = {pair for pair in model.stalled if pair[1] in affected}

    def perform(self, live, before, after):
        letters = [*live.letters(), *live.letters("row")]
        return sum(live.replay(dead_letter_id=letter["id"])["ok"] for letter in letters)


class Discard(Operation):
    projector: str
    number: int

    def _letters(self, live):
        wanted = self.projector, event_id(self.number)
        return [one for one in live.letters() if (one["projector"], one["event_id"]) == wanted]

    def is_possible(self, live, model):
        return bool(self._letters(live))

    def expect(self, model):
        model.discarded.add((self.projector, event_id(self.number)))
        model.note_states(anew=True)

    def perform(self, live, before, after):
        return [live.discard(letter) for letter in self._letters(live)]


def _damage(live, model, user=None):
    """So that a refold has something to mend. A key that cannot be folded would keep the damage."""
    sql = "UPDATE trails SET event_ids = '{damaged}' WHERE user_id = coalesce(%s, user_id) RETURNING 1"
    return all(projector != "trail" for projector, _ in model.suspect | model.stalled) and live.site.sql(sql, [user])


class Replay(Operation):
    """Of the user who has this event, named by the user's id or by the event's."""

    number: int
    by_event: bool = False

    def key(self, model):
        found = (one for one in model.journal.kept() if one["event_id"] == event_id(self.number))
        return next((model.journal.key_of(one) for one in found if one["event_type"] != MERGED), None)

    def is_possible(self, live, model):
        return self.key(model) not in (None, *ITEMS)

    def perform(self, live, before, after):
        _damage(live, before, self.key(before))
        keys = {before.journal.key_of(one) for one in before.journal.kept() if one["event_id"] == event_id(self.number)}
        named = {"event_id": event_id(self.number)} if self.by_event else {}
        named |= {"key": f"user:{self.key(before)}"} if len(keys) > 1 or not named else {}
        outcomes = live.replay(**named)["projectors"]
        return outcomes["trail"]["outcome"] == "mended"


class Rebuild(Operation):
    """It is only started, and runs at the next `CatchUp`."""

    projector: str
    user: str | None = None

    def perform(self, live, before, after):
        damaged = self.projector == "trail" and _damage(live, before, self.user)
        return live.rebuild(self.projector, self.user) and damaged


class Erase(Operation):
    """It waits for the side effects, but lets no projector catch up."""

    user: str

    def expect(self, model):
        model.journal.erase(self.user)
        for notify in model.notifies.values():
            notify.possible = {
                call: at for call, at in notify.possible.items() if call.user not in model.journal.erased
            }

    def perform(self, live, before, after):
        removed = live.site.json("erase", self.user, "--yes", status=None)
        live.move_time(timedelta(minutes=1))  # BigQuery's delete waits for inserts that may be in flight.
        live.side_effects()
        live.deliver(after, retry=True)
        pending = live.site.json("erase", self.user, "--yes", status=None).get("pending", [])
        expected = ("it is paused", remains.UNMERGED, remains.REREAD, remains.INBOX, remains.ROLLUP)
        assert all(any(one in cause for one in expected) for cause in pending), pending
        return removed["events"] and removed["rows"]

    def differences(self, live, model):
        yield from remains.in_the_inbox(live, self.user)
        yield from remains.of_the_erased(live, model)


class Readmit(Operation):
    """From the middle of the times that events have, so that about half of the user's later events count."""

    user: str

    def is_possible(self, live, model):
        may_be_complete = self.user in model.journal.erased and "mirror" not in model.paused
        may_be_complete &= not any(model.reread.values())
        return may_be_complete and not any(
            cause in str(live.pending_erasures()) for cause in (remains.UNMERGED, remains.REREAD, remains.ROLLUP)
        )

    def expect(self, model):
        model.journal.readmit(self.user, _instant(35))
        kept = {one["event_id"] for one in model.journal.kept()}
        model.discarded = {pair for pair in model.discarded if pair[1] in kept}
        for notify in model.notifies.values():
            notify.forget(self.user)

    def perform(self, live, before, after):
        live.side_effects()
        live.deliver(after, retry=True)
        return live.site.json("readmit", self.user, "--since", _instant(35))["changed"]


class Reject(Operation):
    """An invalid message, which names the user in its `metadata` or in an attribute."""

    user: str
    in_attribute: bool = False

    def perform(self, live, before, after):
        named = {"userId": self.user}
        data = {"event_type": "Unknown", "nonce": len(before.all_sent)} | (
            {} if self.in_attribute else {"metadata": named}
        )
        message = Message(json.dumps(data).encode(), named if self.in_attribute else None)
        is_kept = bool(intake.append(live.site.service, [message]).rejections)
        assert is_kept == (self.user not in before.journal.erased)
        return is_kept


class Archive(Operation):
    def perform(self, live, before, after):
        return live.site.json("archive", "--days", 0)["events"]


class Reread(Operation):
    """Switch the setting that makes prefixed types known, on or off, and apply that to the stored events."""

    def expect(self, model):
        for projector in PROJECTORS:
            model.reread[projector] |= {one["user_id"] for one in model.journal.kept() if PREFIX in one["event_type"]}
        model.journal.reread()
        model.note_states(anew=True)

    def perform(self, live, before, after):
        changed = live.reread(after.journal.reads_prefix)
        live.step("gate", 0)  # Appends would wait for it, if an event that it had not reached is now its own.
        return changed


class Export(Operation):
    """`events export --type`"""

    kind: str = "recall"

    def perform(self, live, before, after):
        return before.journal.merged or before.journal.corrections()

    def differences(self, live, model):
        return comparison.export(live, model, KINDS[self.kind][0])


def _repair_records(live):
    reports = damage.check_records(live.site, repair=True)
    assert all(one.repaired == one.differing for one in reports), reports
    assert not (left := [one.differences for one in damage.check_records(live.site) if one.differing]), left
    return any(one.differing for one in reports)


class Tamper(Operation):
    """Damage one kind of the engine's records, and repair them."""

    records: str

    def perform(self, live, before, after):
        live.site.sql(f"SET LOCAL search_path = projection_engine; {TAMPERING[self.records]}")
        return _repair_records(live)


class StoreAgain(Operation):
    """The first release stores an event that the journal has, under the user that it names. Then that is repaired."""

    number: int

    def _event(self, model):
        found = (one for one in model.journal.kept() if one["event_id"] == event_id(self.number))
        return next((one for one in found if one["event_type"] == RECALLED and not {"source", "device"} & {*one}), None)

    def is_possible(self, live, model):
        return self._event(model)

    def perform(self, live, before, after):
        damage.store_blindly(live.site, self._event(before))
        return _repair_records(live)


class Pause(Operation):
    name: str

    def is_possible(self, live, model):
        return self.name in {*PROJECTORS, *CHAIN, *model.deployed} - model.paused

    def expect(self, model):
        model.paused.add(self.name)

    def perform(self, live, before, after):
        return live.site.json("pause", self.name)["paused"]


class Resume(Operation):
    name: str

    def is_possible(self, live, model):
        return self.name in model.paused

    def expect(self, model):
        model.paused.remove(self.name)

    def perform(self, live, before, after):
        return not live.site.json("resume", self.name)["paused"]


class Lanes(Operation):
    projector: str
    count: int

    def perform(self, live, before, after):
        return live.site.json("lanes", self.projector, self.count)["changed"]


class Deploy(Operation):
    reaction: str

    def is_possible(self, live, model):
        return self.reaction not in model.deployed

    def expect(self, model):
        model.deployed.add(self.reaction)
        if notify := model.notifies.get(self.reaction):
            calls = notify.calls(model.events(notify.projector))
            notify.passed = {call for call in calls if call.at <= model.hour < call.until}
            notify.deployed_after, notify.optional = len(model.arrivals), set()
            notify.unapplied = set(notify.possible) if notify.through or model.waiting(notify.projector) else set()
            model.note_states()

    def perform(self, live, before, after):
        live.deploy(self.reaction)
        return before.rows("tallies")


class Release(Operation):
    """Deploy a projector's column under this name, with no new version. An earlier name may come back."""

    column: str

    def is_possible(self, live, model):
        return self.column != model.wallet_column

    def expect(self, model):
        model.wallet_column = self.column

    def perform(self, live, before, after):
        live.release_wallet(self.column)
        return before.wallet_column and live.site.rows("wallets")


class SwitchOff(Operation):
    """The triggers on a table, for its rollups and reactions. They stay off until the next migration or `CatchUp`."""

    table: str

    def expect(self, model):
        model.unfed |= self.table == "tallies"
        model.note_states()

    def perform(self, live, before, after):
        live.switch_off(self.table, next(name for name, rollup in ROLLUPS.items() if rollup.source == self.table))
        return before.waiting(TABLES[self.table].projector)


class MoveTime(Operation):
    hours: int = 1

    def expect(self, model):
        model.hour += self.hours
        model.note_states()

    def perform(self, live, before, after):
        live.move_time(timedelta(hours=self.hours))
        calls = after.notifies["timers"].possible
        return "timers" in after.deployed and any(before.hour < call.at <= after.hour for call in calls)


class Step(Operation):
    """One batch of one lane, or with no lane a few of each. Everything else stays behind."""

    projector: str
    lane: int | None = None

    def perform(self, live, before, after):
        name = next(name for name, table in TABLES.items() if table.projector == self.projector)
        rows = live.site.rows(name)
        for lane in [*range(MOST_LANES)] * 3 if self.lane is None else [self.lane]:
            live.step(self.projector, lane)
        moved = live.site.rows(name) != rows
        assert not (moved and self.projector in before.paused), f"{self.projector} worked while it was paused"
        return moved


class Share(Operation):
    """These projectors take a step together, wherever each one is: in the runner, or with a lane, in a task."""

    projectors: tuple[str, ...]
    lane: int | None = None

    def perform(self, live, before, after):
        def rows():
            return {name: live.site.rows(name) for name, table in TABLES.items() if table.projector in self.projectors}

        earlier = rows()
        live.share(self.projectors, self.lane)
        moved = {TABLES[name].projector for name, own in rows().items() if own != earlier[name]}
        assert not moved & before.paused, f"one of {moved} worked while it was paused"
        return len(moved) > 1


class Deliver(Operation):
    """The reactions work, however far behind their projectors are. With `lost`, no receiver's answer comes back."""

    lost: bool = False

    def perform(self, live, before, after):
        live.deliver(after, lost=self.lost)
        return bool(outside.attempts)


class Flush(Operation):
    """The queue goes to BigQuery, however far behind the projectors are."""

    def perform(self, live, before, after):
        for lane in range(MOST_LANES):
            live.step("analytics", lane)
        return live.side_effects()


class CatchUp(Operation):
    """The workers do all that they can, and everything is compared."""

    def expect(self, model):
        model.catch_up()

    def perform(self, live, before, after):
        live.site.project()
        live.mend_triggers()
        live.site.derive()
        live.deliver(after, retry=True)
        live.side_effects()
        return after.journal.kept()

    def differences(self, live, model):
        yield from comparison.caught_up(live, model)
        yield from remains.of_the_erased(live, model) if model.journal.erased else ()
