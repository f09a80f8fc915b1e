"""Other forms, a team's own readers and notices, through the append."""

import json
import uuid

import pytest

from examples.review_schema import ItemRecalled as ProtobufRecall
from models.events.message import Message
from tasks.ingest import intake, notices
from tests.events import event, recalled, studied
from tests.readings import notes, scrape
from tests.site import ROOT

UUID = "3f2b8c1e-5a4d-4e6f-9b7a-0c1d2e3f4a5b"
READER = """
from models import reader

@reader
def csv(data, attributes):
    if not data.startswith(b"csv:"):
        return None
    return [
        dict(type="ItemRecalled", id=id, time=1709283600, userId=user, itemId="cat", progressId="p", {}=quality)
        for id, user, quality in (row.split(",") for row in data[4:].decode().split(";") if row)
    ]
"""
IN_SECONDS = """
import json
from models import reader

@reader
def in_seconds(data, attributes):
    if attributes.get("event_type") == "upload":
        sent = json.loads(data)
        events = sent if isinstance(sent, list) else [sent]
        return [{key: value * 1000 if "ms" in key.lower() else value for key, value in one.items()} for one in events]
"""


def load(site, source):
    (module := site.folder / f"own_{uuid.uuid4().hex}.py").write_text(source)
    site.load(module)


def recalls(site):
    site.project()
    return dict(site.sql("SELECT user_id, total_reviews FROM item_progress_view"))


def test_the_journal_keeps_the_original_only_where_it_differs(site):
    plain, camel = recalled(), recalled(responseTimeMs=5)
    site.append([plain, camel])
    first, second = site.rows("projection_engine.journal")
    assert (first["original"], bytes(first["data"])) == (None, json.dumps(plain).encode())
    assert (json.loads(bytes(second["original"])), json.loads(bytes(second["data"]))["response_time_ms"]) == (camel, 5)


def test_a_retry_is_a_duplicate_whatever_its_form_or_extras(site):
    sent = studied(at="2024-03-01T09:00:00.123456789Z", study_type="FIRST_TIME", sent_at=1)
    again = sent | {"occurred_at": 1709283600123456, "study_type": "STUDY_TYPE_FIRST_TIME", "sent_at": 2}
    other = event("Other", user_id="ann", sent_at=1)
    for receipt in (site.append([sent, other, again, {"data": other}]), site.append([again, {"data": other}])):
        assert (receipt.duplicate, receipt.rejections) == (2, [])
    assert len(site.append([sent | {"item_id": "dog"}, other | {"sent_at": 2}]).rejections) == 2


def test_a_redelivery_is_no_conflict_after_the_settings_changed(site):
    site.append([sent := recalled() | {"event_type": "progress.ItemRecalled"}])
    site.configure(EVENT_TYPE_PREFIXES="progress.")
    assert site.append([sent]).duplicate == 1


def test_a_fixed_offset_has_a_today(site):
    site.append([recalled(at="2024-03-01T18:30:00Z", timezone="GMT+05:30")])
    site.project()
    [row] = site.rows("user_progress_view")
    assert (str(row["last_study_date"]), row["timezone"]) == ("2024-03-02", "+05:30") and row["today"]


def test_two_rejected_messages_that_differ_only_in_attributes_are_both_kept(site):
    intake.append(site.service, [Message(b"{}", {"event_id": one}) for one in "aab"])
    assert len(site.rows("projection_engine.rejected")) == 2


def test_a_reader_that_raises_rejects_its_message_and_a_retry_works_once_it_is_fixed(site):
    load(site, READER.format("recallQuality=1 / 0, x"))
    receipt = site.append([b"csv:e1,ann,4", recalled("bob")])
    assert [one.reason for one in receipt.rejections] == ["the reader csv raised ZeroDivisionError('division by zero')"]

    load(site, READER.format("recallQuality"))
    assert site.json("rejected", "retry", "--all") == {"accepted": 1, "duplicate": 0, "rejected": 0}
    assert (recalls(site), site.rows("projection_engine.rejected")) == ({"ann": 1, "bob": 1}, [])


