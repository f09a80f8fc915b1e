"""Committed entries reach the journal once, in order, and whatever holds them up is shown."""

import json
import os
import signal
from dataclasses import replace
from datetime import timedelta

import pytest

from models import reader
from projections_client import record
from tasks.db.errors import Problem
from tasks.inbox import entries
from tasks.inbox.moving import Mover
from tasks.inbox.polling import Poller
from tasks.operations import sweep
from tests import readings
from tests.events import event, merged, recalled
from tests.interleaving import locking
from tests.recording import LEFT, commit, journal, move, transaction
from tests.site import ROOT, runner_of, until
from tests.workers.http.serving import answer, bearing, serving


@reader
def several(data, attributes):
    return json.loads(data).get("events")


def claim(user, handle="neko"):
    return event("HandleClaimed", user_id=user, handle=handle)


@pytest.fixture
def handles(site):
    """A strict projector, and the reader above."""
    site.load(ROOT / "examples/handles.py", __name__)
    return site


def test_an_open_transaction_holds_nobody_up_and_its_commit_is_not_passed_over(site, monkeypatch):
    monkeypatch.setattr(entries, "PAGE", 2)
    mover = move(site)
    with transaction(site) as slowest:
        with transaction(site) as slow:
            first, second = ([record(app, recalled()) for _ in range(3)] for app in (slowest, slow))
            mover.move_all()
            quick = commit(site, *(recalled() for _ in range(5)))
            mover.move_all()
            assert journal(site) == quick
        mover.move_all()
        assert journal(site) == quick + second
    mover.move_all()
    assert (journal(site), site.value(LEFT)) == (quick + second + first, 0)


def test_the_time_before_the_commit_is_no_lag_and_the_time_without_a_worker_is(site):
    def lag_of_an_old_event(mover):
        commit(site, recalled())
        site.sql("UPDATE projection_engine.inbox SET recorded_at = now() - interval '1 hour'")
        mover.move_all()
        return site.value("SELECT now() - received_at FROM projection_engine.journal ORDER BY position DESC LIMIT 1")

    assert lag_of_an_old_event(mover := Mover(site.service)) > timedelta(minutes=30) > lag_of_an_old_event(mover)


def test_after_a_failover_the_numbers_of_entries_and_transactions_may_be_used_again(handles):
    handles.cli("pause", "handles")
    commit(handles, claim("ann"))
    mover = move(handles)
    handles.sql("TRUNCATE projection_engine.inbox RESTART IDENTITY")  # The standby never had it.
    ids = commit(handles, recalled("bo"), recalled("bo"))
    handles.sql("UPDATE projection_engine.inbox SET xid = 3")
    ids += commit(handles, recalled("bo"))
    mover.cursor = replace(mover.cursor, server_start=handles.value("SELECT now()"))
    mover.move_all()
    assert (journal(handles), mover.waiting) == (ids, None)


def test_a_page_is_bounded_in_bytes(site):
    site.sql("INSERT INTO projection_engine.inbox (event) SELECT repeat('x', 9000000) FROM generate_series(1, 3)")
    page, cursor = entries.read(site.service.database, entries.Cursor())
    assert ([one.index for one in page], cursor.unread) == ([1, 2], 3)


def test_an_entry_goes_in_the_transaction_that_stores_its_last_event(handles):
    handles.configure(TIMING__APPEND_SLICE=0)
    sent = [recalled() for _ in range(4)]
    commit(handles, sent[0], {"events": []}, {"events": sent[1:3]}, sent[3])
    handles.sql(f"ALTER TABLE projection_engine.journal ADD CONSTRAINT no CHECK (event_id <> '{sent[2]['event_id']}')")
    with pytest.raises(Exception, match='constraint "no"'):
        (mover := Mover(handles.service)).move()
    assert (len(journal(handles)), handles.sql("SELECT id FROM projection_engine.inbox")) == (2, [(3,), (4,)])
    handles.sql("ALTER TABLE projection_engine.journal DROP CONSTRAINT no")
    mover.move_all()
    assert (journal(handles), handles.value(LEFT)) == ([one["event_id"] for one in sent], 0)


def test_a_key_waits_for_a_strict_projector_in_order_and_a_second_mover_repeats_no_verdict(handles):
    handles.append([claim("cy")])
    handles.cli("pause", "handles")
    _, behind, free = commit(handles, claim("ann"), recalled("ann"), recalled("bo"))
    first, second = move(handles), move(handles)
    later, last = commit(handles, recalled("ann"), claim("cy", "inu"))
    first.move_all()
    assert (journal(handles)[1:], handles.value(LEFT)) == ([free], 4)
    handles.cli("resume", "handles")
    until(lambda: not first.move() and not first.waiting)
    until(lambda: not second.move() and not second.waiting)  # By now the handle that ann was refused is free.
    assert (journal(handles)[1:], handles.value(LEFT)) == ([free, behind, later, last], 0)
    assert handles.sql("SELECT user_id, handle FROM user_handles") == [("cy", "inu")]


def test_a_full_line_takes_no_more_entries_and_passes_over_none(handles, monkeypatch):
    monkeypatch.setattr("tasks.ingest.waiting.MAX_EVENTS", 1)
    handles.configure(TIMING__WAITING_RETRY=0.001)
    handles.cli("pause", "handles")
    ids, mover = commit(handles, claim("ann")), move(handles)
    ids += commit(handles, recalled("bo"))
    assert (mover.move(), mover.move(), journal(handles)) == (False, False, [])
    handles.cli("resume", "handles")
    until(lambda: not mover.move() and not mover.waiting)
    assert journal(handles) == ids


