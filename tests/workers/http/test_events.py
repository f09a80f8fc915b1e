"""POST /api/events."""

import gzip
import json
from datetime import UTC, datetime

import pytest
from cloudevents.core.bindings.http import to_binary_event, to_structured_event
from cloudevents.core.v1.event import CloudEvent

from tasks.journal import entries
from tests.events import recalled
from tests.workers.http.serving import answer, refusal

LIMIT = 10 * 2**20


def head(site):
    return entries.head(site.service.database)


def lines(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


@pytest.mark.parametrize(
    ("count", "encode"),
    [(1, lambda events: json.dumps(events[0], indent=2)), (3, json.dumps), (3, lines), (0, json.dumps)],
    ids=["one", "array", "lines", "empty array"],
)
def test_each_layout_is_appended_and_sending_it_again_changes_nothing(site, api, count, encode):
    body, position = encode([recalled() for _ in range(count)]), head(site) + count
    nothing = {"position": position, "accepted": 0, "duplicate": 0, "erased": 0, "rejected": 0, "rejections": []}
    nothing |= {"dropped": 0, "notices": []}
    assert answer(api.post("/api/events", content=body)) == nothing | {"accepted": count}
    assert answer(api.post("/api/events", content=body)) == nothing | {"duplicate": count}
    assert head(site) == position


def test_each_rejection_is_placed_and_explained_and_the_rest_go_in(api):
    body = lines([recalled(), recalled(quality=9)]) + b"\n\xff\n" + lines([recalled(at="2024-03-01T09:00"), recalled()])
    receipt = answer(api.post("/api/events", content=body))
    assert (receipt["accepted"], receipt["rejected"]) == (2, 3)
    assert [(one["line"], one["index"]) for one in receipt["rejections"]] == [(2, 1), (4, 2), (5, 3)]
    for one, word in zip(receipt["rejections"], ["recall_quality", "UTF-8", "occurred_at"], strict=True):
        assert word in one["reason"]


def test_a_rejected_message_can_be_found_shown_and_offered_again(api):
    api.post("/api/events", json=[bad := recalled("rex", quality=9), recalled("rex", quality=8)])
    page = answer(api.get("/api/rejected", params={"user_id": "rex", "limit": 1}))
    [first] = page["items"]
    assert page["more"]
    assert json.loads(answer(api.get(f"/api/rejected/{first['id']}"))["data"]) == bad
    again = answer(api.post("/api/rejected/retry", json={"user_id": "rex"}))
    assert again.pop("outcome")["parts"][0]["text"] == "2 messages rejected again"
    assert again == {"accepted": 0, "duplicate": 0, "rejected": 2}
    assert "no rejected message 999" in refusal(api.get("/api/rejected/999"), 404)


@pytest.mark.parametrize("form", ["plain", "chunked", "gzip"])
def test_ten_megabytes_are_taken_and_one_byte_more_is_not(site, api, form):
    def send(size):
        body = (lines([recalled()]) + (b" " * 1023 + b"\n") * 10_240)[:size]
        if form == "gzip":
            return api.post("/api/events", content=gzip.compress(body, 1), headers={"Content-Encoding": "gzip"})
        return api.post("/api/events", content=iter([body]) if form == "chunked" else body)

    position = answer(send(LIMIT))["position"]
    assert "10 MB" in refusal(send(LIMIT + 1), 413)
    assert head(site) == position


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b" \n", 400, "empty"),
        (json.dumps([recalled(), recalled()])[:-1], 400, "cut short"),
        (json.dumps(recalled()).encode("utf-16"), 400, "UTF-16"),
        (gzip.compress(lines([recalled()])), 415, "with Content-Encoding: gzip"),
        (lines([recalled()]) + b"1\n" * 200_000, 413, "200,000 messages"),
    ],
    ids=["empty", "cut short", "UTF-16", "gzip", "too many"],
)
def test_a_body_that_is_refused_leaves_nothing_behind(site, api, body, status, cause):
    before = head(site), site.rows("projection_engine.rejected")
    assert cause in refusal(api.post("/api/events", content=body), status)
    assert (head(site), site.rows("projection_engine.rejected")) == before


@pytest.mark.parametrize("encode", [to_binary_event, to_structured_event])
def test_a_cloudevent_is_read_in_either_mode(site, api, encode):
    context = {
        "type": "ItemRecalled",
        "id": f"zoë {encode.__name__}",
        "source": "/app",
        "time": datetime(2024, 3, 1, tzinfo=UTC),
    }
    data = {"userId": "ann", "itemId": "cat", "progressId": "p", "recallQuality": 4, "sessionId": ""}
    message = encode(CloudEvent(context | {"datacontenttype": "application/json"}, data))
    receipt = answer(api.post("/api/events", content=message.body, headers=message.headers))
    assert receipt["notices"] == ["1 event of the type 'ItemRecalled': session_id is empty, so it counts as not sent"]
    assert len(site.rows("projection_engine.journal", event_id=context["id"])) == 1


CONTEXT = {"ce-specversion": "1.0", "ce-type": "LoggedOut", "ce-source": "/app", "ce-time": "2024-03-01T09:00:00Z"}


@pytest.mark.parametrize(
    ("sent", "meant"),
    [(r'"a \"b\" \n"', 'a "b" n'), ("%22c%22", '"c"'), ('"%22d%2520%C3%A9"', '"d%20é'), (r'"e%5C\""', 'e\\"')],
)
def test_a_ce_header_is_unquoted_and_then_percent_decoded_once_and_data_is_optional(site, api, sent, meant):
    headers = {name: f'"{value}"' for name, value in CONTEXT.items()} | {"ce-id": sent, "ce-userid": "quoter"}
    assert answer(api.post("/api/events", headers=headers))["accepted"] == 1
    [row] = site.rows("projection_engine.journal", event_id=meant)
    assert (row["event_type"], row["ordering_key"], bytes(row["original"])) == ("LoggedOut", "user:quoter", b"")
    assert site.cli("events", "reread", "--type", "LoggedOut", "--yes").output.startswith("0 of ")


@pytest.mark.parametrize(
    ("ids", "cause"), [(['"a'], "starts with a quote"), (["%C0%A0"], "is not UTF-8"), (["a", "b"], "is sent twice")]
)
def test_an_ambiguous_ce_header_is_refused(api, ids, cause):
    headers = [*CONTEXT.items(), *(("ce-id", one) for one in ids)]
    assert f"the header ce-id {cause}" in refusal(api.post("/api/events", headers=headers, content="{}"), 400)
