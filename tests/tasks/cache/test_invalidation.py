import pytest

from tasks import cache
from tasks.errors import Outage
from tests.events import recalled


@pytest.fixture
def site(new_site, redis_server):
    return new_site(CELERY_BROKER_URL=redis_server.url, REDIS_URL=redis_server.url.removesuffix("0") + "1")


def clear(service):
    cache.invalidate(service)
    cache.scan(service)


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
    clear(site.service)
    assert left(site) == others | own

    site.project()
    clear(site.service)
    assert (left(site), site.rows("projection_engine.stale_users")) == (others, [])


def test_one_pass_serves_all_users_and_never_uses_keys(site):
    users, client = [f"user {number}" for number in range(300)], site.service.cache
    client.mset({f"due_items:{user}:1": 1 for user in users} | {b"due_items:\xff:%d" % n: 1 for n in range(9000)})
    site.append(map(recalled, users))
    site.project()
    client.config_resetstat()

    clear(site.service)

    calls = client.info("commandstats")
    assert (client.dbsize(), "cmdstat_keys" in calls) == (9000, False)
    assert calls["cmdstat_scan"]["calls"] <= 6


def test_it_is_still_done_after_the_cache_was_away(site, nobody):
    site.service.cache.mset({"user_progress:ann": 1, "due_items:ann:1": 1})
    site.append([recalled("ann")])
    site.project()
    away = site.connect(REDIS_URL=f"redis://{nobody}/0")

    for step in (cache.invalidate, cache.scan):
        with pytest.raises(Outage):
            step(away)
        step(site.service)
    assert left(site) == set()


def test_a_change_during_a_pass_waits_for_the_next(site, monkeypatch):
    site.append([recalled("ann")])
    site.project()
    one_pass = cache._pass

    def overtaken(*arguments):
        one_pass(*arguments)
        site.service.cache.set("due_items:ann:1", "cached before the change")
        site.append([recalled("ann")])
        site.project()
        cache.invalidate(site.service)

    with monkeypatch.context() as patched:
        patched.setattr(cache, "_pass", overtaken)
        clear(site.service)
    clear(site.service)
    assert left(site) == set()


def test_nothing_is_recorded_when_it_is_switched_off(site):
    site.configure(CACHE_INVALIDATION="false")
    site.append([recalled()])
    site.project()
    assert site.rows("projection_engine.stale_users") == []