def test_what_holds_the_inbox_up_shows_in_health_status_and_waits(handles, caplog):
    handles.configure(TIMING__COMMAND_GIVE_UP=0.1, TIMING__WAITING_RETRY=0.001, TIMING__DATABASE__BRIEF_LOCK_WAIT=0.05)
    service, [event_id] = handles.service, commit(handles, claim("ann"))
    assert readings.reasons(service, "the inbox") == []
    handles.sql("UPDATE projection_engine.inbox SET recorded_at = now() - interval '1 hour'")
    [reason] = readings.reasons(service, "the inbox")
    assert (
        reason.startswith("the inbox holds 1 event, the oldest recorded 3,60")
        and reason in handles.cli("status").stdout
    )
    assert "the inbox is held up: no worker serves a projector" in handles.cli("wait", status=1).output

    def status_after_a_poll():
        poller.renew(with_redis=True)
        poller.due_at = 0
        poller.poll_if_due()
        poller.renew(with_redis=True)
        return handles.cli("status").stdout

    poller = Poller(service, "a worker")
    service.heartbeats.announce_queues(service.registry.queues)
    handles.cli("pause", "handles")
    held = "the inbox is held up: events must wait, the first because handles must check it"
    assert "must wait" in status_after_a_poll()
    commit(handles, claim("cy", "inu"))
    shown = status_after_a_poll()
    assert caplog.text.count("will be tried again") == 1 and held in shown
    (file := handles.folder / "other.json").write_text(json.dumps(event("Unrelated", user_id="bo")))
    assert "caught up" in handles.cli("ingest", file, "--wait").stdout
    with serving(handles) as api:
        asked = {"event_id": event_id, "timeout": 0}
        assert held in answer(api.get("/api/wait", params=asked), 409)["detail"]
        to_a_user = answer(api.get("/api/wait", params=asked, headers=bearing("read", user_id="ann")), 409)["detail"]
        assert "the inbox is held up" in to_a_user and "must check" not in to_a_user
    handles.cli("resume", "handles")
    handles.sql("ALTER TABLE projection_engine.journal RENAME TO away")
    poller.due_at = 0
    poller.poll_if_due()
    handles.sql("ALTER TABLE projection_engine.away RENAME TO journal")
    poller.renew(with_redis=True)
    assert "projection_engine.journal" in handles.cli("status").stdout.partition("the inbox is held up")[2]
    assert "inbox" not in status_after_a_poll()


def test_a_lock_on_the_inbox_does_not_keep_the_runner(site):
    site.configure(TIMING__DATABASE__BRIEF_LOCK_WAIT=0.05)
    with locking(site, "LOCK projection_engine.inbox"), pytest.raises(Problem, match="lock"):
        move(site)


def test_an_erasure_takes_the_user_s_entries_and_later_ones_are_dropped(handles):
    handles.cli("pause", "handles")
    versions = [recalled(user, aggregate_id="deck", aggregate_version=at) for at, user in enumerate(["ann", "bo"], 1)]
    *_, kept = commit(handles, claim("ann"), recalled("ann", quality=9), *versions)
    with transaction(handles) as slow:
        record(slow, recalled("ann"))
        assert handles.json("erase", "ann", "--yes") == {"events": 3, "rows": 0, "dead_letters": 0, "rejected": 0}
        assert handles.value(LEFT) == 1
    move(handles)
    assert (journal(handles), handles.rows("event_gaps_view"), handles.json("rejected", "list")) == ([kept], [], [])


def test_a_person_s_export_has_their_entries_and_nobody_else_s(handles, monkeypatch):
    monkeypatch.setattr(entries, "PAGE", 2)
    own = [recalled("ann"), recalled("ann", quality=9)]
    commit(handles, recalled("bo"), *own, {"events": [recalled("ann"), recalled("bo")]}, merged("guest", "ann"))
    *shown, upload, merge = (one["event"] for one in json.loads(handles.cli("export", "ann").stdout)["inbox"])
    assert [*map(json.loads, shown)] == own and upload == merge == "(withheld, because it also names someone else)"


def test_an_entry_that_also_concerns_someone_else_keeps_the_erasure_pending(handles):
    handles.append([recalled("guest")])
    commit(handles, {"events": [recalled("ann"), theirs := recalled("bo")]}, merged("guest", "ann"))
    [cause] = (result := handles.json("erase", "ann", "--yes", status=1))["pending"]
    assert "the inbox has yet to move" in cause and "warnings" not in result
    move(handles)
    sweep.maintain(handles.service)  # The merge has begun the guest's erasure.
    assert "pending" not in handles.json("erase", "ann", "--yes")
    assert theirs["event_id"] in journal(handles)
    assert handles.sql("SELECT ordering_key FROM projection_engine.journal WHERE event_type = 'ItemRecalled'") == [
        ("user:bo",)
    ]


@pytest.mark.slow
def test_a_worker_alone_moves_entries_and_replaces_a_runner_that_is_killed(site):
    worker = site.worker(concurrency=1)
    with serving(site) as api:
        for count in (1, 2):
            [event_id] = commit(site, recalled())
            answer(api.get("/api/wait", params={"event_id": event_id, "timeout": 30}))
            assert site.value("SELECT total_reviews FROM item_progress_view") == count
            os.kill(runner_of(worker).pid, signal.SIGKILL)
    commit(site, recalled())
    site.cli("wait")
    assert site.value("SELECT total_reviews FROM item_progress_view") == 3
