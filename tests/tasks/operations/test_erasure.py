import json

import pytest

from models.events.keys import digest_of
from models.events.message import Message
from tasks.celery_tasks import commands, wakeups
from tasks.ingest import intake
from tasks.journal import tombstones
from tasks.operations import erasure, sampling, sweep
from tasks.refold import rebuild_jobs
from tests.events import created, event, merged, recalled, started, voided
from tests.interleaving import deliver, during_fold
from tests.readings import notes, reasons, run_task, scrape
from tests.trail import trails
from workers.fleet.broker import Broker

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
    assert (traces(site), site.rows("event_gaps_view")) == (set(), [])


def test_an_erasure_cut_short_is_finished_by_beat_even_for_a_projector_that_is_gone(site, trail):
    populate(site, trail)
    erasure.leave_tombstone(site.service, f"user:{USER}")

    sweep.maintain(without := site.connect(PROJECTOR_MODULES=""))
    assert notes(site.service, "erasure") == ["1 erasure not complete: the cache's keys are not deleted yet"]
    site.clear_the_cache()
    sweep.maintain(without)

    assert traces(site) == set()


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
    assert traces(site) == set()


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
    [note] = notes(site.service, "could not be finished")
    assert "badges" in note and USER not in note
    assert reasons(site.service, "erasure") == []
    site.sql("UPDATE projection_engine.tombstones SET started_at = now() - interval '1 hour'")
    site.cli("erase", USER, "--yes", status=1)
    assert "with 1 waiting for up to 3,6" in reasons(site.service, "erasure")[0]

    site.sql("DROP TABLE badges")
    run_task(site.service, wakeups.maintain)
    site.clear_the_cache()
    run_task(site.service, wakeups.maintain)
    assert reasons(site.service, "erasure") == notes(site.service, "erasure") == []
    assert (traces(site), scrape(site.service)["unfinished_erasures",]) == (set(), 0)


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


def test_a_trigger_that_keeps_the_rows_is_no_success(site):
    site.append([recalled(USER)])
    site.project()
    site.sql("""
        CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER keep BEFORE DELETE ON user_item_totals FOR EACH ROW EXECUTE FUNCTION keep()
    """)
    assert "user_item_totals keeps the rows" in site.cli("erase", USER, "--yes", status=1).stderr


def test_no_log_line_names_a_user_whose_fold_failed_or_whose_rows_drifted(site, trail, caplog):
    populate(site, trail)
    site.sql("UPDATE user_item_totals SET total_reviews = 99 WHERE user_id = %s", [USER])
    sampling.verify_sample(site.service, site.service.registry.projector("progress"))
    assert "dlq show" in caplog.text and "differs from the journal" in caplog.text
    assert USER not in caplog.text


@pytest.fixture
def renaming(site):
    """A module that is not loaded yet, whose types do not send their user as `user_id`."""
    (module := site.folder / f"renamed_{site.folder.name}.py").write_text(
        "import msgspec\n"
        "from models import Event, Id\n"
        "class Enrolled(Event, frozen=True):\n"
        "    user_id: Id = msgspec.field(name='learner')\n"
        "    seats: int\n"
        "class Paid(Event, frozen=True):\n"
        "    user_id: Id\n"
        "    seats: int\n"
        "    @staticmethod\n"
        "    def upcast(fields): return {'user_id': fields.get('payer')} | fields\n"
    )
    return module


def send(site, *messages):
    """Each is its data, and its attributes."""
    encoded = ((data if isinstance(data, bytes) else json.dumps(data).encode(), own) for data, own in messages)
    return intake.append(site.service, [Message(*one) for one in encoded])


def unkeyed(user):
    """Valid events of undeclared types, which no `user_id` keys."""
    return [
        (event("Viewed", metadata={"userId": user}, aggregate_id=f"page-{user}", aggregate_version=2), None),
        (event("Viewed", item_id="cat"), {"user_id": user}),
        (event("Viewed", learner=user), None),
        (event("Enrolled", learner=user, seats=1), None),
    ]


def invalid(user):
    return [
        (event("Viewed", at="never", metadata={"user_id": user}), None),
        (b"\x08\x01 " + str(len(user)).encode(), {"userId": user}),
        (event("Enrolled", at="never", learner=user), None),
        (json.dumps(event("Enrolled", learner=user)).encode()[:-1], None),
        (event("Paid", at="never", payer=user), None),
    ]


@pytest.mark.parametrize("archived", [False, True])
def test_messages_that_name_the_user_in_metadata_an_attribute_or_a_renamed_field_go_too(site, renaming, archived):
    own, others = unkeyed(USER), [*unkeyed("bo"), *unkeyed(f"x-{USER[:-1]}")]
    conflict = own[0][0] | {"page": 2}, None
    void = event("projections.Voided", ordering_key="item:cat", voided_event_id=own[1][0]["event_id"]), None
    send(site, *own, conflict, void, *invalid(USER), *others, *invalid("bo"), (created(), None))
    site.sql("UPDATE projection_engine.rejected SET user_ids = '{}'")  # As a release has them.
    site.load(renaming)
    if archived:
        site.cli("archive", "--days", 0)

    removed = site.json("erase", USER, "--yes")
    again = send(site, *own, *invalid(USER))

    assert (removed, again.erased) == ({"events": 5, "rows": 0, "dead_letters": 1, "rejected": 5}, 9)
    assert traces(site) == set()
    assert (len(site.json("events", "list")), len(site.json("rejected", "list"))) == (9, 5)


