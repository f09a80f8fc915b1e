"""Erasing people who have had no event for a while, by command and by beat."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from models.events.keys import user_of
from tasks.celery_tasks import wakeups
from tasks.ingest.admission import Admission
from tasks.ingest.intake import parse
from tasks.journal import append_lock
from tasks.operations import erasure, inactivity, sweep
from tests.events import event, merged, recalled, voided
from tests.interleaving import elsewhere
from tests.readings import notes, reasons, run_task
from tests.recording import commit
from tests.tasks.operations.test_erasure import USER, traces

ERASE = ("erase", "--inactive-days", 100, "--yes")


def ago(days):
    return (datetime.now(UTC) - timedelta(days=days)).isoformat()


def ingest(site, *events, status=0):
    (file := site.folder / "events.jsonl").write_text("\n".join(map(json.dumps, events)))
    site.cli("ingest", file, status=status)


def search(site):
    return inactivity.Search(site.service, inactivity.cutoff(site.service, 100))


def items(site):
    site.project()
    return [(row["user_id"], row["item_id"]) for row in site.rows("item_progress_view")]


def test_the_count_comes_first_and_the_erased_come_back_without_their_old_events(site):
    ingest(site, *(old := [recalled(USER), recalled("guest"), merged("guest", USER)]), recalled("bo", at=ago(99)))
    site.project()
    assert "1 user had no event since" in site.cli(*ERASE[:-1], input="n\n", status=1).stderr
    assert items(site) == [(USER, "cat"), ("bo", "cat")]

    assert site.json(*ERASE) == {"people": 1, "resumed": 0, "events": 4, "rows": 4, "dead_letters": 0, "rejected": 0}

    assert traces(site) == set()
    assert site.json("actions")[0]["details"] == {"inactive_days": 100, "people": 1}
    assert site.cli(*ERASE).stdout == "nobody to erase\n"
    receipt = site.append([*old, recalled(USER, "sent late", at=ago(50))])
    assert (receipt.erased, items(site)) == (3, [(USER, "sent late"), ("bo", "cat")])
    site.cli("verify")


@pytest.mark.parametrize("archived", [False, True])
def test_who_counts_as_active(site, archived):
    ingest(
        site,
        recalled("newest first", at=ago(1)),
        *(recalled(user) for user in ("newest first", "host", "guest", "stray", "inbox", "invalid", "moved", "old")),
        recalled("old", quality=9),
        status=None,
    )
    site.append([recalled("wrong clock"), merged("guest", "host") | {"occurred_at": ago(1)}])
    site.append([event("Viewed", ago(1), metadata={"user_id": "stray"}), recalled("invalid", quality=9, at=ago(1))])
    site.append([recalled("declared") | {"projections_history": True}, event("Viewed", item_id="cat")])
    commit(site, recalled("inbox", at=ago(1)))
    nothing = parse(site.service, [])
    with site.service.database.transaction() as tx:
        Admission(site.service, nothing).refold(tx, append_lock.lock(site.service, tx), ["user:moved"])
    if archived:
        site.cli("archive", "--days", 0)

    assert list(map(user_of, search(site).all())) == ["declared", "moved", "old"]
    asked = site.cli(*ERASE[:-1], input="n\n", status=1).stderr
    assert "not counted: 1 user whose old events arrived since then" in asked
    assert site.json(*ERASE, "--trust-clocks")["people"] == 4


def test_an_event_under_another_key_or_a_conflict_shows_that_its_user_is_active(site, monkeypatch):
    def ordered(user, days=0):
        return event("Ordered", ago(days), order_id=f"of-{user}", buyer=user)

    def arrive():
        site.append([ordered("last moment")])
        commit(site, ordered("inbox"))

    (module := site.folder / f"orders_{site.folder.name}.py").write_text(
        "import msgspec\n"
        "from models import Event, Id\n"
        "class Ordered(Event, frozen=True):\n"
        "    keyed_by = 'order_id'\n"
        "    order_id: Id\n"
        "    user_id: Id = msgspec.field(name='buyer')\n"
    )
    site.load(module)
    users, first = ("archived", "buyer", "inbox", "last moment", "old"), recalled("conflict")
    ingest(site, first, *map(recalled, users), ordered("old", 101), ordered("archived", 99))
    site.project()
    site.cli("archive", "--days", 0)
    site.append([ordered("buyer"), first | {"occurred_at": ago(0)}])
    people, check = search(site).all(), inactivity.Search._check
    assert list(map(user_of, people)) == ["inbox", "last moment", "old"]
    monkeypatch.setattr(inactivity.Search, "_check", lambda *given: (check(*given), elsewhere(arrive))[0])
    assert search(site).leave_tombstones(people) == ["user:old"]


def test_a_person_whose_events_cannot_be_read_is_spared(site):
    ingest(site, recalled("ann"))
    site.cli("archive", "--days", 0)
    site.sql("UPDATE projection_engine.segments SET data = 'lost'")
    done = site.cli(*ERASE)
    assert "1 user with events that cannot be read" in done.stderr and done.stdout == "nobody to erase\n"


def test_whoever_becomes_active_just_before_the_lock_is_spared(site, monkeypatch):
    ingest(site, *map(recalled, ("event", "host", "inbox", "old", "stray")))
    found, check = search(site), inactivity.Search._check

    def arrive():
        site.append([recalled("event", at=ago(0)), event("Viewed", ago(0), metadata={"user_id": "stray"})])
        site.append([merged("guest", "host") | {"occurred_at": ago(0)}])
        commit(site, recalled("inbox", at=ago(0)))

    people = found.all()
    monkeypatch.setattr(inactivity.Search, "_check", lambda *given: (check(*given), elsewhere(arrive))[0])
    assert (len(people), found.leave_tombstones(people)) == (5, ["user:old"])


def test_events_that_arrive_during_the_erasure_are_held_and_then_appended_in_order(site):
    ingest(site, old := recalled(USER), recalled("banned"))
    site.append([recalled("guest", "of the guest", at=ago(1))])
    site.project()
    search(site).leave_tombstones([f"user:{USER}", "user:banned"])
    new = [recalled(USER, "first", at=ago(0)), merged("guest", USER) | {"occurred_at": ago(0)}]

    receipt = site.append([old, *new, recalled("banned", at=ago(0))])

    assert (receipt.erased, ["will be appended" in one.reason for one in receipt.rejections]) == (1, [True] * 3)
    site.cli("erase", "banned", "--yes")
    site.sql("UPDATE projection_engine.rejected SET rejected_at = now() - interval '1 year'")
    sweep.prune(site.service)
    sweep.maintain(site.service)  # The cache still holds the erasure up.
    assert "2 messages held" in reasons(site.service, "came back")[0]
    site.clear_the_cache()
    erasure.finish_all(site.service)
    assert site.append([later := recalled(USER, "second", at=ago(0))]).rejections
    sweep.maintain(site.service)

    assert items(site) == [(USER, "first"), (USER, "of the guest"), (USER, "second")]
    stored = site.sql("SELECT event_id FROM projection_engine.journal WHERE event_id LIKE 'e%' ORDER BY position")
    assert stored[-1] == (later["event_id"],)
    assert (site.json("rejected", "list"), site.append([recalled("banned", at=ago(0))]).erased) == ([], 1)
    site.cli("verify")


def test_a_held_event_is_appended_although_it_was_redacted_meanwhile(site):
    ingest(site, recalled(USER))
    search(site).leave_tombstones([f"user:{USER}"])
    site.append([held := recalled(USER, "held", at=ago(0), api_key="hunter2")])
    site.cli("events", "redact", held["event_id"], "--field", "api_key", "--yes")
    site.cli(*ERASE)
    assert (items(site), site.json("rejected", "list")) == ([(USER, "held")], [])
    assert "hunter2" not in site.cli("export", USER).stdout


def test_a_request_of_an_id_that_came_back_on_its_own_does_not_ban_its_former_host(site):
    ingest(site, recalled(USER), merged("guest", USER))
    site.cli(*ERASE)
    ingest(site, recalled(USER, at=ago(99)))
    replace(search(site), cutoff=inactivity.cutoff(site.service, 50)).leave_tombstones([f"user:{USER}"])
    site.cli("erase", "guest", "--yes")
    assert [site.append([recalled(user, at=ago(0))]).erased for user in (USER, "guest")] == [0, 1]


def test_no_merge_into_an_inactive_person_erases_an_active_one_here_or_in_a_copy(site, new_site):
    first, second = merged("bo", "cy"), merged("bo", USER) | {"occurred_at": "2024-03-02T00:00:00Z"}
    ingest(site, recalled(USER), first, second, recalled("bo", at=ago(1)), recalled("di", at=ago(1)))
    site.cli(*ERASE)
    site.append([voided(first), second])
    (exported := site.folder / "export.jsonl").write_text(site.cli("events", "export").stdout)
    (copy := new_site()).cli("ingest", exported)

    for one in (site, copy):
        one.append([merged("di", USER)])
        sweep.maintain(one.service)
        assert (items(one), traces(one), one.json("dlq", "list")) == ([("bo", "cat"), ("di", "cat")], set(), [])
    site.cli("verify")


def test_beat_goes_through_the_users_in_slices_and_waits_for_an_import_to_settle(site, monkeypatch):
    def maintain(times):
        for _ in range(times):
            site.clear_the_cache()
            sweep.maintain(site.service)
        return [user for user, _ in items(site)]

    monkeypatch.setattr(inactivity, "_PAGE", 2)
    ingest(site, recalled("a", at=ago(1)), *map(recalled, "bcd"), recalled("e", at=ago(1)), recalled("f"))
    assert maintain(1) == [*"abcdef"]
    site.configure(ERASE_INACTIVE_AFTER_DAYS=100, TIMING__TASK_SLICE=0)
    assert notes(site.service, "inactive people has not begun")
    assert maintain(4) == [*"abcdef"]
    site.sql("UPDATE projection_engine.imports SET imported_at = now() - interval '25 hours'")
    assert maintain(1) == [*"abcdef"]

    site.sql("UPDATE projection_engine.retention SET due_at = now()")

    assert (maintain(1), maintain(3)) == ([*"acdef"], [*"ae"])
    assert {(one["who"], one["action"]) for one in site.json("actions")} == {("beat", "erase")}
    assert site.append([recalled("b", at=ago(0))]).accepted == 1


def test_health_and_status_say_when_beat_s_search_fails(site):
    site.configure(ERASE_INACTIVE_AFTER_DAYS=100)
    site.sql("ALTER TABLE projection_engine.imports RENAME TO lost")
    run_task(site.service, wakeups.maintain)
    assert notes(site.service, "projection_engine.imports")
    site.sql("UPDATE projection_engine.retention SET due_at = now() - interval '1 hour'")
    assert reasons(site.service, "inactive people is 3,6")
    assert "overdue" in site.cli("status").stdout

    sweep.maintain(site.connect(ERASE_INACTIVE_AFTER_DAYS="0"))
    assert reasons(site.service, "inactive") == []


def test_a_worker_without_the_setting_erases_nobody_and_does_not_restart_the_search(site, monkeypatch):
    monkeypatch.setattr(inactivity, "_PAGE", 2)
    ingest(site, *(recalled(user, at=ago(1)) for user in "abcd"), recalled("e"))
    site.sql("UPDATE projection_engine.imports SET imported_at = now() - interval '25 hours'")
    without, having = site.service, site.connect(ERASE_INACTIVE_AFTER_DAYS="100", TIMING__TASK_SLICE="0")
    for service in (having, without) * 5:
        site.clear_the_cache()
        sweep.maintain(service)
    assert [user for user, _ in items(site)] == [*"abcd"]

    site.sql("UPDATE projection_engine.retention SET days = 0.5, due_at = now() - interval '1 hour'")
    sweep.maintain(without)
    assert len(items(site)) == 4
    assert "ERASE_INACTIVE_AFTER_DAYS" in reasons(without, "inactive people is 3,6")[0]


def test_a_senseless_number_of_days_is_refused(site):
    for days in ("0", "-1", "nan", "1e99"):
        assert "above 0" in site.cli("erase", "--inactive-days", days, "--yes", status=1).stderr


def test_a_request_during_the_erasure_bans_all_the_person_s_ids(site):
    ingest(site, recalled(USER), merged("guest", USER))
    search(site).leave_tombstones([f"user:{USER}"])
    site.cli("erase", "guest", "--yes")
    assert (traces(site), site.append([recalled(user, at=ago(0)) for user in (USER, "guest")]).erased) == (set(), 2)
