"""After Redis has failed, wake-ups and crash markers leave it alone for a while, so that it slows no batch."""

import pytest

from tasks.broker.names import queue_key
from tasks.projection.crash_markers import Crash, Marker
from tasks.runtime.wakeups import project_lane
from tests import redis_faults


@pytest.mark.parametrize(("pause", "queued"), [(0, 1), (600, 0)])
def test_a_wake_up_is_not_sent_during_the_pause(new_site, redis_server, pause, queued):
    service = new_site(TIMING__WAKE_UP_PAUSE=pause).service
    with redis_faults.full(redis_server):
        service.wake([project_lane("stats", 0)])
    service.wake([project_lane("stats", 0)])
    assert service.cache.llen(queue_key("stats")) == queued


@pytest.mark.parametrize(("pause", "kept"), [(0, 1), (600, 0)])
def test_a_crash_marker_is_not_written_during_the_pause(new_site, redis_server, monkeypatch, pause, kept):
    monkeypatch.setattr(Marker, "_quiet_until", 0.0)  # It is the process's, so it must be put back.
    service = new_site(TIMING__CRASH_MARKER_PAUSE=pause).service
    marker = Marker(service, "lane", Crash)
    with redis_faults.full(redis_server):
        marker.write(Crash(1))
    marker.write(Crash(1))
    assert service.cache.exists("projections:folding:lane") == kept
