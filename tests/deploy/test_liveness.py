"""`projections probed`: only a main loop that stands still fails the probe."""

import math
import sys
from contextlib import closing

import pytest

from tests.deploy.containers import status_of
from tests.site import PROJECTIONS, until
from workers import liveness
from workers.local.stack.ports import free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def clock(site, monkeypatch):
    """Its one element is the probe's time."""
    now = [0.0]
    site.configure(TIMING__LOOP_PING=0.01)
    monkeypatch.setattr(liveness, "monotonic", lambda: now[0])
    monkeypatch.setattr(liveness, "_heartbeat_at", -math.inf)
    return now


def pings(site):
    return site.service.cache.info("commandstats").get("cmdstat_ping", {"calls": 0})["calls"]


def test_it_passes_from_the_first_heartbeat_until_the_loop_stands_still(site, clock):
    port = free_port()
    with closing(liveness.Probe(site.connect(METRICS_PORT=str(port), FLUSH_INTERVAL_SECONDS="100"))):
        assert status_of(port) == 503
        liveness.heartbeat()
        assert (status_of(port), status_of(port, "/health")) == (200, 404)
        clock[0] = site.service.timing.loop_stall + 99
        assert status_of(port) == 200
        clock[0], before = site.service.timing.loop_stall + 101, pings(site)
        until(lambda: pings(site) > before + 1)
        assert status_of(port) == 503


def test_a_loop_that_stands_still_while_redis_is_away_passes(site, clock, nobody):
    port = free_port()
    with closing(liveness.Probe(site.connect(METRICS_PORT=str(port), REDIS_URL=f"redis://{nobody}"))):
        liveness.heartbeat()
        clock[0] = 10 * site.service.timing.loop_stall
        assert until(lambda: status_of(port) == 200)


@pytest.mark.parametrize("role", ["worker", "bridge"])
def test_a_process_that_waits_for_postgresql_passes_and_still_stops_when_told(site, nobody, role):
    port = free_port()
    away = {"DATABASE_URL": f"postgresql://{nobody}/db", "PUBSUB_EMULATOR_HOST": nobody, "PUBSUB_PROJECT_ID": "test"}
    child = site.start(role, *PROJECTIONS, "probed", role, METRICS_PORT=port, **away)
    until(lambda: status_of(port) == 200)
    assert "PostgreSQL is not available" in child.log.read_text()
    child.ask_to_stop()
    until(lambda: not child.running)


def test_beat_goes_on_turning_after_its_start(site):
    program = "from workers import cli, liveness; liveness.heartbeat = lambda: print('loop', flush=True); cli.main()"
    child = site.start("beat", sys.executable, "-c", program, "probed", "beat", METRICS_PORT=0)
    assert until(lambda: child.log.read_text().splitlines().count("loop") > 2)


def test_a_worker_that_cannot_start_exits_with_the_cause(site):
    done = site.run("probed", "worker", "-Q", "sttas", status=1, METRICS_PORT=0)
    assert "there is no queue sttas" in done.stderr and "Traceback" not in done.stderr


def test_a_port_that_is_taken_is_named(site):
    site.configure(METRICS_PORT=site.service.cache.connection_pool.connection_kwargs["port"])
    assert "set BIND_HOST or METRICS_PORT" in site.cli("probed", "beat", status=1).stderr
