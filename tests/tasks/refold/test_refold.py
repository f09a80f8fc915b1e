import pytest

from models.events.keys import slot_of
from tasks.db.errors import Problem
from tasks.operations import sampling, verification
from tasks.projection import drift, lanes
from tasks.refold import rebuild_jobs, rebuild_worker
from tests.events import created, recalled
from tests.interleaving import deliver, during_fold
from tests.trail import trails

DAMAGE = """
    UPDATE item_progress_view SET total_reviews = 99 WHERE (user_id, item_id) = ('ann', 'cat');
    DELETE FROM learning_stats_daily WHERE user_id = 'bob';
    INSERT INTO user_session_totals VALUES ('ghost', 1, 1), ('', 1, 1);
    TRUNCATE item_mapping
"""


@pytest.fixture
def calm(site):
    site.append([recalled("ann"), recalled("bob"), created()])
    site.project()
    return site.tables()


def rebuild(site, *projectors, **options):
    ids = rebuild_jobs.request(site.service, projectors, **options)
    site.project()
    return rebuild_jobs.progress(site.service.database, ids)


def test_verify_names_each_row_and_column_that_differs(site, calm):
    assert site.json("verify")["differences"] == []
    site.sql(DAMAGE)

    assert sorted(site.cli("verify", status=1).stdout.splitlines()) == [
        "5 differences",
        "item_mapping (item_id=cat): the row is missing",
        "item_progress_view (user_id=ann, item_id=cat): total_reviews is 99, should be 1",
        "learning_stats_daily (user_id=bob, date=2024-03-01): the row is missing",
        "user_session_totals (user_id=): no event explains this row",
        "user_session_totals (user_id=ghost): no event explains this row",
    ]
    [difference] = site.json("verify", "--user", "ann", status=1)["differences"]
    assert difference["columns"] == {"total_reviews": {"stored": 99, "expected": 1}}
    assert "differ" not in site.cli("status").stdout
    sampling.verify_sample(site.service, site.service.registry.projector("progress"))
    assert "progress: rows differed from the journal" in site.cli("status").stdout

    assert site.json("verify", "--repair")["repaired"] == 5
    assert site.tables() == calm
    assert "differ" not in site.cli("status").stdout


def test_verify_without_repair_needs_only_a_read_only_database(site, calm):
    site.sql(DAMAGE)
    site.sql(f"ALTER DATABASE {site.value('SELECT current_database()')} SET default_transaction_read_only = on")
    assert "5 differences" in site.cli("verify", status=1).stdout


def test_a_rebuild_mends_damage_and_writes_nothing_else(site, calm):
    site.sql(f"{DAMAGE}; DELETE FROM projection_engine.stale_users")
    ended = rebuild(site, batch_size=1)

    assert site.tables() == calm
    assert [(one["state"], one["rows_changed"]) for one in ended] == [
        ("done", 1),
        ("done", 1),
        ("done", 2),
        ("done", 1),
    ]
    site.sql("DELETE FROM projection_engine.stale_users")
    rebuild(site)
    assert site.rows("projection_engine.stale_users") == []


def test_a_rebuild_can_be_limited_to_a_user_or_to_keys_with_recent_events(site, trail):
    site.append(events := [recalled(user) for user in ("ann", "anne", "bob", "cyd", "bob")])
    site.project()
    site.sql("TRUNCATE trail")

    rebuild(site, "trail", user_id="ann")
    assert trail.applied() == trails(events[:1])
    rebuild(site, "trail", from_position=5)
    assert trail.applied() == trails([events[0], events[2], events[4]])


def test_a_cancelled_rebuild_stops(site, calm):
    site.sql(DAMAGE)
    [rebuild_id] = rebuild_jobs.request(site.service, ["progress"])
    assert "the rebuild of progress is cancelled" in site.cli("rebuild", "--cancel").stdout

    rebuild_worker.run(site.service, site.service.registry.projector("progress"), rebuild_id, 0)
    assert site.rows("item_progress_view")[0]["total_reviews"] == 99


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--from-position", 9], "head is at 0"),
        (["--parallelism", 0], "from 1 to"),
        (["--adopt"], "name them"),
        (["activity"], "live projector"),
    ],
)
def test_an_impossible_rebuild_is_refused(site, arguments, words):
    assert words in site.cli("rebuild", *arguments, status=1).stderr


