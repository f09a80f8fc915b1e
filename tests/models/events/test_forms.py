"""docs/how-to/readers.md: every other form gives the event of the plain form, and what is ambiguous is rejected."""

import json
from base64 import b64encode
from datetime import UTC, datetime

import pytest
from google.protobuf.json_format import MessageToJson
from hypothesis import given, settings
from hypothesis import strategies as st

from examples.review_schema import ItemRecalled as ProtobufRecall
from models import Calendar, Event
from models.events.message import Message
from models.events.notices import PLACEHOLDER
from models.events.parsing import NO_CLOCK, UNEXPECTED, Parser
from models.events.sameness import content_of
from tests.events import PARSER, completed, created, event, recalled, scheduled, started, studied
from tests.models.events import forms
from tests.models.events.test_parsing import parse, reason, short, utc

CLASSES = set(PARSER.codec.classes.values())
INSTANTS = st.integers(10**11, 17 * 10**11).map(
    lambda ms: datetime.fromtimestamp(ms // 1000, UTC).replace(microsecond=ms % 1000 * 1000)
)
IDS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=6)
EVENTS = st.one_of(
    st.builds(recalled, IDS, IDS, st.integers(0, 5), at=INSTANTS, response_time_ms=st.integers(0, 9999)),
    st.builds(studied, IDS, at=INSTANTS, study_type=st.just("FirstTime"), timezone=st.just("Asia/Tokyo")),
    st.builds(scheduled, IDS, due=INSTANTS, at=INSTANTS, aggregate_id=IDS, aggregate_version=st.integers(1, 9)),
    st.builds(started, IDS, IDS, at=INSTANTS),
    st.builds(completed, IDS, at=INSTANTS, ended_at=INSTANTS),
    st.builds(created, IDS, IDS, at=INSTANTS, tags=st.lists(IDS)),
)
FORMS = st.tuples(
    *(st.sampled_from(list(kind)) for kind in (forms.NAMES, forms.TIMES, forms.ENVELOPES, forms.CARRIERS))
)


@settings(max_examples=600)
@given(EVENTS, FORMS)
def test_forms_combine(plain, form):
    meant = parse(json.dumps(plain, default=datetime.isoformat).encode())
    read = parse(*forms.sent_as(plain, *form))

    assert (read.event, read.event_type, read.ordering_key) == (meant.event, meant.event_type, meant.ordering_key)
    assert (set(read.notices) - {PLACEHOLDER}, meant.rewritten) == (set(), False)
    assert PARSER.codec.decode(read.event_type, read.text) == meant.event
    assert content_of(read) == content_of(meant)
    assert not parse(read.text.encode(), {"event_type": read.event_type}).rewritten


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "ItemRecalled", "e30=", "{}", '"{', "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                [
                    *(
                        "data",
                        "payload",
                        "metadata",
                        "message",
                        "attributes",
                        "type",
                        "id",
                        "time",
                        "specversion",
                        "data_base64",
                    ),
                    *(
                        "receivedMessages",
                        "ItemRecalled",
                        "eventType",
                        "userId",
                        "occurred_at",
                        "timezone",
                        "seconds",
                        "nanos",
                    ),
                    *("$date", "$numberLong", "response_time_ms", "recall_quality", "\0"),
                ]
            ),
            inner,
            max_size=4,
        )
    ),
)


@settings(max_examples=500)
@given(JSON, st.booleans())
def test_any_json_is_accepted_or_rejected_with_a_reason_that_can_be_stored(value, over_an_event):
    sent = recalled() | value if over_an_event and isinstance(value, dict) else value
    batch = PARSER.parse_all([Message(json.dumps(sent).encode())], NO_CLOCK)
    assert batch.valid or batch.invalid
    assert all(one.reason.isprintable() and UNEXPECTED not in one.reason for one in batch.invalid)


