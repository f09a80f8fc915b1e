"""Wake-ups for retries, with no beat to make up for one that is dropped."""

from dataclasses import replace

from models import RetryPolicy
from models.events.keys import slot_of
from tasks.projection import lanes
from tasks.repair import retries
from tests.events import recalled
from tests.site import until


def test_a_retry_that_falls_due_while_the_last_attempt_holds_its_lock_is_woken_again(site, trail):
    trail.deploy(retry=RetryPolicy(3, 0.01, 0.01))
    trail.break_on(broken := recalled())
    site.append([broken])
    lanes.project(site.service, trail.projector, slot_of("user:ann"))

    def at_once(work):
        """Another process takes the wake-up before the sender has gone on."""
        if any(one.task == "projections.retry_parked" for one in work):
            take_wake_up()

    def take_wake_up():
        until(lambda: retries.due(site.service.database, trail.projector), 10)
        retries.retry_due(replace(site.service, wake=at_once), trail.projector)

    take_wake_up()
    assert [one["event_id"] for one in trail.letters()] == [broken["event_id"]]
