"""Messages in each state: sent, owed to a receiver that was down, and planned for soon and for tomorrow."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from checking import eventually, expect
from sample_events import event, recall, void

NOW = datetime.now(UTC)
# The examples' own timer is for the next evening, which no check can wait for.
ALARMS = """
from datetime import datetime

from models import Event, Id, Instant, Message, Notify, Projector, Row, Setting, Webhook

clocks = Projector("clocks")

class AlarmSet(Event, frozen=True):
    user_id: Id
    at: Instant

class Alarm(Row):
    table = "alarms"
    user_id: str
    at: datetime | None = None

@clocks.on
def alarm_set(event: AlarmSet, row: Alarm) -> None:
    row.at = event.at

def rings(row: Alarm):
    yield Message("rings", {"user_id": row.user_id}, at=row.at)

alarms = Notify("alarms", Alarm, rings, Webhook(Setting("REMINDERS_URL"), Setting("REMINDERS_SECRET")))
"""


def write_module():
    Path("alarms.py").write_text(ALARMS)


def story(old, new, doubles):
    receiver = doubles.receiver
    receiver.answer = lambda body: 503 if body["user_id"] in ("olga", "abe") and not old.has_stopped else 204
    old.store(_studied("sam", 9, 8, 7))
    eventually("the release's message", lambda: _states(old, "sam", "milestones"), {"streak_3": "sent"})
    old.store(void("sam-8", "sam"))  # Until the streak is made again, only the record of the message prevents a repeat.
    old.store(_studied("tim", 0))
    timer = f"streak_ends_{NOW.date() + timedelta(days=1)}"
    eventually("the release's timer", lambda: _states(old, "tim", "reminders"), {timer: "planned"})
    planned = _records(old, "tim", "reminders")
    old.store(_studied("olga", 9, 8, 7))
    eventually("the release's failed message", lambda: _states(old, "olga", "milestones"), {"streak_3": "failing"})
    owed = _of("olga", receiver.attempts)[0]
    # On a slow machine it falls due before the release stops. Its receiver is down, so it is still left to this code.
    old.store(event("AlarmSet", "alarm", "abe", at=(datetime.now(UTC) + timedelta(seconds=15)).isoformat()))
    eventually("the release's alarm", lambda: list(_states(old, "abe", "alarms")), ["rings"])

    yield ()

    found = [{name: one.get(name) for name in planned[0]} for one in _records(new, "tim", "reminders")]
    expect("the timer for tomorrow", found, planned)
    new.store(void("tim-0", "tim"))
    eventually("a void to withdraw the timer", lambda: _states(new, "tim", "reminders"), {})
    # A user's messages come in order, so a repeat of the first milestone would come before the second.
    new.store(recall("sam-8-again", "sam", occurred_at=_days_ago(8)) + _studied("sam", 6, 5, 4, 3))
    eventually("the next milestone", lambda: _states(new, "sam", "milestones").get("streak_7"), "sent")
    names = [body["milestone"] for _, body in _of("sam", receiver.attempts)]
    expect("the milestones that both versions sent", names, ["streak_3", "streak_7"])
    eventually("the owed message, under its id", lambda: _of("olga", receiver.taken), [owed])
    eventually("the stored alarm to ring", lambda: len(_of("abe", receiver.taken)), 1)


def _days_ago(days):
    return (NOW - timedelta(days=days)).isoformat()


def _studied(user, *days):
    return "".join(recall(f"{user}-{day}", user, occurred_at=_days_ago(day)) for day in days)


def _records(version, user, reaction):
    return [one for one in version.get(f"users/{user}/messages")["items"] if one["reaction"] == reaction]


def _states(version, user, reaction):
    return {one["name"]: one["state"] for one in _records(version, user, reaction)}


def _of(user, deliveries):
    return [(message_id, body) for message_id, body in deliveries if body["user_id"] == user]