NINE = utc(2024, 3, 1, 9)
READ_AS = [
    (recalled, "occurred_at", "2024-03-01T18:00+09", NINE),
    (recalled, "occurred_at", "2024-W09-5T09:00Z", NINE),
    (recalled, "occurred_at", "2024-03-01 18:00:00 +0900", NINE),
    (recalled, "occurred_at", "2024-03-01 09:00:00 +0000 UTC", NINE),
    (recalled, "occurred_at", "2024-03-01 06:00:00 -0300 -03", NINE),
    (recalled, "occurred_at", "2024-03-01T09:00Z[UTC]", NINE),
    (recalled, "occurred_at", "Fri, 01 Mar 2024 09:00:00 GMT", NINE),
    (recalled, "occurred_at", "Fri Mar 01 09:00:00 UTC 2024", NINE),
    (recalled, "occurred_at", "Fri Mar 01 18:00:00 GMT+09:00 2024", NINE),
    (recalled, "occurred_at", "1.7092836E9", NINE),
    (recalled, "occurred_at", {"seconds": 1709283600}, NINE),
    (recalled, "occurred_at", {"seconds": 0, "nanos": 999_999_999}, utc(1970, 1, 1, 0, 0, 0, 999_999)),
    (recalled, "occurred_at", {"$date": 1000}, utc(1970, 1, 1, 0, 0, 1)),
    (scheduled, "scheduled_for", 10**11 - 1, utc(5138, 11, 16, 9, 46, 39)),
    (scheduled, "scheduled_for", 10**11, utc(1973, 3, 3, 9, 46, 40)),
    (scheduled, "scheduled_for", 10**14, utc(1973, 3, 3, 9, 46, 40)),
    (recalled, "timezone", "AMERICA/new_york", "America/New_York"),
    (recalled, "timezone", "W. Europe Standard Time", "Europe/Berlin"),
    (recalled, "timezone", "Z", "UTC"),
    (recalled, "timezone", "+09:00", "Etc/GMT-9"),
    (recalled, "timezone", "UTC-5", "Etc/GMT+5"),
    (recalled, "timezone", "Etc/GMT+5", "Etc/GMT+5"),
    (recalled, "timezone", "GMT+05:30", "+05:30"),
    (recalled, "timezone", "-0330", "-03:30"),
    (recalled, "timezone", "Etc/Unknown", None),
    (recalled, "timezone", "", None),
    (recalled, "aggregate_id", "", None),
    (completed, "ended_at", "0001-01-01T00:00:00Z", None),
    (completed, "ended_at", "0001-01-01T00:00:00", None),
    (completed, "ended_at", {"seconds": -62135596800}, None),
    (recalled, "response_time_ms", 1834.7, 1835),
    (recalled, "response_time_ms", "0.4", 0),
    (recalled, "recall_quality", "RECALL_QUALITY_CORRECT_EASY", 4),
    (recalled, "recall_quality", "correct-easy", 4),
    (studied, "study_type", "STUDY_TYPE_FIRST_TIME", "FirstTime"),
    (studied, "study_type", "NOT_FIRST_TIME", "NOT_FIRST_TIME"),
]


