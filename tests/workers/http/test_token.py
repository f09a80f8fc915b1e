"""Who is answered when API_TOKEN is set."""

import re

import pytest

from tests.workers.http.serving import TOKEN, answer, client, refusal


@pytest.fixture(scope="module")
def stranger(api):
    with client(api.base_url, token=None) as stranger:
        yield stranger


@pytest.mark.parametrize("sent", [None, "Bearer", "Bearer wrong", f"Bearer {TOKEN}x", f"Basic {TOKEN}", b"Bearer \xff"])
def test_no_api_route_answers_without_it(stranger, sent):
    paths = answer(stranger.get("/openapi.json"))["paths"]
    assert {path for path in paths if not path.startswith("/api/")} == {"/health", "/livez", "/metrics"}
    routes = [(method, re.sub(r"\{\w+\}", "1", path)) for path in paths for method in paths[path] if "/api/" in path]
    assert len(routes) > 20
    for method, path in routes:
        response = stranger.request(method, path, headers={"Authorization": sent} if sent else {})
        assert "API_TOKEN" in refusal(response, 401), (method, path)
        assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("path", ["/%61pi/status", "/api%2Fstatus", "/static/%2E%2E/guard.py", "/API/status"])
def test_another_spelling_of_a_path_gets_no_further(stranger, path):
    assert stranger.get(path).status_code in (401, 404)


@pytest.mark.parametrize("path", ["/", "/docs", "/static/main.js", "/health", "/livez", "/metrics"])
def test_probes_and_pages_are_open_and_tell_browsers_to_keep_to_this_origin(stranger, path):
    response = stranger.get(path)
    assert response.status_code == 200
    assert TOKEN not in response.text
    assert {"default-src 'self'", "frame-ancestors 'none'"} < set(
        response.headers["content-security-policy"].split("; ")
    )


@pytest.mark.parametrize("path", ["/health", "/metrics"])
def test_probes_need_it_under_a_name_that_is_not_loopback(stranger, path):
    assert stranger.get(path, headers={"Host": "other.test"}).status_code == 401
    assert stranger.get(path, headers={"Host": "other.test", "Authorization": f"bearer {TOKEN}"}).status_code == 200


def test_no_other_origin_is_given_leave_to_send_it(stranger):
    asked = {"Origin": "http://other.test", "Access-Control-Request-Method": "POST"}
    response = stranger.options("/api/events", headers=asked)
    assert response.status_code == 401
    assert not [name for name in response.headers if name.startswith("access-control")]