def test_a_refold_that_fails_keeps_the_old_rows_and_parks_the_key(site, trail):
    site.append(events := [recalled(user) for user in ("ann", "bob", "ann")])
    site.project()
    trail.deploy(mark="new", version=2)
    trail.break_on(events[0])
    site.take_over()
    trail.exhaust_retries()

    assert site.sql("SELECT user_id, mark FROM trail ORDER BY 1") == [("ann", ""), ("bob", "new")]
    assert (trail.applied(), trail.parked()) == (trails(events), {"user:ann": 3})
    assert "cannot fold user:ann" in site.cli("verify", status=1).stdout


def test_an_older_version_stops_writing(site, trail):
    old = site.service
    trail.deploy(mark="new", version=2)
    site.take_over()
    site.append([recalled()])

    with pytest.raises(Exception, match="trail is at version 2 in the database, but this process has version 1"):
        site.project(old)
    assert trail.applied() == {}


def test_an_older_version_does_not_fold_inline(site, trail):
    trail.deploy(inline=True, strict=False).site.take_over()
    old = site.service
    trail.deploy(mark="new", version=2, inline=True, strict=False).site.take_over()

    site.service, new = old, site.service
    site.append(events := [recalled()])
    assert trail.applied() == {}

    site.project(new)
    assert trail.applied() == trails(events)


def test_a_process_with_the_previous_calendar_stops_writing(site, trail):
    old = site.service
    site.configure(DAY_STARTS_AT=4)
    site.cli("migrate", "--adopt-calendar")
    site.append([recalled()])

    with pytest.raises(Problem):
        lanes.project(old, old.registry.projector("trail"), slot_of("user:ann"))
    assert trail.applied() == {}


def test_verify_raises_no_false_alarm_while_events_flow(site, trail):
    deliver(trail, events := [recalled(user) for user in ("damaged", "healed", "moving", "waiting")])
    site.sql("UPDATE trail SET mark = 'wrong' WHERE user_id IN ('damaged', 'healed')")
    site.append([recalled("waiting")])

    def flow():
        deliver(trail, [recalled("healed"), recalled("moving"), recalled("new")])  # Each fold resets the mark.
        site.append([recalled("damaged"), recalled("healed"), recalled("waiting")])

    flowed = during_fold(trail, events[0], flow)
    report = verification.verify(site.service, ["trail"])
    flowed()

    assert [(one["ordering_key"], one["columns"]) for one in report.differences] == [
        ("user:damaged", {"mark": {"stored": "wrong", "expected": ""}})
    ]


def test_the_rotating_sample_comes_round_to_every_key(site, trail, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_EVENTS", 2)
    site.append(recalled(f"user {number}") for number in range(9))
    site.project()

    def drift_after(samples):
        for _ in range(samples):
            sampling.verify_sample(site.service, trail.projector)
        return drift.totals(site.service.database)["trail"]

    assert drift_after(4) == 0
    site.sql("UPDATE trail SET mark = 'x' WHERE user_id = 'user 8'")
    assert (drift_after(1), drift_after(3)) == (0, 1)

    site.sql("UPDATE trail SET mark = 'x' WHERE user_id IN ('user 0', 'user 4')")
    assert drift_after(8) == 3
    for user, left in (("user 1", 3), ("user 8", 2)):
        site.cli("verify", "--user", user, "--repair")
        assert drift_after(0) == left
    site.cli("verify", "--user", "user 0", status=1)
    site.sql("UPDATE trail SET mark = ''")
    assert drift_after(0) == 2 and "differed from the journal" in site.cli("status").output
    site.cli("merge", "user 0", "user 1", "--yes")
    site.project()
    site.cli("verify", "--user", "user 1")
    assert drift_after(0) == 1
    site.cli("verify")
    assert drift_after(0) == 0 and "differ" not in site.cli("status").output
