"""A projector whose fold fails on demand, with one of each kind of declaration that can hold a user's data."""

from datetime import datetime

from models import Event, Group, Id, Live, Message, Mirror, Notify, Projector, RetryPolicy, Rollup, Row

failing = set()
notes = Projector("notes", lanes=1, retry=RetryPolicy(0), views={"texts": "SELECT text FROM notes"})
echo = Live("echo", state=list)


class Noted(Event, frozen=True):
    from_devices = True
    user_id: Id
    text: str


class Note(Row):
    table = "notes"
    user_id: str
    text: str


@notes.on
def noted(event: Noted, note: Note):
    if event.text in failing:
        raise ValueError(f"cannot take {event.text}")


@echo.on
def echoed(event: Noted, state: list, now: datetime):
    return event.text


per_user = Rollup("notes_per_user", Note, by=["user_id"], count="notes")
per_text = Rollup("notes_per_text", Note, by=["text"], count="notes")
writers = Group("writers", Note, by="text", trusts=[Noted])
told = Notify("told", Note, lambda note: [Message(note.text, note.text)], lambda delivery: None)
copy = Mirror("copy", Note, lambda changes: None)
