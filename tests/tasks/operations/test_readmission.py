"""An erased id signs up again."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from models.events.message import Message
from tasks.ingest import intake
from tasks.operations import erasure, sweep
from tasks.refold import rebuild_jobs
from tests.events import amended, event, merged, recalled, voided

OLD = recalled("ann", "old")


def now(**offset):
    return (datetime.now(UTC) + timedelta(**offset)).isoformat()


@pytest.fixture
def site(site):
    site.append([OLD])
    site.cli("erase", "ann", "--yes")
    site.cli("readmit", "ann")
    return site


def items(site, user="ann"):
    site.project()
    return [row["item_id"] for row in site.rows("item_progress_view", user_id=user)]


def test_only_what_occurs_from_then_on_is_accepted_until_the_next_erasure(site):
    new = recalled("ann", "new", at=now())
    receipt = site.append([OLD, new, amended(OLD, at=now()), voided(new), event("Seen", metadata={"user_id": "ann"})])
    assert (receipt.erased, items(site)) == (4, ["new"])
    assert rebuild_jobs.request(site.service, user_id="ann")
    site.project()
    site.cli("verify")
    assert not site.json("readmit", "ann")["changed"]
    assert site.json("actions")[0]["details"] == {"key": "user:ann"}
    assert "readmitted" in site.value("SELECT cause FROM projection_engine.formats")

    assert site.json("erase", "ann", "--yes")["events"] == 1
    assert site.append([recalled("ann", at=now())]).erased == 1
    assert "ann" not in str([one["details"] for one in site.json("actions")])
    site.cli("readmit", "ann")
    assert site.append([new]).erased == 1


def test_a_redelivered_event_from_a_clock_that_was_ahead_stays_erased(site):
    ahead = Message(json.dumps(recalled("ann", at=now(hours=1))).encode(), None, datetime.now(UTC) - timedelta(hours=1))
    assert intake.append(site.service, [ahead]).erased == 1


def test_an_invalid_message_is_dropped_only_if_it_shows_that_it_is_earlier(site):
    receipt = site.append([recalled(quality=9), recalled(quality=8, at=now()), recalled(at="never")])
    assert (receipt.erased, [one.message.line for one in receipt.rejections]) == (1, [2, 3])


def test_an_earlier_merge_erases_its_guest_and_a_later_one_brings_a_guest_s_whole_history(site):
    site.append([recalled("earlier", "a"), recalled("later", "b")])
    site.append([merged("earlier", "ann"), merged("later", "ann") | {"occurred_at": now()}])
    site.append([recalled("earlier", "c"), recalled("later", "d")])
    sweep.maintain(site.service)
    assert (items(site), items(site, "earlier")) == (["b", "d"], [])

    site.append([merged("ann", "bo") | {"occurred_at": now()}])
    assert (site.append([OLD]).erased, items(site, "bo")) == (1, ["b", "d"])


def test_an_export_carries_the_readmission(site, new_site):
    site.append([recalled("ann", "new", at=now())])
    site.cli("erase", "gone", "--yes")
    (exported := site.folder / "export.jsonl").write_text(site.cli("events", "export").stdout)
    (copy := new_site()).cli("ingest", exported)
    assert (copy.append([OLD, recalled("gone", at=now())]).erased, items(copy)) == (2, ["new"])
    assert copy.json("readmit", "ann") == site.json("readmit", "ann")


def test_what_cannot_be_readmitted_is_refused_with_the_cause(site):
    assert "never erased" in site.cli("readmit", "bo", status=1).stderr
    erasure.leave_tombstone(site.service, "user:bo")
    assert "not complete" in site.cli("readmit", "bo", status=1).stderr
    assert "in the future" in site.cli("readmit", "bo", "--since", now(hours=1), status=1).stderr
    assert site.append([recalled("bo", at=now())]).erased == 1
