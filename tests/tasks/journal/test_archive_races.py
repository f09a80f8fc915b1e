"""What happens between the two statements of a reader that looks in the journal's table and in the archive."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from models.events.envelope import EPOCH
from models.events.keys import lane_of, slot_of
from models.projection.projector import Projector
from tasks.journal import archive, entries
from tasks.operations import archiving, erasure, reread
from tasks.projection import lanes
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_fixtures import flush, switch_on
from tests.events import created, event, merged, recalled
from tests.interleaving import WAITING_FOR_A_LOCK
from tests.site import until


def once_before(monkeypatch, name, action):
    real, waiting = getattr(archive, name), [action]
    monkeypatch.setattr(archive, name, lambda *args, **more: (waiting and waiting.pop()(), real(*args, **more))[1])
    return waiting


def test_a_lane_leaves_a_segment_that_a_merge_has_just_moved(site, monkeypatch):
    new = next(user for user in "bcdefghij" if lane_of(f"user:{user}", 2) != lane_of("user:a", 2))
    site.append(recalled("a") for _ in range(5))
    archiving.archive(site.service, 0)
    other, progress = site.connect(), site.service.registry.projector("progress")

    def merge():
        site.append([merged("a", new)])
        lanes.step(other, progress, lane_of(f"user:{new}", 2))

    waiting = once_before(monkeypatch, "read", merge)
    lanes.step(site.connect(), progress, lane_of("user:a", 2))
    site.project()
    assert not waiting and site.value("SELECT sum(total_reviews) FROM user_item_totals") == 5


@pytest.mark.parametrize("eraser", ["is alike", "lacks the projector", "has a new projector"])
def test_a_lane_gets_the_events_that_an_erasure_unpacks_meanwhile(site, monkeypatch, eraser):
    site.cli("pause", "catalog")
    site.append([created("cat"), event("Viewed", item_id="cat", metadata={"userId": "ann"})])
    site.cli("resume", "catalog")
    archiving.archive(site.service, 0)
    other, onlooker, erasing = site.connect(), site.connect().database, []
    if eraser == "lacks the projector":
        del other.registry.projectors["catalog"]
    elif eraser == "has a new projector":
        other.registry.projectors["new"] = Projector("new")

    def erase():
        erasing.append(pool.submit(erasure.erase, other, "user:ann"))
        until(lambda: erasing[0].done() or onlooker.value(WAITING_FOR_A_LOCK))

    with ThreadPoolExecutor(1) as pool:
        once_before(monkeypatch, "between", erase)
        lanes.step(site.connect(), site.service.registry.projector("catalog"), slot_of("item:cat"))
    site.project()
    assert erasing[0].result()["events"] == 1
    assert site.sql("SELECT item_id FROM item_mapping") == [("cat",)]


@pytest.fixture
def misread(site):
    """User x has events that a reread will change, around five of another user."""
    first, last = (recalled("x") | {"event_type": "acme.ItemRecalled"} for _ in range(2))
    site.append([first, *(recalled("bystander") for _ in range(5)), last])
    archiving.archive(site.service, 0)
    site.configure(EVENT_TYPE_PREFIXES="acme.")
    other = site.connect()
    return lambda: reread.reread(other, apply=True)


def test_a_reread_unpacks_only_its_own_segments_and_a_list_meanwhile_is_whole(site, misread, monkeypatch):
    waiting = once_before(monkeypatch, "between", misread)
    assert len(site.json("events", "list")) == 7 and not waiting
    assert site.sql("SELECT ordering_key FROM projection_engine.segments") == [("user:bystander",)]


def test_bigquery_gets_the_events_that_a_reread_unpacks_meanwhile(site, misread, monkeypatch):
    with BigQueryDouble() as bigquery:
        switch_on(site, bigquery).cli("bq", "backfill", "journal")
        waiting = once_before(monkeypatch, "between", misread)
        flush(site)
        assert not waiting and len({row["event_id"] for row in bigquery.rows["events"]}) == 7


def test_live_projectors_read_archived_events(site, misread):
    found, reached = entries.received_since(site.service.database, ["ItemRecalled"], 2, 7, EPOCH)
    assert ([entry.position for entry, _ in found], reached) == ([3, 4, 5, 6], 7)