@pytest.mark.parametrize(("make", "field", "sent", "meant"), READ_AS, ids=short)
def test_a_value_in_another_form_is_read_as_what_it_means(make, field, sent, meant):
    assert getattr(parse(make() | {field: sent}).event, field) == meant


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"occurred_at": "2024-03-01 09:00"}, "occurred_at has no UTC offset"),
        ({"occurred_at": "2024-03-01T09:00[Asia/Tokyo]"}, "occurred_at has no UTC offset"),
        ({"occurred_at": "2024-03-01 18:00:00 JST"}, "abbreviations are ambiguous"),
        ({"occurred_at": "Fri Mar 01 04:00:00 EST 2024"}, "abbreviations are ambiguous"),
        ({"occurred_at": "20240301"}, "could be a date or seconds"),
        ({"occurred_at": 10**17}, "too large for seconds, milliseconds or microseconds"),
        ({"occurred_at": -1}, "before 1970"),
        ({"occurred_at": True}, "must be a time"),
        ({"occurred_at": "0001-01-01T00:00:00Z"}, "before 1970"),
        ({"timezone": "JST"}, "'JST' does not exist"),
        ({"timezone": "+25:00"}, "'+25:00' does not exist"),
        ({"response_time_ms": -0.4}, "is negative"),
        ({"recall_quality": None}, "recall_quality is missing; protobuf's JSON leaves out a number that is zero"),
        ({"user_id": None, "userId": "a", "UserID": "b"}, 'twice with different values, as "userId" and "UserID"'),
        ({"user_id": None, "data": "{broken"}, "in data, the message is not valid JSON"),
    ],
    ids=short,
)
def test_what_is_ambiguous_is_rejected_with_its_cause(changes, cause):
    assert cause in reason(recalled() | changes)


def test_json_inside_a_string_has_the_same_limit_on_depth():
    for sent in ({"data": "e30=", "attributes": "[" * 100_000}, {"data": '{"a":' * 100_000}, "[" * 100_000):
        assert "nested too deep" in reason(sent)


def test_a_plain_name_wins_and_a_complete_message_is_not_unwrapped():
    sent = recalled()
    others = {"id": "x", "type": "x", "time": "x", "data": {"session_id": "x"}, "metadata": {"timezone": "Asia/Tokyo"}}
    read = parse(sent | others | {"userId": "bob"}, {"timezone": "Asia/Tokyo"})
    assert read.event == parse(sent).event
    assert [notice.kind for notice in read.notices] == ["ignored_field"]


def test_a_cloudevent_s_own_names_outrank_attributes_and_outer_wrappers():
    plain = recalled()
    data = {name: value for name, value in plain.items() if name not in forms.ENVELOPE}
    short = {"type": "ItemRecalled", "id": plain["event_id"], "time": plain["occurred_at"], "data": data}
    cloudevent, others = short | {"specversion": "1.0"}, {"type": "outbox", "id": "row", "time": "2020-01-01T00:00:00Z"}
    for read in (parse(cloudevent, others), parse(others | {"payload": cloudevent})):
        assert (read.event, read.notices) == (parse(plain).event, ())
    contested = parse(short, {"id": "batch"})
    assert (contested.event, [notice.kind for notice in contested.notices]) == (parse(plain).event, ["ignored_field"])


def test_an_undeclared_type_s_time_in_another_form_makes_no_conflict():
    first = parse(sent := event("Other", user_id="ann"))
    again, later = (parse(sent | {"occurred_at": seconds}) for seconds in (1709283600, 1709283601))
    assert content_of(again) == content_of(first) != content_of(later)


def test_an_offset_never_stands_in_for_the_zone():
    assert parse(recalled(at="2024-03-01T18:00:00+09:00[Asia/Tokyo]")).event.timezone is None


def test_a_bare_due_date_starts_its_study_day_in_the_events_zone():
    parser = Parser(CLASSES, calendar=Calendar("America/New_York", 4))
    for zone, meant in ((None, utc(2024, 3, 10, 8)), ("gmt+05:30", utc(2024, 3, 9, 22, 30))):
        sent = json.dumps(scheduled(due="2024-03-10", timezone=zone)).encode()
        assert parser.parse(Message(sent)).event.scheduled_for == meant


def test_a_prefix_is_removed_only_if_it_is_listed():
    parser = Parser(CLASSES, prefixes=["progress.", "progress.v1."])
    sent = ("progress.ItemRecalled", "progress.v1.item_recalled", "progress.Other", "billing.ItemRecalled")
    read = [parser.parse(Message(json.dumps(recalled() | {"event_type": name}).encode())).event_type for name in sent]
    assert read == ["ItemRecalled", "ItemRecalled", "Other", "billing.ItemRecalled"]


