"""The real app under uvicorn on a thread, which starts in a fraction of the time that a process takes."""

import json
import os
import socket
import time
from contextlib import contextmanager
from threading import Thread
from unittest import mock

import httpx
import jwt
import uvicorn
from websockets.sync.client import connect

from tasks.journal import entries
from tests.site import PATIENCE_SECONDS, until
from tests.workers.http.conformance import conforming
from workers import bootstrap
from workers.http.app import create_app, generic_schema
from workers.http.server import connection_options, set_socket_options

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
SECRETS = ["the first secret which signs: " + "1" * 8, "an older secret that is still valid: " + "2" * 8]


def bearing(scope, secret=SECRETS[0], **claims):
    """Headers with a token, as an app's backend would mint it."""
    token = jwt.encode({"exp": time.time() + 86_400, "scope": scope} | claims, secret, "HS256")
    return {"Authorization": f"Bearer {token}"}


def client(url, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_SECONDS, trust_env=False, verify=False)


@contextmanager
def serving(site, token=TOKEN, **variables):
    """Gives a client that has the token. Commands for workers go through `bootstrap`, so one server runs at a time."""
    environment = site.environment(**{"API_TOKEN": token, "TOKEN_SECRETS": ",".join(SECRETS) * bool(token)} | variables)
    with mock.patch.dict(os.environ, environment), socket.create_server(("127.0.0.1", 0)) as listener:
        bootstrap.forget()
        service = bootstrap.service()
        set_socket_options(listener, service.timing)
        app = create_app(service, entries.head(service.database))
        options = connection_options(service.timing)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, **options))
        thread = Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            until(lambda: server.started)
            with client(f"http://127.0.0.1:{listener.getsockname()[1]}", token) as api:
                api.event_hooks["response"] = [conforming(json.loads(json.dumps(generic_schema())))]
                yield api
        finally:
            server.should_exit = True
            thread.join()
            service.database.close()
            bootstrap.forget()


def answer(response, status=200):
    assert response.status_code == status, response.text
    return response.json()


def result(response, status=200):
    """An action's answer without its `outcome`, which must say that it worked."""
    found = answer(response, status)
    assert found.pop("outcome")["ok"]
    return found


def refusal(response, status):
    return answer(response, status)["detail"]


@contextmanager
def listening(api, headers=None, **query):
    """The frames of `/api/live` after `ready`, each a dict of its fields."""
    with api.stream("GET", "/api/live", params=query, headers=headers) as response:
        assert response.status_code == 200, response.read()
        frames = frames_of(response)
        assert next(frames)["event"] == "ready"
        yield frames


@contextmanager
def socket_to(api, query, token=TOKEN):
    """As a browser would connect. Gives the connection, and its messages."""
    with connect(f"{api.base_url}/api/live/ws?{query}".replace("http", "ws", 1), proxy=None, max_size=None) as link:
        link.send(json.dumps({"token": token}))
        yield link, iter(lambda: json.loads(link.recv(PATIENCE_SECONDS)), None)


def frames_of(response):
    rest = b""
    for chunk in response.iter_bytes():
        *blocks, rest = (rest + chunk).split(b"\n\n")
        for block in blocks:
            fields = dict(line.split(": ", 1) for line in block.decode().split("\n"))
            if "data" in fields:
                yield fields | {"data": json.loads(fields["data"])}
