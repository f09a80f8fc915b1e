"""docs/how-to/readers.md: attributes that are encoded as JSON, and a binary CloudEvent with no data."""

import json

import pytest

from models.events import history
from models.events.message import Message
from models.events.parsing import NO_CLOCK
from models.events.sameness import content_of
from models.events.sources import source_of
from tests.events import PARSER, event, recalled
from tests.models.events.test_parsing import parse, reason

CONTEXT = {"specversion": "1.0", "type": "LoggedOut", "id": "e1", "source": "/app", "time": "2024-03-01T09:00:00Z"}


def with_schema(value):
    return json.dumps({"schema": {"type": "string", "optional": True}, "payload": value})


def binary(context):
    return {f"ce-{name}": value for name, value in context.items()}


@pytest.mark.parametrize("encode", [json.dumps, with_schema])
@pytest.mark.parametrize("names", [("event_type", "event_id"), ("eventType", "id"), ("ce_type", "ce_id")])
def test_debezium_s_headers_are_decoded_once(encode, names):
    plain = recalled(event_id='"猫"\\', aggregate_version=3)
    data = {name: value for name, value in plain.items() if not name.startswith(("event_", "aggregate_"))}
    headers = dict(zip(names, ("ItemRecalled", plain["event_id"]), strict=True))
    headers |= {"aggregate_version": 3, "aggregate_id": None}
    assert parse(data, {name: encode(value) for name, value in headers.items()}).event == parse(plain).event


def test_an_encoded_type_outranks_the_field_as_a_bare_one_does_and_a_null_one_does_not():
    assert parse(recalled() | {"event_type": "Other"}, {"event_type": '"ItemRecalled"'}).event_type == "ItemRecalled"
    assert parse(recalled(), {"event_type": with_schema(None)}).event_type == "ItemRecalled"


@pytest.mark.parametrize("text", ["{5f0c-77}", '{"payload": 1}', "null", 'say "hi"', "007"])
def test_any_other_attribute_is_text(text):
    assert parse(recalled() | {"event_id": None}, {"id": text}).event.event_id == text


def test_quotes_in_the_event_s_own_fields_are_kept():
    sent = event('"Odd"', user_id="ann", event_id='"e"')
    read = parse(sent)
    assert (read.event_type, read.event.event_id, read.rewritten) == ('"Odd"', '"e"', False)
    wrapped = parse(CONTEXT | {"id": '"e"', "data_base64": "e30="})
    assert wrapped.event.event_id == '"e"'


@pytest.mark.parametrize("text", ['"Item', '"a" "b"', '"\\q"'])
def test_broken_quotes_are_refused_only_where_the_attribute_is_needed(text):
    for name, field in (("event_type", "event_type"), ("type", "event_type"), ("ce-id", "event_id")):
        cause = reason(recalled() | {field: None}, {name: text})
        assert cause.startswith(f"the attribute for {field} starts with a quote, but is not a JSON string")
    assert parse(recalled() | {"user_id": None, "userId": "ann"}, {"note": text, "id": text}).event.user_id == "ann"


@pytest.mark.parametrize("encode", [json.dumps, with_schema])
def test_an_erasure_finds_the_user_and_a_duplicate_the_source_in_an_encoded_attribute(encode):
    attributes = {"user_id": encode("ann"), "ce-source": encode("/app")}
    assert PARSER.stray_user(read := parse(event("Viewed"), attributes)) == "ann"
    assert PARSER.parse_all([Message(b"{", attributes)], NO_CLOCK).invalid[0].user_ids == ["ann"]
    assert source_of(read.message) == "/app"


@pytest.mark.parametrize("encode", [json.dumps, with_schema])
@pytest.mark.parametrize("value", ["true", True, "false"])
def test_an_encoded_attribute_marks_history(encode, value):
    read = parse(recalled(), {"projections_history": encode(value)})
    history.mark([read], read.event.occurred_at, 30)
    assert read.history == (value != "false")


@pytest.mark.parametrize(
    "context", [CONTEXT, CONTEXT | {"type": "LearningSessionStarted", "userid": "ann", "sessionid": "s"}]
)
def test_a_binary_cloudevent_with_no_data_is_the_structured_one(context):
    meant, attributes, about = parse(context), binary(context), {"messageId": "7", "publishTime": CONTEXT["time"]}
    for sent in [
        (b"", attributes),
        (b"", {f"ce_{name}": json.dumps(value) for name, value in context.items()}),
        (context | {"data_base64": ""},),
        ({"message": {"attributes": attributes}, "subscription": "s"},),
        ({"attributes": attributes} | about,),
        ({"data": None, "attributes": json.dumps(attributes)} | about,),
    ]:
        read = parse(*sent)
        assert (read.event, read.ordering_key, content_of(read)) == (meant.event, meant.ordering_key, content_of(meant))
        assert read.rewritten and source_of(read.message) == "/app"


def test_a_message_with_no_data_is_refused_for_what_it_lacks():
    assert "user_id is missing" in reason(b"", binary(CONTEXT | {"type": "ItemRecalled"}))
    assert "attribute for id starts with a quote" in reason(b"", binary(CONTEXT | {"id": '"e'}))
    assert "not valid JSON" in reason(b"", {"event_type": "LoggedOut"})
