import json
import socket
from datetime import date

import httpx
import msgspec
import pytest

from tests.site import until
from workers.simulation import simulate
from workers.stack.ports import free_port
from workers.stack.stack import CELERY, PROJECTIONS

TOKEN = "a,b:c d"


def started(site, **variables):
    port = free_port()
    child = site.start("flower", *PROJECTIONS, "flower", FLOWER_PORT=port, **variables)
    until(lambda: not child.running or "Connected to" in child.log.read_text())
    assert child.running, child.log.read_text()
    return child, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30)


def test_flower_demands_its_login_and_lists_workers_queues_and_a_replay_s_result(site):
    child, flower = started(site, API_TOKEN=f"{TOKEN}\n")
    for path in ("/", "/tasks", "/api/workers", "/api/tasks", "/api/queues/length"):
        for login in (None, ("operator", "a"), ("b", "c d"), ("operator", ""), ("admin", TOKEN)):
            assert flower.get(path, auth=login).status_code == 401
    flower.auth = "operator", TOKEN

    def queues():
        return {one["name"]: one["messages"] for one in flower.get("/api/queues/length").json()["active_queues"]}

    site.append(msgspec.json.encode(event) for event in simulate(1, 2, 1, date(2025, 1, 2)))
    assert queues()["stats"] == 1
    site.worker(concurrency=1)
    until(lambda: "active_queues" in flower.get("/api/workers").json().get("worker-1@test", {}))
    until(lambda: queues() == dict.fromkeys(site.service.registry.queues, 0))
    site.cli("wait")

    site.sql("DELETE FROM learning_stats_daily")
    task = site.run("call", "projections.replay", "--kwargs", '{"user_id": "usr_1"}', program=CELERY).stdout.strip()
    info = until(lambda: (one := flower.get("/api/tasks").json().get(task, {})).get("state") == "SUCCESS" and one)
    assert info["name"] == "projections.replay"
    assert "usr_1" in info["result"]
    result = flower.get(f"/api/task/result/{task}").json()["result"]
    assert result["projectors"]["stats"]["rows_changed"] == len(site.rows("learning_stats_daily")) > 0

    child.stop()
    assert child.status == 0
    assert all(TOKEN not in json.loads(line)["message"] for line in child.log.read_text().splitlines())


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"BIND_HOST": "0.0.0.0", "API_TOKEN": " "}, "set API_TOKEN"),
        ({"API_TOKEN": "合言葉"}, "ASCII"),
        ({}, "FLOWER_PORT"),
    ],
)
def test_flower_says_why_it_will_not_listen(site, variables, cause):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        refused = site.run("flower", status=1, FLOWER_PORT=stranger.getsockname()[1], **variables)
    assert cause in refused.stderr
    assert "Traceback" not in refused.stderr
