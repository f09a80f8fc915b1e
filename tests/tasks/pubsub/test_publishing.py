import json

import pytest

from models.events.message import Message
from models.events.parsing import NO_CLOCK
from tasks.db.errors import NotFound
from tasks.pubsub.admin import set_up
from tasks.pubsub.publishing import MAX_DATA_BYTES, publish
from tests.events import PARSER


def event(event_type="ItemStudied", **fields):
    return Message(json.dumps({"event_type": event_type, **fields}).encode())


def test_events_carry_their_type_and_ordering_key_and_invalid_lines_go_too(any_pubsub):
    set_up(any_pubsub)
    by_user, by_item = event(user_id="42"), event("VocabularyItemCreated", item_id="42")
    publish(any_pubsub, PARSER, [by_user, Message(b"\xff not JSON"), by_item])
    got = {message.data: message for message in any_pubsub.receive("progress-projection", 3)}
    assert got[by_user.data].attributes == {"event_type": "ItemStudied"}
    assert got[by_item.data].attributes == {"event_type": "VocabularyItemCreated"}
    assert "" != got[by_user.data].ordering_key != got[by_item.data].ordering_key != ""
    assert (got[b"\xff not JSON"].attributes, got[b"\xff not JSON"].ordering_key) == ({}, "")


def test_a_row_is_still_read_as_one_after_pubsub(pubsub, site):
    set_up(pubsub)
    site.configure(**pubsub.env)
    text = 'event_id;occurred_at;item_id;title;tags\ne;2024-03-01T09:00:00Z;cat;Cat;{a,b}\n"e;;;;\n'
    (path := site.folder / "items.csv").write_text(text)
    printed = site.cli("publish", path, "--set", "event_type=VocabularyItemCreated", status=1).stderr
    assert printed.startswith(f"{path}: line 3: a quote is not closed") and printed.endswith("load the file again\n")
    got = pubsub.receive("progress-projection", 2)
    batch = PARSER.parse_all([Message(one.data, dict(one.attributes)) for one in got], NO_CLOCK)
    assert [one.event.tags for one in batch.valid] == [("a", "b")]
    assert [one.reason[:21] for one in batch.invalid] == ["a quote is not closed"]
    assert {one.ordering_key for one in got} == {"item:cat", ""}


def test_a_keys_order_holds_across_requests(pubsub):
    set_up(pubsub)
    publish(pubsub, PARSER, [event(user_id=f"u{number % 2}", n=number) for number in range(2400)])
    numbers = [json.loads(message.data)["n"] for message in pubsub.receive("progress-projection", 2400)]
    assert [number for number in numbers if number % 2] == list(range(1, 2400, 2))


def test_nothing_is_too_large_to_send(any_pubsub):
    set_up(any_pubsub)
    longest = event("\U0001f600" * 200, user_id="\U0001f600" * 200)
    publish(
        any_pubsub,
        PARSER,
        [Message(b"x" * 10_000_000), Message(b"y" * 6_000_000), longest, event("t" * 2000, user_id="u")],
    )
    sizes = sorted(len(message.data) for message in any_pubsub.receive("progress-projection", 4))
    assert sizes[1:] == [len(longest.data), 6_000_000, MAX_DATA_BYTES]


def test_a_missing_topic_is_named(any_pubsub):
    with pytest.raises(NotFound, match=r"topics/progress-events: it does not exist.*projections pubsub setup"):
        publish(any_pubsub, PARSER, [event(user_id="u")])


def test_a_type_that_has_quotes_of_its_own_keeps_them(pubsub):
    set_up(pubsub)
    publish(pubsub, PARSER, [event('"Odd"', event_id="e", occurred_at="2024-03-01T09:00:00Z", user_id="ann")])
    [got] = pubsub.receive("progress-projection", 1)
    assert PARSER.parse(Message(got.data, dict(got.attributes))).event_type == '"Odd"'
