"""Without API_TOKEN the server keeps to loopback, and to requests that no other site made."""

import socket

import pytest

from tests.events import recalled
from tests.site import PROJECTIONS, until
from tests.workers.http.serving import answer, client, refusal, serving
from workers.local.stack.ports import free_port


@pytest.fixture(scope="module")
def api(site):
    with serving(site, token="") as api:
        yield api


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.test", "Origin": "http://other.test"},
        {"Host": "127.0.0.1.other.test:80"},
    ],
)
def test_another_site_can_neither_read_nor_write(site, api, headers):
    assert "no other site" in refusal(api.get("/api/status", headers=headers), 403)
    assert "no other site" in refusal(api.post("/api/events", json=recalled(), headers=headers), 403)
    assert site.rows("projection_engine.journal") == []


@pytest.mark.parametrize("host", ["localhost:9092", "127.0.0.1", "[::1]:9092"])
def test_its_own_page_and_a_terminal_are_answered(api, host):
    own_page = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
    assert answer(api.get("/api/status", headers=own_page))["database_connected"]
    assert answer(api.get("/api/status", headers={"Host": host}))["database_connected"]


@pytest.fixture
def taken_port(monkeypatch):
    """If a refusal below were missing, the server would still listen nowhere."""
    monkeypatch.setattr("workers.http.server.configure_logging", lambda _: None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield str(listener.getsockname()[1])


@pytest.mark.parametrize(
    ("host", "token", "cause"),
    [("0.0.0.0", "", "API_TOKEN is not set"), ("0.0.0.0", " \n", "API_TOKEN is not set"), ("127.0.0.1", "", "in use")],
)
def test_it_says_why_it_will_not_listen(new_site, taken_port, host, token, cause):
    site = new_site(BIND_HOST=host, API_TOKEN=token, METRICS_PORT=taken_port)
    assert cause in site.cli("serve", status=1).stderr


@pytest.mark.slow
def test_flower_too_answers_no_other_name_and_cannot_be_framed(site):
    child = site.start("flower", *PROJECTIONS, "flower", FLOWER_PORT=(port := free_port()))
    until(lambda: not child.running or "Flower listens" in child.log.read_text())
    with client(f"http://127.0.0.1:{port}", token=None) as flower:
        for host in ("other.test", f"localhost.other.test:{port}", "127.0.0.1.other.test"):
            assert flower.get("/tasks/datatable", headers={"Host": host}).status_code == 403
        for host in (f"localhost:{port}", "127.0.0.1", f"[::1]:{port}"):
            page = flower.get("/", headers={"Host": host})
            assert (page.status_code, page.headers["content-security-policy"]) == (200, "frame-ancestors 'none'")
