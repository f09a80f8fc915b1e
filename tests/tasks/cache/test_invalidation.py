from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from tasks.broker.names import queue_key
from tasks.cache.invalidation import Cache
from tasks.celery_tasks import wakeups
from tasks.db.database import Database
from tasks.outbox import waking
from tests.events import recalled
from tests.interleaving import elsewhere
from tests.readings import notes, reasons, run_task, scrape
from tests.site import until


@pytest.fixture
def site(new_site, redis_server):
    return new_site(CELERY_BROKER_URL=redis_server.url, REDIS_URL=redis_server.url.removesuffix("0") + "1")


def left(site):
    return {key.decode(errors="replace") for key in site.service.cache.scan_iter()}


@pytest.mark.parametrize("user", ["a*", "a?", "[a-z]b", "a\\", "a:b", "猫"])
def test_only_that_users_keys_go(site, user):
    others = {
        "user_progress:ab",
        "due_items:ab:1",
        f"due_items:{user}",
        f"due_items:{user}x:1",
        f"x:due_items:{user}:1",
    }
    own = {f"user_progress:{user}", f"due_items:{user}:", f"due_items:{user}:page:2"}
    site.service.cache.mset(dict.fromkeys(others | own, 1))
    site.append([recalled(user)])
    site.clear_the_cache()
    assert left(site) == others | own

    site.project()
    site.clear_the_cache()
    assert (left(site), site.rows("projection_engine.stale_users")) == (others, [])


def test_one_pass_serves_all_users_and_never_uses_keys(site):
    users, client = [f"user {number}" for number in range(300)], site.service.cache
    client.mset({f"due_items:{user}:1": 1 for user in users} | {b"due_items:\xff:%d" % n: 1 for n in range(9000)})
    site.append(map(recalled, users))
    site.project()
    client.config_resetstat()

    site.clear_the_cache()

    calls = client.info("commandstats")
    assert (client.dbsize(), "cmdstat_keys" in calls) == (9000, False)
    assert calls["cmdstat_scan"]["calls"] <= 6


def test_it_is_still_done_after_the_cache_was_away(site, nobody):
    site.service.cache.mset({"user_progress:ann": 1, "due_items:ann:1": 1})
    site.append([recalled("ann")])
    site.project()
    away = site.connect(REDIS_URL=f"redis://{nobody}/0")

    for exact_done in (False, True):
        site.sql("UPDATE projection_engine.stale_users SET exact_done = %s", [exact_done])
        site.clear_the_cache(away)
        assert {one["exact_done"] for one in site.rows("projection_engine.stale_users")} == {exact_done}
    site.sql("UPDATE projection_engine.stale_users SET exact_done = false")
    site.clear_the_cache()
    assert left(site) == set()


def test_a_change_during_a_pass_waits_for_the_next(site, monkeypatch):
    site.append([recalled("ann")])
    site.project()
    one_pass = Cache._scan

    def change():
        site.service.cache.set("due_items:ann:1", "cached before the change")
        site.append([recalled("ann")])
        site.project()
        site.sql("UPDATE projection_engine.stale_users SET exact_done = true")

    with monkeypatch.context() as patched:
        patched.setattr(Cache, "_scan", lambda *arguments: (one_pass(*arguments), elsewhere(change)))
        site.clear_the_cache()
    site.clear_the_cache()
    assert left(site) == set()


def test_nothing_is_recorded_when_it_is_switched_off(site):
    site.configure(CACHE_INVALIDATION="false")
    site.append([recalled()])
    site.project()
    assert site.rows("projection_engine.stale_users") == []


def test_what_failed_before_it_was_switched_off_is_neither_reported_nor_woken(site, nobody):
    site.append([recalled()])
    site.project()
    site.clear_the_cache(site.connect(REDIS_URL=f"redis://{nobody}/0"))
    assert waking.failures(site.service)
    site.configure(CACHE_INVALIDATION="false")
    site.service.broker.flushdb()
    site.service.extension(Cache).on_maintenance(site.service)
    assert (waking.failures(site.service), site.service.broker.llen(queue_key("cache"))) == ([], 0)


def test_a_long_pass_needs_only_one_connection(site):
    site.configure(TIMING__CACHE_DELAY=0)
    site.service.cache.mset({f"due_items:ann:{number}": 1 for number in range(5000)})
    site.append([recalled("ann")])
    site.project()
    with closing(Database(site.service.settings.database, 1, 15, site.service.timing.database)) as only_one:
        site.clear_the_cache(replace(site.service, database=only_one))
    assert (left(site), site.rows("projection_engine.stale_users")) == (set(), [])


