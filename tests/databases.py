"""The tests' PostgreSQL, which is tuned to make and drop a database for each test."""

import hashlib
import hmac
import shutil
import tempfile
import uuid
from base64 import b64encode
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import psycopg2

from workers.local.stack.servers import Postgres

# Without fsync, a commit still survives `kill -9` of the server, though not a crash of the machine.
SETTINGS = {
    "fsync": "off",
    "full_page_writes": "off",
    "shared_buffers": "32MB",  # Making and dropping a database each scan all of them.
    "max_wal_size": "128MB",
}
MEMORY = Path("/dev/shm")
ROOM_NEEDED = 2**30  # A container's /dev/shm often holds only 64 MB.


@contextmanager
def disposable_postgres():
    """It keeps its files in memory where there is room, which halves the cost of a database."""
    in_memory = MEMORY.is_dir() and shutil.disk_usage(MEMORY).free > ROOM_NEEDED
    with tempfile.TemporaryDirectory(prefix="projections-tests-", dir=MEMORY if in_memory else None) as folder:
        server = Postgres(Path(folder), **SETTINGS)
        server.start()
        try:
            administer(server, f"ALTER ROLE CURRENT_USER PASSWORD '{_quick_verifier(server.password)}'")
            yield server
        finally:
            server.stop()  # A server that is killed leaves its shared memory behind.


def _quick_verifier(password):
    """The password as SCRAM stores it (RFC 5802), with one round of hashing. The usual 4,096 double a login's cost."""
    salt = b"salt"
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 1)
    client_key, server_key = (hmac.digest(salted, name, "sha256") for name in (b"Client Key", b"Server Key"))
    parts = (b64encode(part).decode() for part in (salt, hashlib.sha256(client_key).digest(), server_key))
    return "SCRAM-SHA-256$1:{}${}:{}".format(*parts)


def administer(server, sql):
    _connection_to(server.url, server.pid).cursor().execute(sql)


@lru_cache(maxsize=1)
def _connection_to(url, _pid):
    """A server that was restarted has another pid, and so gets a new connection."""
    connection = psycopg2.connect(url)
    connection.autocommit = True
    return connection


def url_of(server, database):
    return f"{server.url.rpartition('/')[0]}/{database}"


@contextmanager
def copy_of(server, template):
    """Gives the URL of a new database."""
    name = f"test_{uuid.uuid4().hex}"
    # Before version 15, copying the files is the only strategy.
    strategy = "STRATEGY FILE_COPY" if int((server.data / "PG_VERSION").read_text()) >= 15 else ""
    administer(server, f"CREATE DATABASE {name} TEMPLATE {template} {strategy}")
    try:
        yield url_of(server, name)
    finally:
        administer(server, f"DROP DATABASE {name} WITH (FORCE)")
