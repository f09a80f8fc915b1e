from typing import Any, NamedTuple

from msgspec import Struct

from models import Event, Id
from models.events.codec import Codec
from models.events.corrections import CORRECTIONS
from models.events.declared import only_declared

ENVELOPE = {"event_id": "1", "occurred_at": "2024-03-01T09:00:00Z"}


class Card(Struct, tag=True):
    last: str


class Cash(Struct, tag=True):
    pass


class Pair(NamedTuple):
    number: int
    card: Card


class Ordered(Event, frozen=True):
    keyed_by = "order_id"
    order_id: Id
    means: dict[str, Card | Cash] = {}
    pair: Pair | None = None
    free: dict[str, Any] = {}


class Counted(Event, frozen=True):
    user_id: Id
    count: int

    @staticmethod
    def upcast(fields):
        return {"count": fields.get("n")} | fields


CODEC = Codec([Ordered, Counted, *CORRECTIONS])


def test_records_keep_only_their_fields_wherever_they_are():
    card = {"type": "Card", "last": "42"}
    kept = ENVELOPE | {"order_id": "o", "means": {"a": card}, "pair": [1, card], "free": {"any": {"thing": 1}}}
    sent = kept | {"means": {"a": card | {"cvc": 1}}, "pair": [1, card | {"cvc": 1}, "more"], "more": 1}
    assert only_declared(CODEC, "Ordered", sent) == kept


def test_a_void_keeps_its_target_s_key():
    kept = ENVELOPE | {"voided_event_id": "0", "order_id": "o"}
    assert only_declared(CODEC, "projections.Voided", kept | {"more": 1}) == kept


def test_an_old_version_is_upcast_and_one_that_cannot_be_read_keeps_its_envelope():
    bare = ENVELOPE | {"event_type": "Counted", "user_id": "ann"}
    assert only_declared(CODEC, "Counted", bare | {"n": 2, "more": 1}) == bare | {"count": 2}
    assert only_declared(CODEC, "Counted", bare | {"n": "many"}) == bare
