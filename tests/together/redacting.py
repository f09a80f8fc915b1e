"""Operations that redact an alarm's `note` by command, and its `email` by age."""

import random
from collections import Counter

from tasks.operations import expiring
from tests.searching import in_tables
from tests.together.declared import EXPIRED_BEFORE
from tests.together.journal import AMENDED
from tests.together.operations import Amend, Append, Operation
from tests.together.tables import ALARM, latest

_QUEUES = ("alarms", "projection_engine.row_states", "projection_engine.bq_sync_queue")


def _held(event):
    return event["event"] if event["event_type"] == AMENDED else event


class _Redaction(Operation):
    def chosen(self, model):
        """Pairs of an index in the journal and a value."""

    def is_possible(self, live, model):
        return not model.corrupt

    def expect(self, model):
        for at, value in set(self.chosen(model)) - model.redacted:
            model.redacted.add((at, value))
            model.journal.drop_original(at)

    def _alarms(self, model, name):
        found = ((at, one) for at, one in enumerate(model.journal.events) if one)
        return [(at, one, _held(one)[name]) for at, one in found if name in _held(one)]


class Redact(_Redaction):
    user: str

    def chosen(self, model):
        journal, alarms = model.journal, self._alarms(model, "note")
        return [(at, note) for at, one, note in alarms if journal.key_of(one) == journal.owner(self.user)]

    def perform(self, live, before, after):
        outcome = live.site.json("events", "redact", "--user", self.user, "--field", "note", "--yes", status=None)
        assert not outcome["failed"], outcome
        return outcome["events"]


class Expire(_Redaction):
    """Beat's periodic task."""

    def chosen(self, model):
        alarms = self._alarms(model, "email")
        return [(at, email) for at, one, email in alarms if _held(one)["occurred_at"] < EXPIRED_BEFORE.isoformat()]

    def perform(self, live, before, after):
        while expiring.step(live.site.service):
            pass
        return after.redacted != before.redacted


def _gone(model):
    """The values of which the service has been sent no copy since they were redacted."""
    events = [(at, _held(one)) for at, one in enumerate(model.journal.events) if one]
    stored = {(at, one[name]) for at, one in events for name in ("note", "email") if name in one}
    waiting = str([one.event(model) for one in [*(one.send for one in model.inbox), *model.rejected]])
    gone = {value for _, value in model.redacted & stored} - {value for _, value in stored - model.redacted}
    return {value for value in gone if value not in waiting}


def differences(live, model):
    """Once the workers have caught up."""
    gone, doubtful = _gone(model), {value for _, value in model.redacted}
    is_behind = model.may_be_parked("alarm") or not model.paused.isdisjoint({"alarm", "timers"})
    copies = [(f"BigQuery's {table}", str(row)) for table, rows in live.bigquery.rows.items() for row in rows]
    yield from (f"{place} has a personal value: {text[:300]}" for place, text in copies if "@example" in text)
    for place, text in [*in_tables(live.site), *copies] if gone and not model.corrupt else ():
        if not (is_behind and (place in _QUEUES or place == "BigQuery's alarms")):
            yield from (f"{place} still holds {value}: {text[:300]}" for value in gone if value in text)
    if "alarm" in model.paused:
        return
    events = [one for one in model.events("alarm") if one["event_type"] == ALARM]
    alike = Counter((one["event_id"], one["occurred_at"]) for one in events)
    for row in (one for one in live.site.rows("alarms") if one["user_id"] not in model.may_be_parked("alarm")):
        last = latest([one for one in events if (one["user_id"], one["item_id"]) == (row["user_id"], row["item_id"])])
        for name in ("note", "email") if last and alike[last["event_id"], last["occurred_at"]] == 1 else ():
            sent = last.get(name)
            if row[name] not in ([None] if sent in gone else [sent, None] if sent in doubtful else [sent]):
                yield f"alarms {row['user_id']} {row['item_id']}: {name} is {row[name]}, and {sent} was sent"


def with_redactions(operations, seed):
    """Each follows an alarm, after a few other operations."""
    dice, users = random.Random(seed), []
    for operation in operations:
        if users and not hasattr(operation, "batched") and dice.random() < 0.12:
            yield dice.choice([Redact(users[-1]), Expire()])
        if isinstance(sent := operation.by if isinstance(operation, Amend) else operation, Append):
            users += [sent.user] * (sent.kind == "alarm")
        yield operation
