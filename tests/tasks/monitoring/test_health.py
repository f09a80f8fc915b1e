"""The verdict's rules. Workers and beat are only announced here; tests/workers/http/test_outages.py stops real ones."""

import pytest

from tasks.bigquery import extension as bigquery
from tasks.broker import heartbeats
from tasks.monitoring.health import judge
from tasks.monitoring.health_inputs import Reader
from tasks.operations import control
from tasks.pubsub.extension import record_heartbeat
from tasks.queries import backlog
from tasks.refold import rebuild_jobs
from tests.events import created, recalled
from tests.trail import Deployment

SUBSCRIPTION = "projects/p/subscriptions/progress-projection"


def reading(site, **versions):
    service = site.service
    projectors, calendar = service.registry.projectors.values(), service.settings.calendar
    editions = [heartbeats.edition(one.name, versions.get(one.name, one.version), calendar) for one in projectors]
    service.heartbeats.announce_queues([*service.registry.queues, *editions])
    service.heartbeats.announce_beat()
    return Reader(service).read(30)


def health(site, **versions):
    return judge(site.service, reading(site, **versions))


def summary(site):
    found = health(site)
    return found.status, found.lag_seconds, found.pending_events


def age(site, seconds):
    site.sql("UPDATE projection_engine.journal SET received_at = now() - %s * interval '1 second'", [seconds])


def test_lag_counts_from_when_an_event_was_received_and_decides_the_verdict(site):
    site.configure(TIMING__LAG_DEGRADED=100, TIMING__LAG_UNHEALTHY=600)
    assert summary(site) == ("healthy", 0, 0)
    assert (health(site).extensions["subscription_connected"], health(site).extensions["bigquery"]) == (None, None)
    site.append([recalled(at="1999-01-01T00:00:00Z"), recalled()])
    for seconds, verdict in ((0, "healthy"), (100, "degraded"), (500, "degraded"), (600, "unhealthy")):
        age(site, seconds)
        status, lag, pending = summary(site)
        assert (status, pending) == (verdict, 2)
        assert seconds < lag < seconds + 100
    assert "stats lags by 6" in " ".join(health(site).reasons)
    site.project()
    assert summary(site) == ("healthy", 0, 0)


def test_a_first_catch_up_a_pause_and_a_rebuild_are_only_notes(site):
    site.append([recalled()])
    site.project()
    Deployment(site).deploy()
    control.pause(site.service, "catalog")
    rebuild_jobs.request(site.service, ["stats"])
    age(site, 600)
    assert summary(site) == ("healthy", 0, 0)
    assert health(site).notes == [
        "catalog is paused, with 0 events waiting",
        "stats is being rebuilt",
        "trail is catching up, with 1 event waiting",
    ]


def test_events_behind_a_pause_count_again_once_it_ends(site):
    control.pause(site.service, "stats")
    site.append([recalled()])
    site.project()
    age(site, 600)
    assert summary(site) == ("healthy", 0, 0)
    control.resume(site.service, "stats")
    assert health(site).status == "unhealthy"


def test_a_parked_user_degrades_without_lag_and_the_cap_is_unhealthy(site, trail):
    site.configure(MAX_PARKED_KEYS=2)
    trail.break_release("")
    site.append([recalled("ann"), recalled("ann")])
    trail.exhaust_retries()
    age(site, 600)
    assert summary(site) == ("degraded", 0, 0)
    assert health(site).reasons == ["trail has 1 parked key (ValueError: no such luck); see `projections dlq list`"]
    site.append([recalled("bob"), recalled("cy")])
    site.project()
    assert health(site).status == "unhealthy"
    assert health(site).reasons[0].startswith("trail is paused at its cap")
    site.service.broker.flushall()
    rolled_back = health(site, trail=0).reasons
    assert "--adopt" in rolled_back[0] and "at its cap" in rolled_back[1]


def test_a_projector_whose_workers_all_have_another_version_is_unhealthy(site):
    found = health(site, stats=0)
    assert (found.status, found.projectors["stats"].state) == ("unhealthy", "shut_out")
    assert found.reasons[0].startswith("stats is stopped: none of its workers has version 1")


def test_a_bridge_is_connected_only_while_it_reports_no_problem(site):
    site.configure(PUBSUB_PROJECT_ID="p")
    assert health(site).reasons == [f"no bridge has pulled from {SUBSCRIPTION} yet; run `projections bridge`"]
    record_heartbeat(site.service, SUBSCRIPTION, "permission denied")
    assert health(site).extensions["subscription_connected"] is False
    assert health(site).reasons[0].endswith("is not pulling: permission denied")
    record_heartbeat(site.service, SUBSCRIPTION, None)
    assert (health(site).extensions["subscription_connected"], health(site).status) == (True, "healthy")


def test_bigquery_has_its_own_verdict_which_at_worst_degrades_the_whole(site, monkeypatch):
    calm = bigquery.status(site.service)

    def verdicts(failed, overdue):
        queue = {"enabled": True, "queueStats": {"pending": 9999, "failed": failed}, "overdueCount": overdue}
        monkeypatch.setattr(bigquery, "status", lambda _: calm | queue)
        found = health(site)
        return found.extensions["bigquery"].status, found.status

    assert verdicts(10, 500) == ("healthy", "healthy")
    assert verdicts(10, 501) == ("degraded", "degraded")
    assert verdicts(11, 0) == ("unhealthy", "degraded")


def test_a_cache_that_is_away_degrades(site, nobody):
    site.configure(CELERY_BROKER_URL=site.variables["REDIS_URL"], REDIS_URL=f"redis://:hush@{nobody}")
    found = health(site)
    assert (found.status, found.redis_connected) == ("degraded", False)
    assert "the cache's Redis" in found.reasons[0] and "hush" not in found.reasons[0]


@pytest.mark.parametrize(
    ("options", "cause"), [({"migrated": False}, "projections migrate"), ({"DAY_STARTS_AT": 4}, "takes a rebuild")]
)
def test_a_database_that_answers_but_cannot_be_used_is_unhealthy(new_site, options, cause):
    found = health(new_site(**options))
    assert (found.status, found.database_connected, found.lag_seconds) == ("unhealthy", True, None)
    assert cause in found.reasons[0]


def test_a_stall_is_seen_behind_a_long_run_of_events_that_the_projector_ignores(site, monkeypatch):
    monkeypatch.setattr(backlog, "WINDOW", 5)
    site.append([*(created(item=f"item {number}") for number in range(6)), recalled()])
    age(site, 600)
    assert health(site).status == "unhealthy"
    assert 600 < health(site).projectors["stats"].lag_seconds < 660
    site.project()
    assert summary(site) == ("healthy", 0, 0)