def test_an_undeclared_type_is_unwrapped_to_find_its_user_and_keeps_every_digit():
    sent = json.dumps(event("BadgeEarned", data={"userId": "ann", "share": "RAW"})).replace(
        '"RAW"', "0.1" + "0" * 30 + "1"
    )
    read = parse(sent.encode())
    assert (read.ordering_key, type(read.event)) == ("user:ann", Event)
    assert f'"share":0.1{"0" * 30}1' in read.text
    assert not parse(event("BadgeEarned", user_id="ann", data={"user_id": "bob"})).rewritten


def test_one_bad_event_in_a_batch_of_cloudevents_is_rejected_alone():
    sent = [{"specversion": "1.0", "source": "/", "data": recalled(quality=quality)} for quality in (1, 9, 2)]
    attributes = {"event_id": "of the batch", "timezone": "Asia/Tokyo"}
    sent[2]["data_base64"] = b64encode(json.dumps(sent[2].pop("data")).encode()).decode()
    batch = PARSER.parse_all([Message(json.dumps(sent).encode(), attributes, line=3)], NO_CLOCK)
    assert [(one.event.recall_quality, one.event.timezone) for one in batch.valid] == [(1, None), (2, None)]
    assert [(json.loads(one.message.data), one.message.line) for one in batch.invalid] == [(sent[1], 3)]


def test_protobufs_json_is_read_and_its_omitted_zero_and_its_binary_form_are_explained():
    ids, attributes = {"event_id": "e", "user_id": "u", "item_id": "i", "progress_id": "p"}, {"type": "ItemRecalled"}
    perfect, blackout = (ProtobufRecall(**ids, occurred_at={"seconds": 1709283600}, recall_quality=q) for q in (5, 0))

    read = parse(MessageToJson(perfect).encode(), attributes).event
    assert (read.recall_quality, read.occurred_at) == (5, NINE)
    assert "print default values" in reason(MessageToJson(blackout).encode(), attributes)
    cured = MessageToJson(blackout, always_print_fields_with_no_presence=True)
    assert parse(cured.encode(), attributes).event.recall_quality == 0
    for binary in (perfect, ProtobufRecall(**ids)):
        assert "protobuf needs a reader" in reason(binary.SerializeToString())


@pytest.mark.parametrize(
    ("sent", "kind", "words"),
    [
        (
            recalled() | {"event_type": "progress.ItemRecalled"},
            "unhandled_type",
            'add "progress." to EVENT_TYPE_PREFIXES',
        ),
        (recalled() | {"event_type": "ItemRecaled"}, "unhandled_type", "nearly is ItemRecalled"),
        *(
            (recalled() | {"event_type": name}, "unhandled_type", "nearly is ItemRecalled")
            for name in ("ItemRecalled.v1", "ItemRecalledEvent", "com.acme.item.recalled", "acme.ItemRecalled.v1")
        ),
        (recalled(response_time=5), "ignored_field", '"response_time" is ignored, but it nearly is response_time_ms'),
        (recalled(session_id=""), "left_out", "session_id is empty"),
        (studied(study_type=0), "number_for_name", "study_type is a number"),
        (recalled(at="2024-06-01T01:00:01Z"), "time_ahead", "over an hour ahead"),
    ],
    ids=short,
)
def test_what_was_probably_not_meant_gets_a_notice(sent, kind, words):
    [notice] = parse(sent).notices
    assert notice.kind == kind and words in notice.text


def test_ordinary_extras_and_other_types_get_none():
    extras = {"sent_at": 1, "traceparent": 1, "aggregate_type": 1, "schema_version": 1, "at": "2024-06-01T01:00:00Z"}
    others = [
        event(name, user_id="ann") for name in ("VocabularyItemDeleted", "LearningSessionPaused", "StreakUpdated")
    ]
    assert [parse(sent).notices for sent in (recalled(**extras), completed(**extras), *others)] == [()] * 5
