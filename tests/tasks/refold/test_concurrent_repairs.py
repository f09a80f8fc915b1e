"""A repair folds without a lock, so events, erasures and deploys can all happen before it writes."""

import pytest

from tasks.db.errors import Problem
from tasks.operations import erasure, verification
from tasks.refold import rebuild_jobs, rebuild_worker, replay
from tests.events import recalled
from tests.interleaving import deliver, during_fold
from tests.trail import trails

# The last state that each committed transaction gives the table, which is all that a reader can ever see.
RECORD_COMMITTED_STATES = """
    CREATE TABLE committed (transaction bigint PRIMARY KEY, state jsonb);
    CREATE FUNCTION record_state() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO committed SELECT txid_current(), coalesce(jsonb_object_agg(user_id, event_ids), '{}') FROM trail
        ON CONFLICT (transaction) DO UPDATE SET state = excluded.state;
        RETURN NULL;
    END $$;
    CREATE TRIGGER record_state AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON trail EXECUTE FUNCTION record_state()
"""


def rebuild(service):
    [rebuild_id] = rebuild_jobs.request(service, ["trail"])
    while rebuild_jobs.progress(service.database, [rebuild_id])[0]["state"] == "running":
        rebuild_worker.run(service, service.registry.projector("trail"), rebuild_id, 0)


def verify_and_repair(service):
    verification.verify(service, ["trail"], repair=True)


def replay_ann(service):
    replay.replay(service, "user:ann")


each_repair = pytest.mark.parametrize("repair", [rebuild, verify_and_repair, replay_ann])


def damage_ann(site, trail):
    """Returns the events so far. The first is Ann's, whose row then needs a repair."""
    deliver(trail, events := [recalled("ann"), recalled("bob"), recalled("ann")])
    site.sql("UPDATE trail SET event_ids = '{wrong}' WHERE user_id = 'ann'")
    return events


@each_repair
def test_a_repair_keeps_the_events_that_arrive_while_it_folds_and_while_it_catches_up(site, trail, repair):
    events = damage_ann(site, trail)
    second, third = recalled("ann"), recalled("ann")

    def deliver_second():
        deliver(trail, [second])
        return during_fold(trail, second, lambda: deliver(trail, [third]))

    second_delivered = during_fold(trail, events[0], deliver_second)
    repair(site.service)
    third_delivered = second_delivered()
    third_delivered()
    site.project()

    assert trail.applied() == trails([*events, second, third])


@each_repair
def test_a_repair_puts_a_late_event_that_arrives_meanwhile_in_time_order(site, trail, repair):
    trail.deploy(time_order=True)
    events = damage_ann(site, trail)
    late = recalled("ann", at="2024-03-01T08:00:00Z")

    delivered = during_fold(trail, events[0], lambda: deliver(trail, [late]))
    repair(site.service)
    delivered()

    assert trail.applied() == trails([late, *events])


@each_repair
def test_a_repair_does_not_bring_back_a_user_who_is_erased_meanwhile(site, trail, repair):
    events = damage_ann(site, trail)

    erased = during_fold(trail, events[0], lambda: erasure.erase(site.service, "user:ann"))
    repair(site.service)

    assert erased()["events"] == 2
    assert trail.applied() == trails([events[1]])


@each_repair
def test_a_repair_writes_nothing_once_a_newer_version_has_taken_over(site, trail, repair):
    events = damage_ann(site, trail)
    old, before = site.service, trail.applied()
    trail.deploy(mark="new", version=2)

    taken_over = during_fold(trail, events[0], site.take_over)
    with pytest.raises(Problem, match="version 2"):
        repair(old)
    taken_over()

    assert trail.applied() == before


@each_repair
def test_readers_see_a_user_before_or_after_a_repair_and_never_in_between(site, trail, repair):
    events = damage_ann(site, trail)
    before, after = trail.applied(), trails(events)
    site.sql(RECORD_COMMITTED_STATES)

    repair(site.service)

    assert [state for (state,) in site.sql("SELECT state FROM committed") if state != before] == [after]
