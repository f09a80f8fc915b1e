"""Removing a field from an event's plain form."""

import json
from typing import Annotated

import pytest

from models import Event, Id, Personal
from models.errors import Invalid
from models.events.codec import Codec
from models.events.corrections import AMENDED, CORRECTIONS, VOIDED
from models.events.redaction import IdentifyingField, without

ENVELOPE = {"event_id": "e1", "occurred_at": "2025-01-06T08:00:00Z"}
JOINED = ENVELOPE | {"event_type": "Joined", "user_id": "ann"}


def joined(upcast, **options):
    class Joined(Event, frozen=True, **options):
        user_id: Id
        name: Annotated[str | None, Personal] = None

    Joined.upcast = staticmethod(upcast)
    return Codec([Joined, *CORRECTIONS])


def redacted(codec, sent, name="name"):
    """A second redaction must find nothing."""
    first = without(codec, sent["event_type"], json.dumps(sent), [name])
    assert without(codec, sent["event_type"], first.text, [name]) == (first.fields, [])
    return first.fields


def renamed(fields):
    return fields | {"name": fields["who"]["nick"]} if "nick" in fields.get("who", ()) else fields


def of_two(fields):
    return fields | {"name": f"{fields['first']} {fields['last']}"} if fields["v"] == 1 else fields


def shortened(fields):
    return fields | {"name": f"{fields['first']} {fields['last'][0]}."} if "last" in fields else fields


@pytest.mark.parametrize("options", [{}, {"omit_defaults": True}])
@pytest.mark.parametrize(
    ("upcast", "old", "left"),
    [
        (renamed, {"name": "Ben", "locale": "en"}, {"locale": "en"}),
        (
            renamed,
            {"who": {"nick": "Ben", "age": 9}, "copy": "BEN", "locale": "en"},
            {"who": {"age": 9}, "locale": "en"},
        ),
        (of_two, {"v": 1, "first": "Ben", "last": "Lee"}, {"v": 1, "first": "", "last": ""}),
        (lambda fields: fields | {"name": fields["name"].title()}, {"name": "ben"}, {"name": ""}),
    ],
)
def test_only_what_an_upcaster_makes_the_field_from_goes(upcast, old, left, options):
    assert redacted(joined(upcast, **options), JOINED | old) == JOINED | left


def test_an_old_version_takes_todays_form_if_nothing_less_removes_the_value():
    amendment = ENVELOPE | {"event_type": AMENDED, "event": JOINED | {"first": "Ben", "last": "Lee"}}
    event = redacted(joined(shortened), amendment)["event"]
    assert {name: value for name, value in event.items() if value is not None} == JOINED


def test_an_upcaster_that_cannot_do_without_the_value_is_named():
    codec = joined(lambda fields: fields | {"name": fields["nick"][0] + fields["nick"][1:]})
    with pytest.raises(Invalid, match=r"Joined\.upcast makes name from other fields"):
        redacted(codec, JOINED | {"nick": "Ben"})


class Held(Event, frozen=True):
    keyed_by = "sku"
    sku: Id
    user_id: Annotated[str | None, Personal] = None


def test_a_correction_keeps_what_names_its_target_and_nothing_more():
    codec, held = Codec([Held, *CORRECTIONS]), ENVELOPE | {"event_type": "Held", "sku": "k1"}
    amendment = ENVELOPE | {"event_type": AMENDED, "sku": "k1", "event": held}
    void = ENVELOPE | {"event_type": VOIDED, "voided_event_id": "e0", "sku": "k1"}
    assert redacted(codec, amendment | {"event": held | {"user_id": "ann"}}, "user_id") == amendment
    assert redacted(codec, void, "user_id") == void
    for correction in (amendment, void):
        with pytest.raises(IdentifyingField):
            redacted(codec, correction, "sku")
