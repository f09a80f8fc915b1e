"""`projections events redact`."""

import json

import pytest

from models.events.message import Message
from tasks.ingest import intake
from tests import payments
from tests.events import event, recalled
from tests.payments import amend, buy, days_ago
from tests.searching import holding

SECRET = "hunter2-s3cr3t"


@pytest.fixture
def site(site):
    site.load("tests.payments", LEARNING_MODELS="false")
    payments.sent.clear()
    return site


def settle(site):
    site.project()
    site.derive()
    site.react()


def redact(site, *arguments, status=None):
    """With no worker, a derived table or a reaction is often still pending."""
    outcome = site.json("events", "redact", *arguments, "--yes", status=status)
    assert status or not outcome["failed"]
    return outcome


def test_it_goes_from_the_event_its_amendments_the_archive_and_all_that_copied_it(site):
    first, other = buy(note=SECRET), buy("bo", note="keep me")
    wrapped = {"specversion": "1.0", "source": "shop", "type": "Bought", "id": first["event_id"], "time": days_ago(1)}
    wrapped["data"] = json.dumps({"userId": "ann", "cents": 5, "Note": SECRET})
    message = Message(json.dumps(wrapped).encode(), {"note": SECRET, "copy": f"is {SECRET}", "trace": "t1"})
    intake.append(site.service, [message])
    site.append([other, amended := amend(first, cents=7)])
    settle(site)
    site.cli("archive", "--days", 0)
    assert holding(site, SECRET) == ["buyers", "journal", "labels", "segments"]

    asked = site.cli("events", "redact", first["event_id"], "--field", "note", input="n\n", status=1)
    assert "Remove 'note' for good from 2 events?" in asked.output
    site.cli("pause", "labels")
    assert redact(site, first["event_id"], "--field", "note", status=1) == {
        "events": 2,
        "messages": 0,
        "failed": {},
        "pending": [
            "the derived table labels has yet to recompute these keys' rows, but it is paused; "
            "run `projections resume labels`",
            "the reaction receipts has yet to take in these keys' rows; no worker serves the queue receipts",
        ],
    }
    site.cli("resume", "labels")
    settle(site)
    assert redact(site, first["event_id"], "--field", "note", status=0)["pending"] == []
    assert holding(site, SECRET) == []
    assert [(row["cents"], row["note"]) for row in site.rows("buyers")] == [(7, None), (5, "keep me")]
    shown = site.json("events", "show", first["event_id"])
    assert shown["attributes"] == {"trace": "t1", "ce-source": "shop", "projections_already_read": "true"}
    assert json.loads(shown["plain"])["projections_redacted"] == ["note"]
    assert site.value("SELECT count(*) FROM projection_engine.journal WHERE event_type = 'Bought'") == 0
    assert len(payments.sent) == 2

    again = intake.append(site.service, [message, Message(json.dumps(amended).encode())])
    assert (again.duplicate, again.rejections) == (2, [])
    assert len(site.append([first | {"cents": 9}]).rejections) == 0  # It has no source, so it is another event.
    assert redact(site, first["event_id"], "--field", "note")["events"] == 1
    conflict = site.append([first | {"cents": 10}])
    assert "conflicts" in conflict.rejections[0].reason
    settle(site)
    assert holding(site, SECRET) == []
    assert "0 of" in site.cli("events", "reread", "--yes").output
    site.cli("verify")
    recorded = [one for one in site.json("actions") if one["action"] == "redact"]
    assert {(one["outcome"], *one["details"]["fields"]) for one in recorded} >= {("done", "note"), ("pending", "note")}


def test_a_filter_reaches_undeclared_fields_waiting_amendments_conflicts_and_rejected_messages(site):
    stored, elsewhere = buy(debug={"headers": [{"API-Key": SECRET}], "ms": 3}), event("Seen", user_id="bo", api_key="k")
    broken = json.dumps(buy(api_key=SECRET)).encode()[:-3]
    kept = [stored | {"cents": 6}, buy(cents="many", apiKey=SECRET), broken, elsewhere | {"event_id": None}]
    site.append([stored, elsewhere, amend(buy("cy"), api_key=SECRET)])
    site.append(kept)
    assert redact(site, "--type", "Bought", "--field", "api_key") == {
        "events": 2,
        "messages": 3,
        "failed": {},
        "pending": [],
    }
    assert holding(site, SECRET[:-3]) == []
    assert json.loads(site.json("events", "show", stored["event_id"])["plain"])["debug"] == {"headers": [{}], "ms": 3}
    assert holding(site, '"api_key": "k"') == ["journal", "rejected"]
    assert site.json("events", "list", "--type", "projections.Moved") == []  # No fold can read such a field.
    assert site.append([stored, *kept[1:]]).duplicate == 1
    assert holding(site, SECRET[:-3]) == []


def test_a_date_is_the_study_day_of_a_rejected_message_too(site):
    zones = ("Asia/Tokyo", "UTC", "+99:30")
    sent = [
        buy(occurred_at="2024-03-01T20:00:00Z", cents=cents, timezone=zone, api_key=SECRET)
        for zone in zones
        for cents in (5, "many")
    ]
    site.append(sent)
    found = redact(site, "--since", "2024-03-02", "--field", "api_key")
    assert (found["events"], found["messages"]) == (1, 1)


