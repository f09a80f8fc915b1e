"""The notify of `benchmarks.reactions`: a row for each message, which may be a timer."""

from datetime import datetime

from models import Event, Id, Instant, Message, Notify, Projector, Row, Setting, Webhook
from tests.doubles.receiver import SECRET

wishes = Projector("wishes")


class Wished(Event, frozen=True):
    user_id: Id
    at: Instant | None = None


class Wish(Row):
    table = "wishes"
    user_id: str
    at: datetime | None = None


@wishes.on
def wished(event: Wished, wish: Wish) -> None:
    wish.at = event.at


hooks = Notify("hooks", Wish, lambda wish: [Message("hi", wish, at=wish.at)], Webhook(Setting("HOOKS_URL"), SECRET))
