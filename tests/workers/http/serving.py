"""The real app under uvicorn on a thread, which starts in a fraction of the time that a process takes."""

import json
import os
import socket
from contextlib import contextmanager
from threading import Thread
from unittest import mock

import httpx
import uvicorn

from tasks import entries
from tests.site import PATIENCE_SECONDS, until
from workers import bootstrap
from workers.http.app import create_app

TOKEN = "open sesame"
HOSTILE_IDS = [
    "<img src=x onerror=window.hacked=1>",
    "'\"`; DROP TABLE item_mapping; --",
    "a/b/../due",
    "..",
    "-",
    "100%25 %s ?#&+\\",
    " line\nbreak\r\n\n",
    "猫\u202e🐈",
    "__proto__",
    "x" * 200,
]


def client(url, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_SECONDS, trust_env=False, verify=False)


@contextmanager
def serving(site, token=TOKEN, **variables):
    """Gives a client that has the token. Commands for workers go through `bootstrap`, so one server runs at a time."""
    environment = site.environment(API_TOKEN=token, **variables)
    with mock.patch.dict(os.environ, environment), socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bootstrap.forget()
        service = bootstrap.service()
        app = create_app(service, entries.head(service.database))
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
        thread = Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            with client(f"http://127.0.0.1:{listener.getsockname()[1]}", token) as api:
                yield api
        finally:
            server.should_exit = True
            thread.join()
            service.database.close()
            bootstrap.forget()


def answer(response, status=200):
    assert response.status_code == status, response.text
    return response.json()


def refusal(response, status):
    return answer(response, status)["detail"]


@contextmanager
def listening(api, headers=None, **query):
    """The frames of `/api/live` after `ready`, each a dict of its fields."""
    with api.stream("GET", "/api/live", params=query, headers=headers) as response:
        assert response.status_code == 200, response.read()
        frames = _frames(response)
        assert next(frames)["event"] == "ready"
        yield frames


def _frames(response):
    rest = b""
    for chunk in response.iter_bytes():
        *blocks, rest = (rest + chunk).split(b"\n\n")
        for block in blocks:
            fields = dict(line.split(": ", 1) for line in block.decode().split("\n"))
            if "data" in fields:
                yield fields | {"data": json.loads(fields["data"])}
