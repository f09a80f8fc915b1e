import json
import socket
from datetime import date

import httpx
import msgspec
import pytest
import trustme

from tests.events import recalled
from tests.site import PATIENCE_SECONDS, until
from workers.local.simulation import simulate
from workers.local.stack.ports import free_port
from workers.local.stack.programs import redis_program
from workers.local.stack.stack import CELERY, PROJECTIONS

pytestmark = pytest.mark.slow

TOKEN = "a,b:c d"


def started(site, **variables):
    port = free_port()
    child = site.start("flower", *PROJECTIONS, "flower", FLOWER_PORT=port, **variables)
    until(lambda: not child.running or "Connected to" in child.log.read_text())
    assert child.running, child.log.read_text()
    return child, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_SECONDS)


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


def test_flower_reads_the_queues_from_a_redis_whose_certificate_authority_is_in_the_url(site, tmp_path):
    authority, port, ca, own = trustme.CA(), free_port(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    tls = ["--tls-port", str(port), "--tls-cert-file", str(own), "--tls-key-file", str(own), "--tls-auth-clients", "no"]
    server = site.start("redis", str(redis_program()), "--bind", "127.0.0.1", "--port", "0", "--save", "", *tls)
    until(lambda: not server.running or "Ready to accept" in server.log.read_text())
    assert server.running, server.log.read_text()
    site.configure(REDIS_URL=f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={ca}")
    site.append([recalled()])

    _, flower = started(site, API_TOKEN=TOKEN)

    lengths = flower.get("/api/queues/length", auth=("operator", TOKEN))
    assert lengths.status_code == 200, lengths.text
    assert {"name": "stats", "messages": 1} in lengths.json()["active_queues"]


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
