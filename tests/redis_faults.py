"""The ways in which a real Redis refuses work while it runs. Each takes the server, and lasts for a `with` block."""

import socket
from contextlib import contextmanager

from redis import Redis

from tests.site import until


@contextmanager
def configured(server, **settings):
    with Redis.from_url(server.url, single_connection_client=True) as client:
        before = client.config_get(*settings)
        for name, value in settings.items():
            client.config_set(name, value)
        try:
            yield client
        finally:
            for name, value in before.items():
                client.config_set(name, value)


def full(server):
    return configured(server, maxmemory=1)


@contextmanager
def read_only(server):
    with Redis.from_url(server.url) as client, socket.socket() as absent_primary:
        absent_primary.bind(("127.0.0.1", 0))
        client.replicaof(*absent_primary.getsockname())
        try:
            yield
        finally:
            client.replicaof("NO", "ONE")


@contextmanager
def unable_to_save(server):
    (obstacle := server.folder / "dump.rdb").mkdir()
    try:
        with configured(server, save="3600 1") as client:
            client.bgsave()
            until(lambda: client.info("persistence")["rdb_last_bgsave_status"] == "err")
            yield
    finally:
        obstacle.rmdir()


@contextmanager
def with_another_password(server):
    with configured(server, requirepass="another") as client:
        for kind in ("normal", "pubsub"):
            client.client_kill_filter(_type=kind, skipme=True)
        yield


@contextmanager
def stopped(server):
    server.kill()
    try:
        yield
    finally:
        server.start()


# Each with the words that name it.
REFUSALS = {
    full: "it is full (at `maxmemory`)",
    read_only: "it is a read-only replica",
    unable_to_save: "cannot save to its disk",
    with_another_password: "it refuses the login",
}
