"""docs/reference/events.md, rule by rule: what is accepted, what it means, and the reason for each rejection."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models import Event, ItemRecalled
from models.errors import Invalid
from models.events.codec import _Decoder
from models.events.documents import content_in, fields_of, users_named
from models.events.message import Message
from tests.events import PARSER, completed, created, event, recalled, scheduled, started, studied

NOW = datetime(2024, 6, 1, tzinfo=UTC)
LARGEST = 2_147_483_647


def parse(sent, attributes=None):
    data = sent if isinstance(sent, bytes) else json.dumps(sent).encode()
    return PARSER.parse(Message(data, attributes), NOW)


def reason(sent, attributes=None):
    with pytest.raises(Invalid) as rejected:
        parse(sent, attributes)
    return str(rejected.value)


def with_raw(sent, name, literal):
    """For values that json.dumps would not write."""
    return json.dumps(sent | {name: "RAW"}).replace('"RAW"', literal).encode()


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


def short(value):
    return getattr(value, "__name__", None) or ascii(value)[:30]


ACCEPTED = [
    (recalled, "occurred_at", "2024-03-01T18:00:00+09:00", utc(2024, 3, 1, 9)),
    (recalled, "occurred_at", "2024-03-01 03:30:00-05:30", utc(2024, 3, 1, 9)),
    (recalled, "occurred_at", "2024-03-01t09:00:00z", utc(2024, 3, 1, 9)),
    (recalled, "occurred_at", "2024-03-01T09:00:00.5Z", utc(2024, 3, 1, 9, 0, 0, 500_000)),
    (recalled, "occurred_at", "2024-02-29T23:59:59.9999996Z", utc(2024, 2, 29, 23, 59, 59, 999_999)),
    (recalled, "occurred_at", "1970-01-01T00:00:00Z", utc(1970, 1, 1)),
    (recalled, "occurred_at", "2024-06-03T00:00:00Z", NOW + timedelta(hours=48)),
    (completed, "ended_at", "2024-02-29T23:59:59.999999999Z", utc(2024, 2, 29, 23, 59, 59, 999_999)),
    (scheduled, "scheduled_for", "8999-12-31T23:59:59.9999999Z", utc(8999, 12, 31, 23, 59, 59, 999_999)),
    (scheduled, "scheduled_for", "1970-01-01T00:00:00Z", utc(1970, 1, 1)),
    (recalled, "timezone", "America/Argentina/Ushuaia", "America/Argentina/Ushuaia"),
    (recalled, "recall_quality", 0, 0),
    (recalled, "recall_quality", 5.0, 5),
    (recalled, "recall_quality", "2", 2),
    (recalled, "recall_quality", "blackout", 0),
    (recalled, "recall_quality", "IncorrectDifficult", 1),
    (recalled, "recall_quality", "incorrect_easy", 2),
    (recalled, "recall_quality", "CORRECT_DIFFICULT", 3),
    (recalled, "recall_quality", "correcteasy", 4),
    (recalled, "recall_quality", "PERFECT", 5),
    (recalled, "response_time_ms", LARGEST, LARGEST),
    (recalled, "response_time_ms", "850.0", 850),
    (recalled, "response_time_ms", "1e3", 1000),
    (recalled, "response_time_ms", None, None),
    (recalled, "aggregate_version", "7", 7),
    (recalled, "user_id", 90071992547409931, "90071992547409931"),
    (recalled, "event_id", -5, "-5"),
    (recalled, "user_id", " Ann ", " Ann "),
    (recalled, "item_id", "🐈" * 200, "🐈" * 200),
    (recalled, "item_id", "a\\u0000", "a\\u0000"),
    (scheduled, "interval_days", "0.25", 0.25),
    (scheduled, "easiness_factor", 3, 3.0),
    (completed, "items_studied", None, 0),
    (completed, "completion_reason", "Gave up_Early", "Gave up_Early"),
    (started, "session_type", "", ""),
    (created, "title", "x" * 5000, "x" * 5000),
    (created, "tags", ["b", "a", "a"], ("b", "a", "a")),
    (created, "tags", None, ()),
]


@pytest.mark.parametrize(("make", "field", "sent", "meant"), ACCEPTED, ids=short)
def test_a_spelling_is_read_as_what_it_means(make, field, sent, meant):
    value = getattr(parse(make() | {field: sent}).event, field)
    assert (value, type(value)) == (meant, type(meant))


REJECTED = [
    (recalled, "occurred_at", "2024-03-01T09:00:00", "has no UTC offset"),
    (recalled, "occurred_at", "2024-03-01", "has no UTC offset"),
    (recalled, "occurred_at", "2023-02-29T09:00:00Z", "must be a time such as"),
    (recalled, "occurred_at", "1970-01-01T00:00:00+00:01", "is before 1970"),
    (recalled, "occurred_at", "0001-01-01T00:00:00+14:00", "is before 1970"),
    (recalled, "occurred_at", "2024-06-03T00:00:00.000001Z", "is more than 48 hours in the future"),
    (recalled, "occurred_at", "2024-06-02T00:02:00-23:59", "is more than 48 hours in the future"),
    (recalled, "occurred_at", "9999-12-31T23:59:59-12:00", "is more than 48 hours in the future"),
    (completed, "ended_at", "1969-12-31T23:59:59Z", "is before 1970"),
    (completed, "ended_at", "2024-06-04T00:00:00Z", "is more than 48 hours in the future"),
    (scheduled, "scheduled_for", "9000-01-01T00:00:00Z", "is outside the years 1970 to 8999"),
    (scheduled, "scheduled_for", "1969-12-31T23:59:59Z", "is outside the years 1970 to 8999"),
    (recalled, "timezone", "Asia/Atlantis", "'Asia/Atlantis' does not exist"),
    (recalled, "timezone", "Asia", "'Asia' does not exist"),
    (recalled, "timezone", 9, "must be text"),
    (recalled, "recall_quality", 6, "is too large; the limit is 5"),
    (recalled, "recall_quality", -1, "is negative"),
    (recalled, "recall_quality", 3.5, "must be a whole number"),
    (recalled, "recall_quality", True, "must be a number or one of Blackout"),
    (recalled, "recall_quality", "Good", "must be a number or one of Blackout"),
    (recalled, "response_time_ms", LARGEST + 1, "is too large; the limit is 2,147,483,647"),
    (recalled, "response_time_ms", 10**40, "is too large"),
    (recalled, "response_time_ms", "1_000", "must be a number"),
    (recalled, "response_time_ms", "٣", "must be a number"),
    (recalled, "response_time_ms", "", "must be a number"),
    (recalled, "response_time_ms", [1], "must be a number, not a list"),
    (recalled, "aggregate_version", -1, "is negative"),
    (started, "planned_items", "2.5", "must be a whole number"),
    (scheduled, "interval_days", "NaN", "is not a finite number"),
    (scheduled, "interval_days", "Infinity", "is not a finite number"),
    (scheduled, "interval_days", -0.5, "is negative"),
    (scheduled, "easiness_factor", LARGEST + 0.5, "is too large"),
    (scheduled, "easiness_factor", False, "must be a number"),
    (completed, "duration_minutes", -1, "is negative"),
    (recalled, "user_id", "", "is empty"),
    (recalled, "user_id", "u" * 201, "is longer than 200 characters"),
    (recalled, "user_id", 4.5, "must be text or an integer"),
    (recalled, "user_id", True, "must be text or an integer"),
    (recalled, "session_id", {"id": 1}, "must be text or an integer, not an object"),
    (recalled, "event_id", "a\0b", "contains NUL"),
    (recalled, "item_id", "a\ud83d", "contains a lone surrogate"),
    (recalled, "event_type", "", "is empty"),
    (recalled, "event_type", "T" * 201, "is longer than 200 characters"),
    (recalled, "event_type", ["ItemRecalled"], "must be text"),
    (started, "session_type", "\0", "contains NUL"),
    (studied, "study_type", "\0", "contains NUL"),
    (created, "title", 7, "must be text"),
    (created, "tags", "noun", "must be a list"),
]


@pytest.mark.parametrize(("make", "field", "sent", "cause"), REJECTED, ids=short)
def test_a_rejection_names_the_field_and_the_cause(make, field, sent, cause):
    assert reason(make() | {field: sent}).startswith(f"{field} {cause}")


@pytest.mark.parametrize("make", [started, studied, recalled, scheduled, completed, created])
def test_each_required_field_is_missed_when_absent_or_null(make):
    whole = make()
    assert parse(whole).event_type == whole["event_type"]
    for name in whole:
        assert reason(whole | {name: None}).startswith(f"{name} is missing")
        assert reason({other: whole[other] for other in whole if other != name}).startswith(f"{name} is missing")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"event_id": "e1",', "not valid JSON"),
        (json.dumps(recalled()).encode() + b" {}", "not valid JSON"),
        (b"[]", "must be a JSON object, not a list"),
        (b"null", "must be a JSON object, not null"),
        (json.dumps(recalled()).encode("utf-16"), "not JSON in UTF-8"),
        (json.dumps(recalled("zoë"), ensure_ascii=False).encode("latin-1"), "not JSON in UTF-8"),
        (with_raw(scheduled(), "interval_days", "NaN"), '"interval_days" holds a number that is not finite'),
        (with_raw(recalled(), "extra", "[-Infinity]"), '"extra" holds a number that is not finite'),
        (with_raw(scheduled(), "interval_days", "1e999"), "interval_days is not a finite number"),
        (with_raw(recalled(), "response_time_ms", "9" * 100_000), "response_time_ms is not a finite number"),
        (b"[" * 500_000, "nested too deep"),
    ],
    ids=lambda value: ascii(value)[-30:],
)
def test_what_is_no_json_object_is_rejected(data, cause):
    assert cause in reason(data)


def test_a_message_can_be_one_megabyte_and_no_more():
    sent = recalled(note="")
    room = 2**20 - len(json.dumps(sent))
    assert parse(sent | {"note": "x" * room}).ordering_key == "user:ann"
    assert reason(sent | {"note": "x" * (room + 1)}) == "the message is too large; the limit is 1 MB"


def test_a_message_can_be_64_levels_deep_and_no_more():
    assert parse(with_raw(recalled(), "extra", "[" * 63 + "]" * 63)).ordering_key == "user:ann"
    assert "the limit is 64 levels" in reason(with_raw(recalled(), "extra", "[" * 64 + "]" * 64))


def test_brackets_in_text_or_side_by_side_are_no_depth():
    assert parse(recalled(note='\\"' + "[{" * 100, extra=[[]] * 100)).ordering_key == "user:ann"


def test_other_fields_may_hold_anything():
    sent = recalled()
    assert parse(sent | {"note": "\0 \ud800", "big": 10**500, "title": 7}).event == parse(sent).event


def test_a_reason_is_short_and_printable_whatever_was_sent():
    for field in ("timezone", "recall_quality", "occurred_at"):
        text = reason(recalled() | {field: "\x1b[2J\n" * 1000})
        assert text.isprintable() and len(text) < 300


@pytest.mark.parametrize(
    ("study_type", "new"),
    [("FirstTime", True), ("FIRST_TIME", True), ("firsttime", True), ("Cram", False), (1, False), (None, False)],
)
def test_only_first_time_is_a_new_item(study_type, new):
    assert parse(studied(study_type=study_type)).event.first_time is new


@pytest.mark.parametrize(
    ("seconds", "minutes", "meant"), [(90, 7, 90), (0, 7, 0), (None, "1.5", 90), (None, 0.01, 1), (None, 0.008, 0)]
)
def test_seconds_win_and_minutes_are_rounded_to_the_nearest(seconds, minutes, meant):
    assert parse(completed(duration_seconds=seconds, duration_minutes=minutes)).event.seconds == meant


def test_the_attribute_gives_the_type_and_outranks_the_field():
    assert type(parse(recalled() | {"event_type": None}, {"event_type": "ItemRecalled"}).event) is ItemRecalled
    assert type(parse(recalled() | {"event_type": "Other"}, {"event_type": "ItemRecalled"}).event) is ItemRecalled
    assert type(parse(recalled(), {"source": "app"}).event) is ItemRecalled


def test_another_type_needs_only_its_envelope():
    parsed = parse(event("BadgeEarned", recall_quality="gold"))
    assert (parsed.event_type, type(parsed.event)) == ("BadgeEarned", Event)
    assert reason(event("BadgeEarned", at="today")).startswith("occurred_at must be")


@pytest.mark.parametrize(
    ("sent", "key"),
    [
        (recalled(42, 42), "user:42"),
        (created(42, user_id="ann"), "item:42"),
        (event("Other", user_id="u", item_id="i", aggregate_id="a"), "user:u"),
        (event("Other", user_id=None, item_id=7, aggregate_id="a"), "item:7"),
        (event("Other", user_id={"no": "id"}, aggregate_id="a"), "aggregate:a"),
        (event("Other", event_id="e"), "event:e"),
    ],
)
def test_the_ordering_key_carries_its_kind(sent, key):
    assert parse(sent).ordering_key == key
    assert PARSER.route(json.dumps(sent).encode()) == (sent["event_type"], key)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ('{"a": 1, "b": [2]}', '{ "b":[2],"a":1 }', True),
        ('{"a": 100}', '{"a": 1.0e2}', True),
        ('{"a": "é"}', '{"a": "\\u00e9"}', True),
        ('{"a": 1, "b": null}', '{"a": 1}', True),
        ('{"a": 1, "event_type": "T"}', '{"a": 1}', True),
        ('{"a": 1}', '{"a": "1"}', False),
        ('{"a": 1}', '{"a": true}', False),
        ('{"a": [1, 2]}', '{"a": [2, 1]}', False),
        ('{"a": 9007199254740993}', '{"a": 9007199254740992.0}', False),
        ('{"a": 1}', '{"a": 1, "extra": 0}', False),
    ],
)
def test_duplicates_are_compared_as_json_values(one, other, same):
    assert (content_in(one) == content_in(other)) is same


def test_the_users_of_a_broken_message_are_made_out():
    assert users_named(b'\xff{"user_id": "zo\\u00eb", "of": {"user_id" : 42}, "user_id": "", "x') == ["42", "zoë"]


VALUES = st.one_of(
    st.sampled_from([sent for _, _, sent, _ in (*ACCEPTED, *REJECTED)]),
    st.integers(-2, 2**33),
    st.floats(),
    st.text(st.characters(), max_size=4),
)


@pytest.mark.parametrize("make", [started, studied, recalled, scheduled, completed, created])
@given(data=st.data())
def test_the_quick_reading_agrees_with_the_careful_one(make, data):
    def outcome(read):
        try:
            return read()
        except Invalid as invalid:
            return str(invalid)

    event_class = type(parse(make()).event)
    changed = data.draw(st.dictionaries(st.sampled_from(event_class.__struct_fields__), VALUES, max_size=2))
    text, decoder = json.dumps(make() | changed), _Decoder(event_class)
    assert outcome(lambda: decoder.decode(text)) == outcome(lambda: decoder._field_by_field(fields_of(text)))
