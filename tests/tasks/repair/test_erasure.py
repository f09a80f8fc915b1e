import json

from tasks.cache import invalidation
from tasks.celery_tasks import wakeups
from tasks.journal import tombstones
from tasks.repair import erasure, sweep
from tests.events import recalled, started
from tests.interleaving import deliver, during_fold
from tests.readings import notes, reasons, run_task, scrape

USER = "ann-7f3a"


def traces(site):
    """Every table that holds the user's id, in any column."""
    tables = site.sql("SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname !~ '^(pg_|information)'")
    asked = "SELECT EXISTS (SELECT FROM {} one WHERE strpos(one::text, %s) > 0 OR strpos(one::text, %s) > 0)"
    return {table for (table,) in tables if site.value(asked.format(table), [USER, USER.encode().hex()])}


def populate(site, trail):
    events = [recalled(user, aggregate_id=user, aggregate_version=n) for n in (1, 2) for user in (USER, "bob")]
    trail.deploy(time_order=True)
    site.append(events[:2])
    site.project()
    trail.break_on(events[2])
    broken = json.dumps(started(USER))[:-9].encode()
    site.append([*events[2:], started(USER), events[0] | {"recall_quality": 1}, broken, b"of nobody"])
    trail.exhaust_retries()
    return events


def test_erase_leaves_no_trace_and_touches_nobody_else(site, trail):
    populate(site, trail)
    others = {name: [row for row in rows if row["user_id"] != USER] for name, rows in site.tables().items()}
    site.service.cache.mset({f"user_progress:{USER}": 1, f"due_items:{USER}:1": 1})
    assert len(traces(site)) > 10

    site.cli("erase", USER, input="n\n", status=1)
    assert site.rows("user_progress_view", user_id=USER)
    removed = site.json("erase", USER, "--yes")
    invalidation.invalidate(site.service)
    invalidation.scan(site.service)

    assert removed == {"events": 3, "rows": 7, "dead_letters": 2, "rejected": 1}
    assert (traces(site), site.tables()) == (set(), others)
    assert site.service.cache.keys(f"*{USER}*") == []
    assert len(site.json("rejected", "list")) == 1
    site.cli("verify")


def test_later_and_redelivered_messages_are_dropped_and_open_no_gap(site, trail):
    events = populate(site, trail)
    site.cli("erase", USER, "--yes")

    later = recalled(USER, aggregate_id=USER, aggregate_version=9)
    receipt = site.append([*events, later, recalled(USER, quality=9)])
    site.project()

    assert (receipt.erased, receipt.duplicate, receipt.accepted, receipt.rejections) == (4, 2, 0, [])
    assert (traces(site) - {"projection_engine.stale_users"}, site.rows("event_gaps_view")) == (set(), [])


def test_an_erasure_cut_short_is_finished_by_beat_even_for_a_projector_that_is_gone(site, trail):
    populate(site, trail)
    erasure.leave_tombstone(site.service, f"user:{USER}")

    sweep.maintain(site.connect(PROJECTOR_MODULES=""))

    assert traces(site) == {"projection_engine.stale_users"}


def test_a_user_s_gaps_go_with_them(site):
    site.append([recalled(user, aggregate_id=f"{user}-cat", aggregate_version=3) for user in ("ann", "bo")])
    site.cli("erase", "ann", "--yes")
    assert [gap["aggregate_id"] for gap in site.rows("event_gaps_view")] == ["bo-cat"]


def test_an_erasure_opens_and_closes_no_gap_in_an_aggregate_that_others_share(site):
    def gaps_after(*sent):
        site.append([recalled(user, aggregate_id="class", aggregate_version=version) for user, version in sent])
        return [(gap["missing_from"], gap["missing_to"]) for gap in site.rows("event_gaps_view")]

    assert gaps_after(("ann", 1), ("bo", 3), ("ann", 6)) == [(2, 2), (4, 5)]
    site.cli("erase", "ann", "--yes")
    assert gaps_after() == [(2, 2), (4, 5)]
    assert gaps_after(("ann", 4), ("ann", 8)) == [(2, 2), (5, 5), (7, 7)]
    site.cli("erase", "bo", "--yes")
    assert gaps_after(("bo", 10)) == []
    assert gaps_after(("cy", 5)) == [(2, 2), (7, 7), (9, 9)]


def test_an_erasure_waits_for_a_lane_that_has_already_read_the_user_s_events(site, trail):
    erased = during_fold(trail, event := recalled(USER), lambda: erasure.erase(site.service, f"user:{USER}"))
    deliver(trail, [event])

    assert erased()["events"] == 1
    assert traces(site) == {"projection_engine.stale_users"}


def test_an_erasure_that_fails_holds_up_no_other_and_health_says_why_without_the_id(site):
    site.append([recalled(USER), recalled("bob")])
    site.project()
    site.sql("CREATE TABLE badges (user_id text REFERENCES user_item_totals); INSERT INTO badges VALUES (%s)", [USER])
    refused = site.cli("erase", USER, "--yes", status=1).stderr
    assert "badges" in refused and "the workers will finish" in refused
    erasure.leave_tombstone(site.service, "user:bob")
    assert scrape(site.service)["unfinished_erasures",] == 2

    run_task(site.service, wakeups.maintain)

    assert tombstones.unfinished(site.service.database) == [f"user:{USER}"]
    [note] = notes(site.service, "erasure")
    assert "badges" in note and USER not in note
    assert reasons(site.service, "erasure") == []
    site.sql("UPDATE projection_engine.tombstones SET started_at = now() - interval '1 hour'")
    site.cli("erase", USER, "--yes", status=1)
    assert "with 1 waiting for up to 3,6" in reasons(site.service, "erasure")[0]

    site.sql("DROP TABLE badges")
    run_task(site.service, wakeups.maintain)
    assert reasons(site.service, "erasure") == notes(site.service, "erasure") == []
    assert (traces(site), scrape(site.service)["unfinished_erasures",]) == ({"projection_engine.stale_users"}, 0)


def test_erasing_an_id_that_was_never_seen_says_so_and_asks(site):
    site.append([recalled("ann"), recalled("rex", quality=9)])
    for known in ("ann", "rex"):
        assert "never" not in site.cli("erase", known, input="n\n", status=1).stderr

    assert "has never seen" in site.cli("erase", "anne", input="n\n", status=1).stderr
    assert site.append([recalled("anne")]).accepted == 1

    assert "has never seen" in site.cli("erase", "bo", "--yes").stdout
    assert "has never seen" in site.json("erase", "cy", "--yes")["warnings"][0]
    assert "erased before" in erasure.erase(site.service, "user:cy")["warnings"][0]
    assert site.append([recalled("bo"), recalled("cy")]).erased == 2


def test_a_rebuild_of_an_erased_user_starts_nothing_and_says_why(site):
    site.append([recalled("ann")])
    site.cli("erase", "ann", "--yes")
    assert "was erased" in site.cli("rebuild", "--user", "ann").output
    assert "there is no projector 'stat'" in site.cli("rebuild", "stat", "--user", "ann", status=1).output
    assert site.rows("projection_engine.rebuilds") == []
