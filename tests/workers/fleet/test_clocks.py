"""Machines whose clocks disagree."""

import os
import re
import signal
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
import time_machine

from tasks.broker.names import queue_key
from tasks.monitoring.queues import queue_lengths
from tasks.queries.status import status
from tests.events import recalled
from tests.readings import reasons
from tests.site import runner_of, until

# Beat starts a minute behind, and a signal sets its clock back by another hour.
SLOW_BEAT = """
import os, signal, time, time_machine
from celery.__main__ import main
clock = time_machine.travel(time.time() - 60).start()
signal.signal(signal.SIGUSR2, lambda *_: clock.shift(-3600))
print("pid", os.getpid(), flush=True)
main()
"""


def append_without_waking(site, event):
    service, site.service = site.service, replace(site.service, wake=lambda _: None)
    site.append([event])
    site.service = service


@pytest.mark.slow
def test_a_beat_whose_clock_is_behind_or_is_set_back_makes_up_for_lost_wake_ups(site):
    beat = site.start("beat", sys.executable, "-c", SLOW_BEAT, "-A", "workers", "beat")
    runner_of(site.worker("stats", concurrency=1, TIMING__RUNNER_LEASE=1)).suspend()  # It would need no wake-up.
    append_without_waking(site, recalled("ann"))
    until(lambda: site.rows("learning_stats_daily", user_id="ann"))
    until(lambda: reasons(site.service, "beat") == [])

    os.kill(int(re.search(r"pid (\d+)", beat.log.read_text())[1]), signal.SIGUSR2)
    for user in ("bob", "cy"):  # The first may be found by a sweep that was already on its way.
        append_without_waking(site, recalled(user))
        until(lambda user=user: site.rows("learning_stats_daily", user_id=user))


@pytest.mark.slow
def test_periodic_tasks_do_not_pile_up_in_a_queue_whose_worker_is_missing_or_takes_none(site):
    broker = site.service.broker
    site.service.heartbeats.announce_queues(["maintenance", "stats"])
    site.beat(FLUSH_INTERVAL_SECONDS=0.1, VERIFY_INTERVAL_SECONDS=0.1)
    for _ in range(4):  # Each round is at least one of beat's.
        broker.delete(queue_key("maintenance"))
        until(lambda: broker.llen(queue_key("maintenance")))
    assert queue_lengths(broker, ["stats", "progress"]) == {"stats": 2, "progress": 0}


@pytest.mark.parametrize("minutes", [10, -10])
def test_lag_does_not_depend_on_the_appender_s_clock(site, minutes):
    site.append([recalled()])
    site.project()
    with time_machine.travel(datetime.now(UTC) + timedelta(minutes=minutes)):
        site.append([recalled()])
        assert 0 < status(site.service).lag_seconds < 300
