"""Locks, statement timeouts and faults of the deployment delay only the work that meets them, and blame no event."""

import re

import pytest

from tasks.db.errors import Busy, Problem, TooSlow
from tasks.operations import sampling, sweep
from tasks.projection import lanes
from tests.events import recalled, started
from tests.interleaving import locking
from tests.site import until
from tests.trail import trails


def time_out_above(site, table, rows):
    """Cancel larger inserts with the error that `statement_timeout` gives, however fast the machine is."""
    site.sql(f"""
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF (SELECT count(*) FROM inserted) > {rows} THEN PERFORM pg_cancel_backend(pg_backend_pid()), pg_sleep(60);
            END IF; RETURN NULL;
        END $$;
        CREATE TRIGGER slow AFTER INSERT ON {table} REFERENCING NEW TABLE AS inserted EXECUTE FUNCTION slow()
    """)


def test_a_lane_whose_statements_time_out_takes_smaller_batches(site, trail, caplog):
    site.append(events := [recalled(f"user {number}") for number in range(100)])
    time_out_above(site, "trail", 7)
    site.project()

    assert (trail.applied(), trail.parked()) == (trails(events), {})
    assert "PostgreSQL cancelled a statement" in caplog.text
    assert "not available" not in caplog.text


def test_a_statement_that_times_out_on_one_event_parks_nobody(site, trail):
    site.append([recalled()])
    time_out_above(site, "trail", 0)
    with pytest.raises(TooSlow):
        site.project()
    assert trail.parked() == {}


def test_an_append_that_times_out_is_halved_and_keeps_its_order(site, trail):
    time_out_above(site, "projection_engine.journal", 7)
    events = [recalled() for _ in range(30)]
    receipt = site.append([*events, b"broken", events[0]])
    site.project()

    assert (receipt.position, receipt.accepted, receipt.duplicate, len(receipt.rejections)) == (30, 30, 1, 1)
    assert trail.applied() == trails(events)


def test_background_work_gives_up_its_process_at_a_locked_table(site):
    site.configure(TIMING__DATABASE__LOCK_WAIT=600, TIMING__DATABASE__BRIEF_LOCK_WAIT=0.02)
    sessions = site.service.registry.projector("sessions")
    site.append([started()])
    site.project()
    site.append([started(session="s2")])

    with locking(site, "LOCK learning_session_view"):
        with pytest.raises(Busy):
            sampling.verify_sample(site.service, sessions)
        with pytest.raises(Busy):
            for lane in range(sessions.lanes):
                lanes.project(site.service, sessions, lane)


@pytest.mark.slow
def test_a_locked_table_holds_up_one_projector_and_status_says_why(site, trail):
    site.append([started()])
    site.project()
    with locking(site, "LOCK learning_session_view"):
        site.worker(concurrency=1, TIMING__DATABASE__BRIEF_LOCK_WAIT=0.1)
        site.beat(VERIFY_INTERVAL_SECONDS=0.2)
        site.append([started(session="s2")])
        until(lambda: "sessions: cannot apply its events: another session holds a lock" in site.cli("status").stdout)
        site.append(events := [recalled()])
        until(lambda: trail.applied() == trails(events))

    until(lambda: len(site.rows("learning_session_view")) == 2)
    until(lambda: "cannot apply" not in site.cli("status").stdout)  # The task clears its trouble after its commit.


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("PERFORM no_such_function()", "does not fit this deployment: function no_such_function() does not exist"),
        ("PERFORM no_such_column", 'column "no_such_column" does not exist'),
        ("SET LOCAL ROLE pg_monitor; PERFORM FROM pg_authid", "the role in DATABASE_URL lacks a privilege"),
    ],
)
def test_a_fault_of_the_deployment_parks_nobody(site, trail, statement, words):
    site.sql(f"""
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {statement}; END $$;
        CREATE TRIGGER audit AFTER INSERT ON trail EXECUTE FUNCTION audit()
    """)
    site.append(events := [recalled("a"), recalled("b")])
    with pytest.raises(Problem, match=re.escape(words)):
        site.project()
    assert trail.parked() == {}

    site.sql("DROP TRIGGER audit ON trail")
    site.project()
    assert trail.applied() == trails(events)


def test_a_sweep_does_not_queue_behind_a_held_lane(site, trail):
    site.configure(TIMING__DATABASE__LOCK_WAIT=600, TIMING__DATABASE__BRIEF_LOCK_WAIT=0.02)
    site.sql("UPDATE projection_engine.projectors SET wanted_lanes = 3, barrier = 0 WHERE name = 'trail'")
    with locking(site, "SELECT FROM projection_engine.checkpoints FOR UPDATE"), pytest.raises(Busy):
        sweep.sweep(site.service, trail.projector)