def test_an_id_may_be_only_that_of_a_rejected_message_or_of_the_event_in_a_waiting_amendment(site):
    site.append([invalid := buy(cents=SECRET), amend(awaited := buy(), note=SECRET)])
    assert redact(site, "--user", "ann", "--field", "user_id", status=1)["messages"] == 0
    assert "the journal has no event 'typo'" in site.cli("events", "redact", "typo", "--field", "x", status=1).output
    assert redact(site, awaited["event_id"], "--field", "note")["events"] == 1
    assert [redact(site, invalid["event_id"], "--field", "cents")["messages"] for _ in range(2)] == [1, 0]
    for _ in range(2):  # Its reason quoted the value.
        site.append([invalid])
        assert holding(site, SECRET) == []
        site.cli("rejected", "retry", "--all", status=1)
    assert len(site.json("rejected", "list")) == 1


def test_an_undeclared_type_loses_it_too_and_its_export_keeps_a_redelivery_out(site, new_site):
    other_site = new_site()
    site.append([sent := event("Seen", user_id="ann", token=SECRET, price=1.50)])
    assert redact(site, "--user", "ann", "--field", "token")["events"] == 1
    (path := site.folder / "export.jsonl").write_text(site.cli("events", "export").stdout)
    other_site.cli("ingest", path)
    for one in (site, other_site):
        assert one.append([sent]).duplicate == 1
        assert holding(one, SECRET) == []


def test_dead_letters_lose_it_and_a_parked_key_is_pending_until_it_is_refolded(site):
    site.append([buy(note=f"refuse {SECRET}")])
    settle(site)
    site.append([buy("bo")])
    site.react()
    site.append([failing := buy(cents=13, note=SECRET)])
    settle(site)
    assert {"dead_letters", "buyers"} <= set(holding(site, SECRET))
    outcome = redact(site, "--user", "ann", "--field", "note", status=1)
    assert outcome["events"] == 2
    assert outcome["pending"][0].startswith("the projector buyers has yet to refold 1 key")
    assert "dead_letters" not in holding(site, SECRET)
    site.cli("events", "void", failing["event_id"], "--yes")
    site.cli("dlq", "retry", "--projector", "buyers", status=None)
    settle(site)
    assert redact(site, "--user", "ann", "--field", "note", status=0)["events"] == 0
    assert holding(site, SECRET) == []


def test_an_original_that_only_a_reader_understands_goes_when_its_event_is_named(site):
    site.append([f"\x01b1|{days_ago(0)}|ann||{SECRET}".encode()])
    assert redact(site, "--user", "ann", "--field", "password")["events"] == 0
    assert redact(site, "b1", "--field", "password")["events"] == 1
    assert holding(site, SECRET) == []


def test_required_text_gets_a_stand_in(site):
    site.append([sent := event("Invited", user_id="ann", text=SECRET, link="l")])
    assert [redact(site, sent["event_id"], "--field", "text")["events"] for _ in range(2)] == [1, 0]
    assert json.loads(site.json("events", "show", sent["event_id"])["plain"])["text"] == "redacted"
    assert site.append([sent]).duplicate == 1


def test_what_an_event_cannot_do_without_is_refused_with_the_cause(site):
    site.append([sent := event("Invited", user_id="ann", text="hi", link="l"), buy()])
    before = site.rows("projection_engine.journal")
    for name, cause in [
        ("userId", "user_id identifies the event"),
        ("occurred_at", "occurred_at identifies the event or is in its envelope"),
        ("link", "its class cannot read it without link: it needs an email or a link"),
    ]:
        assert cause in site.cli("events", "redact", sent["event_id"], "--field", name, "--yes", status=1).output
    assert "cents must be" in redact(site, "--type", "Bought", "--field", "cents", status=1)["failed"]["2"]
    assert "say which events" in site.cli("events", "redact", "--field", "note", status=1).output
    assert site.rows("projection_engine.journal") == before


@pytest.mark.parametrize("redacted", ["ann", "guest"])
def test_an_event_that_was_uploaded_twice_still_counts_once_after_a_merge(site, redacted):
    site.append([sent := buy(note=SECRET), sent | {"user_id": "guest"}])
    redact(site, "--user", redacted, "--field", "note")
    site.cli("merge", "guest", "ann", "--yes")
    site.project()
    assert [(row["cents"], row["note"]) for row in site.rows("buyers")] == [(5, None)]


def test_a_senders_own_mark_takes_nothing_from_another_type(site):
    site.configure(LEARNING_MODELS="true")
    site.load("tests.payments")
    sent = buy(note="kept")
    same = {name: sent[name] for name in ("event_id", "occurred_at")}
    site.append([sent, recalled("guest", projections_redacted=["note", "cents"]) | same])
    site.cli("merge", "guest", "ann", "--yes")
    site.project()
    assert [(row["cents"], row["note"]) for row in site.rows("buyers")] == [(5, "kept")]