def test_a_cache_that_answers_but_refuses_shows_in_health_until_the_keys_are_gone(site):
    client = site.service.cache
    client.acl_setuser("narrow", enabled=True, passwords=["+word"], commands=["+@all"], keys=["other:*"])
    narrow = site.connect(REDIS_URL=f"redis://narrow:word@{site.service.settings.cache.partition('@')[2]}")
    site.append([recalled("ann-7f3a")])
    site.project()

    run_task(narrow, wakeups.deliver, destination="cache")
    client.acl_deluser("narrow")

    [note] = notes(site.service, "cache invalidation failed")
    assert "permissions" in note and "ann-7f3a" not in note
    found, waiting = scrape(site.service), len(site.rows("projection_engine.stale_users"))
    assert (found["failing_tasks",], found["cache_pending_invalidations",]) == (1, waiting)
    site.clear_the_cache()
    assert (notes(site.service, "cache invalidation failed"), scrape(site.service)["cache_pending_invalidations",]) == (
        [],
        0,
    )


def test_invalidations_that_nobody_tries_show_in_health_once_they_are_old(site):
    site.append([recalled()])
    site.project()
    assert reasons(site.service, "invalidation") == []
    site.sql("UPDATE projection_engine.stale_users SET created_at = now() - interval '1 hour'")
    assert "is stalled" in reasons(site.service, "invalidation")[0]
    assert scrape(site.service)["cache_latency_seconds",] >= 3600


@pytest.mark.parametrize("for_an_erasure", [False, True])
def test_exact_keys_go_while_a_scan_is_under_way(site, monkeypatch, for_an_erasure):
    site.append([recalled("ann")])
    site.project()
    site.sql("UPDATE projection_engine.stale_users SET exact_done = true, created_at = now() - interval '1 minute'")
    site.service.cache.set("user_progress:bo", 1)

    def slow_scan(*_):
        if left(site):
            site.append([recalled("bo")])
            site.project()
            until(lambda: not left(site))

    monkeypatch.setattr(Cache, "_scan", slow_scan)
    site.clear_the_cache() if for_an_erasure else waking.deliver(site.service, "cache")
    assert left(site) == set()


def test_a_change_whose_task_found_an_erasure_holding_the_lock_gets_another_task(site, monkeypatch):
    site.configure(TIMING__CACHE_DELAY=600)
    site.append([recalled("ann")])
    site.project()
    broker = site.service.broker

    def change():
        site.append([recalled("bo")])
        site.project()
        broker.delete(queue_key("cache"), *broker.keys("projections:queued:*"))
        waking.deliver(site.service, "cache")

    monkeypatch.setattr(Cache, "_scan", lambda *_: change())
    site.clear_the_cache()
    assert broker.llen(queue_key("cache")) == 1


def test_steady_traffic_needs_no_task_and_the_first_change_after_it_sends_one(site, monkeypatch):
    broker, queued = site.service.broker, []

    def change(_=None):
        broker.delete(queue_key("cache"), *broker.keys("projections:queued:*"))
        site.service.cache.set("user_progress:ann", 1)
        site.append([recalled("ann")])
        site.project()
        queued.append(broker.llen(queue_key("cache")))

    change()
    monkeypatch.setattr(waking, "sleep", lambda _: len(queued) < 4 and change())
    waking.deliver(replace(site.service, expendable=True), "cache")
    until(lambda: len(queued) == 4 and not broker.exists("projections:delivering:cache"))
    assert left(site) == set()
    change()
    assert [bool(count) for count in queued] == [True, False, False, False, True]


def test_a_task_leaves_the_lease_to_the_thread_that_has_it(site):
    site.service.broker.set("projections:delivering:cache", 1)
    waking._deliver(replace(site.service, expendable=True), *site.service.extension(Cache).destinations(site.service))
    assert site.service.broker.exists("projections:delivering:cache")


def test_a_thread_that_loses_the_lock_makes_up_for_the_wake_ups_that_its_lease_stopped(site, monkeypatch):
    broker, other = site.service.broker, site.connect()
    site.append([recalled("ann")])
    site.project()

    def change_and_take_the_lock(_):
        broker.delete(queue_key("cache"), *broker.keys("projections:queued:*"))
        site.append([recalled("bo")])
        site.project()
        held.enter_context(other.exclusively("cache"))

    monkeypatch.setattr(waking, "sleep", change_and_take_the_lock)
    with ExitStack() as held:
        waking._deliver(replace(site.service, expendable=True), *site.service.extension(Cache).destinations(other))
    assert broker.llen(queue_key("cache"))
