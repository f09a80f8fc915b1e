"""Wake-ups for retries, with no beat to make up for one that is dropped."""

from dataclasses import replace

from models import RetryPolicy
from models.events.keys import slot_of
from tasks.projection import lanes, parked_keys
from tasks.refold import retries
from tests.events import recalled
from tests.interleaving import elsewhere
from tests.site import until


def test_a_retry_that_falls_due_while_the_last_attempt_holds_its_lock_is_woken_again(site, trail):
    trail.deploy(retry=RetryPolicy(3, 0.01, 0.01))
    trail.break_on(broken := recalled())
    site.append([broken])
    lanes.project(site.service, trail.projector, slot_of("user:ann"))

    def at_once(work):
        """Another process takes the wake-up before the sender has gone on."""
        if any(one.task == "projections.retry_parked" for one in work):
            elsewhere(take_wake_up)

    def take_wake_up():
        until(lambda: parked_keys.due(site.service.database, trail.projector))
        retries.retry_due(replace(site.service, wake=at_once), trail.projector)

    take_wake_up()
    assert [one["event_id"] for one in trail.letters()] == [broken["event_id"]]


def test_a_retry_that_falls_due_while_a_task_with_nothing_to_do_holds_its_lock_is_woken_again(site, trail, monkeypatch):
    trail.deploy(retry=RetryPolicy(3, 600, 600))
    trail.break_on(broken := recalled())
    site.append([broken])
    site.project()
    # The task finds the key due. Another has tried it by the time this one has the lock, and then it is due again.
    offsets, due, woken = iter([0, 600, 0]), parked_keys.due, []

    def retry_in(seconds):
        site.sql("UPDATE projection_engine.parked SET retry_at = now() + %s * interval '1 s'", [seconds])

    def then_time_passes(*asked):
        found = due(*asked)
        elsewhere(retry_in, next(offsets, 0))
        return found

    retry_in(next(offsets))
    monkeypatch.setattr(parked_keys, "due", then_time_passes)
    retries.retry_due(replace(site.service, wake=woken.extend), trail.projector)

    assert [one["attempts"] for one in trail.letters("retrying")] == [1]
    assert [one.task for one in woken] == ["projections.retry_parked"]


def test_however_short_its_slice_a_task_retries_one_key_before_it_queues_up_again(site, trail):
    trail.deploy(retry=RetryPolicy(3, 600, 600))
    for event in (broken := [recalled("ann"), recalled("bob")]):
        trail.break_on(event)
    site.append(broken)
    site.project()
    trail.fix()
    site.sql("UPDATE projection_engine.parked SET retry_at = now()")
    woken = []

    retries.retry_due(replace(site.connect(TIMING__TASK_SLICE="0"), wake=woken.extend), trail.projector)

    assert len(trail.parked()) == 1
    assert "projections.retry_parked" in [one.task for one in woken]
