"""The tests' PostgreSQL, which is tuned to make and drop a database for each test."""

import shutil
import tempfile
import uuid
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import psycopg2

from workers.local.testing.postgres import QuickPostgres

MEMORY = Path("/dev/shm")
ROOM_NEEDED = 2**30  # A container's /dev/shm often holds only 64 MB.


@contextmanager
def disposable_postgres():
    """It keeps its files in memory where there is room, which halves the cost of a database."""
    in_memory = MEMORY.is_dir() and shutil.disk_usage(MEMORY).free > ROOM_NEEDED
    with tempfile.TemporaryDirectory(prefix="projections-tests-", dir=MEMORY if in_memory else None) as folder:
        server = QuickPostgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()  # A server that is killed leaves its shared memory behind.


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