def test_a_reader_s_events_stand_alone_and_an_erased_user_stays_in_none_of_them(site):
    load(site, READER.format("recallQuality"))
    receipt = site.append([b"csv:e1,ann,4;e2,bob,4;e3,cy,9", b"csv:", b"csv:e4,ann,9"])
    assert (receipt.accepted, receipt.dropped) == (2, 1)
    assert receipt.rejections[0].reason.startswith("event 3 of 3: recall_quality is too large")
    assert scrape(site.service)["journal_events_total", "other", "dropped"] == 1

    site.cli("erase", "ann", "--yes")
    [left] = site.rows("projection_engine.journal")
    assert b"ann" not in bytes(left["original"]) + bytes(left["data"])
    assert site.rows("projection_engine.rejected") == []


def test_a_reader_is_never_given_its_own_output(site):
    load(site, IN_SECONDS)
    for events in ([recalled(response_time_ms=2), recalled(responseTimeMs=2)], [recalled(response_time_ms=2)]):
        intake.append(site.service, [Message(json.dumps(events).encode(), {"event_type": "upload"})])
    report = site.json("events", "reread", "--yes")
    assert (report["events"], report["changed"], report["unreadable"]) == (3, {}, 0)


@pytest.mark.parametrize("sent", [{"userId": "ann"}, {"payload": json.dumps({"user_id": "ann"})}])
def test_erasing_finds_a_rejected_message_in_another_form(site, sent):
    site.append([sent])
    assert site.json("erase", "ann", "--yes")["rejected"] == 1


def test_the_protobuf_example_reads_binary_messages(site):
    site.load(ROOT / "examples/binary_protobuf.py")
    sent = ProtobufRecall(event_id="e", occurred_at={"seconds": 1}, user_id="ann", item_id="i", progress_id="p")
    intake.append(site.service, [Message(sent.SerializeToString(), {"content-type": "application/protobuf"})])
    assert recalls(site) == {"ann": 1}


def test_a_notice_shows_in_ingest_status_health_the_metrics_and_the_list_of_types(site):
    sent = [recalled(event_id=f"x{number}") | {"event_type": "progress.ItemRecalled"} for number in range(3)]
    lines = "\n".join(map(json.dumps, [*sent, recalled()]))
    (file := site.folder / "events.jsonl").write_text(lines)
    said = "3 events of the type 'progress.ItemRecalled': nothing handles this type"

    assert f"line 3: notice: {said}" in site.cli("ingest", file).stderr
    assert "notice" not in site.cli("ingest", file).output
    assert said in site.cli("status").stdout and notes(site.service, said)
    assert scrape(site.service)["noticed_events", "other", "unhandled_type"] == 3
    assert "the latest is 'x2'" in site.cli("events", "types").stdout
    listed = [
        (one["event_type"], one["events"], "progress" in one["handled_by"]) for one in site.json("events", "types")
    ]
    assert listed == [("ItemRecalled", 1, True), ("progress.ItemRecalled", 3, False)]


@pytest.mark.parametrize("users", [(UUID, UUID.upper()), (UUID.upper(), UUID)])
def test_a_uuid_in_both_cases_is_noticed_in_either_order_and_never_quoted(site, users):
    first, second = (site.append([recalled(user)]).notices for user in users)
    assert (first, [one.kind for one in second]) == ([], ["id_case"])
    assert UUID not in str(site.rows("projection_engine.notices")).lower()


def test_notices_are_bounded(site):
    for batch in range(2):
        site.append([recalled() | {"event_type": f"{batch}.{number}.ItemRecalled"} for number in range(150)])
    assert len(site.rows("projection_engine.notices")) == notices.MAX_KEPT
    assert len(notes(site.service, "notices")) == 1 and len(notes(site.service, "nothing handles")) == 10


@pytest.mark.slow
def test_a_dry_run_needs_no_database_and_says_what_an_append_would(site):
    first = recalled(UUID, timeZone="asia/tokyo")
    lines = "\n".join(map(json.dumps, [first, first, first | {"recall_quality": 1}, recalled(UUID.upper()), {}]))
    dry = site.run("ingest", "--dry-run", "-", input=lines, status=1, DATABASE_URL="", REDIS_URL="")
    real = site.run("ingest", "-", input=lines, status=1)

    assert dry.stderr == f"{real.stderr}nothing was stored; {real.stdout}"
    read = [json.loads(line) for line in dry.stdout.splitlines()]
    assert [(one["line"], one["fields"].get("timezone")) for one in read] == [(1, "Asia/Tokyo"), (4, None)]