def test_other_people_s_messages_stay_whatever_else_in_them_equals_the_id(site, renaming):
    site.load(renaming)
    send(
        site,
        (recalled("3"), None),
        (event("Viewed", user_id="bo", metadata={"user_id": "3"}), {"user_id": "3"}),
        (event("Viewed", item_id="3", friend={"user_id": "3"}, metadata={"user_id": "33"}), {"tenant": "3"}),
        (created("3", metadata={"user_id": "3"}), None),
        (recalled("bo", "3", quality=9, learner="3"), {"user_id": "3"}),
        (event("Enrolled", learner="bo", seats="many", payer="3"), None),
    )
    assert site.json("erase", "3", "--yes") == {"events": 1, "rows": 0, "dead_letters": 0, "rejected": 0}
    assert [one["user_ids"] for one in site.json("rejected", "list")] == [["bo"], ["bo"]]


def test_celery_s_results_that_name_the_user_are_withdrawn(site, trail):
    populate(site, trail)
    broker = Broker(site.service.settings, redis := site.service.broker)
    broker.app.service = lambda: site.service

    def result_of(task, **arguments):
        done = broker.app.tasks[task.name].apply(kwargs=arguments)
        broker.app.backend.store_result(done.id, done.result, done.state)
        return done.id

    own = [
        result_of(commands.dlq_list),
        result_of(commands.rejected_show, rejected_id=site.json("rejected", "list", "--user", USER)[0]["id"]),
        result_of(commands.merge, user_id="ghost", into_user_id=USER),
    ]
    other = result_of(commands.replay, user_id="bob")
    redis.set(f"celery-task-meta-{own[0]}", json.dumps({"result": USER}))  # Another app's.

    site.cli("erase", USER, "--yes")
    result_of(commands.erase, user_id=USER)

    assert [key for key in redis.keys("*celery-task-meta-*") if USER.encode() in redis.get(key)] == [
        f"celery-task-meta-{own[0]}".encode()
    ]
    assert all("now erased" in str(broker.result(one)) for one in own)
    assert broker.result(other)["ordering_key"] == "user:bob"


def test_a_guest_s_dead_letter_goes_with_them_after_an_unmerge_and_releases_the_account(site, trail):
    trail.break_on(bad := recalled(USER))
    site.append([merge := merged(USER, "bob"), bad, good := recalled("bob")])
    trail.exhaust_retries()
    site.append([bad | {"recall_quality": 0}, voided(merge)])

    assert "trail has yet to refold" in site.cli("erase", USER, "--yes", status=1).stdout

    assert traces(site) == {"projection_engine.tombstones"}
    site.project()
    site.cli("erase", USER, "--yes")
    assert traces(site) == set()
    assert (trail.applied(), site.json("dlq", "list")) == (trails([good]), [])


def test_a_person_whose_tombstone_came_with_an_export_is_erased_whole(site):
    site.append([recalled(USER), recalled("bob"), merged("bob", USER)])
    tombstones.add_finished(site.service.database, {digest_of("user:bob").hex(): None})
    site.cli("erase", "bob", "--yes")
    assert traces(site) == set()


def test_a_damaged_segment_of_an_item_does_not_stop_the_search_for_a_user_s_events(site):
    site.append([created("cat")])
    site.cli("archive", "--days", 0)
    site.sql("UPDATE projection_engine.segments SET data = 'lost'")
    site.append([event("Viewed", item_id="cat", metadata={"user_id": USER})])
    assert site.json("erase", USER, "--yes")["events"] == 1


def test_an_erasure_waits_for_the_rebuild_after_a_reread_that_moved_an_event(site):
    site.configure(EVENT_TYPE_PREFIXES="acme.")
    site.append([created("cat", user_id=USER, title=f"by {USER}") | {"event_type": "acme.VocabularyItemCreated"}])
    site.project()
    site.configure(EVENT_TYPE_PREFIXES="")
    site.cli("events", "reread", "--yes")
    rebuild_jobs.request(site.service, ["catalog"], adopt=True)  # It is owed for a second reason.
    site.cli("rebuild", "--cancel")

    [pending] = site.json("erase", USER, "--yes", status=1)["pending"]

    assert "public.item_mapping" in traces(site) and "run `projections rebuild catalog`" in pending
    rebuild_jobs.request(site.service, ["catalog"])
    site.project()
    site.cli("erase", USER, "--yes")
    assert traces(site) == set()


def test_a_failure_in_beat_s_other_upkeep_holds_up_no_erasure(site, monkeypatch):
    site.append([recalled(USER)])
    erasure.leave_tombstone(site.service, f"user:{USER}")
    monkeypatch.setattr("tasks.journal.damage.search", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sweep.maintain(site.service)
    assert site.json("events", "list") == []


@pytest.mark.parametrize(
    ("undo", "filters"), [("void", ()), ("earlier merge", ("--from-position", 1, "--to-position", 3))]
)
def test_an_export_erases_nobody_who_was_once_merged_into_an_erased_user(site, new_site, filters, undo):
    site.append([recalled("bob"), merge := merged("bob", USER)])
    site.append([voided(merge) if undo == "void" else merged("bob", "cy") | {"occurred_at": "2020-01-01T00:00:00Z"}])
    site.project()
    site.cli("erase", USER, "--yes")
    copy = new_site()
    for line in site.cli("events", "export", *filters).stdout.splitlines():  # As if each fell into another batch.
        (batch := copy.folder / "batch.jsonl").write_text(line)
        copy.cli("ingest", batch)
    assert copy.append([recalled("bob")]).accepted == 1
