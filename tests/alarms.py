"""A projector whose rows are alarms, with a notify and a mirror whose receivers a test controls."""

from datetime import UTC, datetime
from types import SimpleNamespace

from models import Delete, Event, Id, Instant, Message, Mirror, Notify, Projector, Row
from tests.events import event

alarms = Projector("alarms")
outside = SimpleNamespace()


def reset():
    """`check` is called before each send, and `broken` before `messages`. A test makes them raise."""
    vars(outside).update(sent=[], batches=[], check=lambda _: None, broken=lambda _: None)


class AlarmSet(Event, frozen=True):
    user_id: Id
    name: Id
    rings: Instant | None = None
    ends: Instant | None = None
    text: str = ""


class Alarm(Row):
    table = "alarms"
    user_id: str
    name: str
    rings: datetime | None = None
    ends: datetime | None = None
    text: str = ""


@alarms.on
def set_alarm(event: AlarmSet, alarm: Alarm) -> Delete | None:
    alarm.rings, alarm.ends, alarm.text = event.rings, event.ends, event.text
    return Delete(alarm) if event.text == "off" else None


def _messages(alarm):
    outside.broken(alarm)
    return [Message(alarm.name, alarm.text, at=alarm.rings, until=alarm.ends)]


def _send(delivery):
    outside.check(delivery)
    outside.sent.append(f"{delivery.ordering_key.removeprefix('user:')} {delivery.name}")


def _copy(changes):
    outside.check(changes)
    outside.batches.append(changes)


def declared(kind, **options):
    if kind == "mirror":
        return Mirror("copy", Alarm, _copy, **options)
    return Notify("ring", Alarm, _messages, _send, **options)


def alarm(user="ann", name="a", **fields):
    return event("AlarmSet", user_id=user, name=name, **{"at": datetime.now(UTC).isoformat()} | fields)


def happen(site, *events):
    site.append(events)
    site.project()
    site.react()


def deploy(site, kind, **options):
    """Each call is a new deployment of the projector with one reaction."""
    module = site.folder / f"{site.folder.name}_{len(list(site.folder.glob('*.py')))}.py"
    module.write_text(f"from tests.alarms import alarms, declared\nreaction = declared({kind!r}, **{options!r})\n")
    site.load(module)
    site.react()
