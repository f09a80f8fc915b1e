"""Order and crashes, on pytest-celery's setup with local processes in the place of its containers."""

import json

import psutil
import pytest
from pytest_celery import CeleryTestNode, CeleryWorkerCluster

from tests.events import recalled, simulated
from tests.redis_names import client_as_documented
from tests.site import until
from tests.trail import trails
from workers.local.stack.stack import CELERY

pytest_plugins = ["pytest_celery.plugin", "pytest_docker_tools.plugin"]
pytestmark = pytest.mark.slow


class Local(CeleryTestNode):
    def __init__(self, child):
        super().__init__(container=None)
        self.child = child

    def config(self):
        return dict.fromkeys(("url", "host_url"), self.child.url)

    def logs(self):
        return self.child.log.read_text()


@pytest.fixture
def celery_broker(redis_server):
    return Local(redis_server)


@pytest.fixture
def celery_backend(redis_server):
    return Local(redis_server)


@pytest.fixture
def celery_worker_cluster(site, trail):
    """Two that share one projector's queue, and one for the other queues."""
    trail.deploy(lanes=4, batch_size=20)
    others = [queue for queue in site.service.registry.queues if queue != "trail"]
    return CeleryWorkerCluster(*(Local(site.worker(*queues)) for queues in (["trail"], ["trail"], others)))


def test_several_workers_keep_each_users_order_through_kills(celery_setup, site, trail):
    first, second, _ = celery_setup.worker_cluster
    events = [recalled(f"user {number % 20}") for number in range(3000)]
    site.beat()

    for start in range(0, len(events), 50):
        site.append(events[start : start + 50])
        if start == 1000:
            psutil.Process(first.child.pid).children()[0].kill()
        if start == 2000:
            second.child.kill()

    until(lambda: sum(map(len, trail.applied().values())) >= len(events))
    assert (trail.applied(), trail.letters()) == (trails(events), [])
    until(lambda: site.value("SELECT sum(total_reviews) FROM item_progress_view") == len(events))
    with client_as_documented(site.variables["REDIS_URL"]) as client:
        result = client.send_task("projections.replay", kwargs={"user_id": "user 3"}, queue="maintenance")
        assert {one["outcome"] for one in result.get(timeout=60)["projectors"].values()} == {"unchanged"}


def test_the_sweep_heals_a_wiped_redis_and_two_beats_are_harmless(celery_setup, site, new_site, nobody):
    events, calm = simulated(), new_site(REDIS_URL=f"redis://{nobody}/0")
    calm.append(events)
    calm.project()
    workers = [psutil.Process(node.child.pid) for node in celery_setup.worker_cluster]
    for worker in workers:
        worker.suspend()
    site.append(events)
    site.service.cache.flushall()
    site.service.cache.set(stale := f"due_items:{calm.rows('user_progress_view')[0]['user_id']}:1", 1)
    for worker in workers:
        worker.resume()

    site.beat()
    site.beat()

    until(lambda: calm.tables().items() <= site.tables().items() and not site.service.cache.exists(stale))
    assert all(json.loads(line)["severity"] for line in celery_setup.worker.logs().splitlines())


@pytest.mark.parametrize(("pool", "queues"), [("threads", "stats,cache"), ("solo", "maintenance,cache")])
def test_a_pool_that_cannot_contain_a_fold_is_refused_for_the_queues_that_fold(site, pool, queues):
    said = site.run("worker", "-P", pool, "-Q", queues, program=CELERY, status=1).stderr
    assert "would end the whole worker" in said
    assert said.endswith(f"leave out these queues: {queues.removesuffix(',cache')}\n")


def test_any_pool_may_serve_queues_that_fold_nothing(site):
    site.service.cache.set("user_progress:ann", 1)
    site.append([recalled("ann")])
    site.project()
    site.start("worker", *CELERY, "worker", "-P", "threads", "-Q", "cache,bigquery", "--without-mingle")
    until(lambda: not site.service.cache.exists("user_progress:ann"))
