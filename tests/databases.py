"""The tests' PostgreSQL, which is tuned to make and drop a database for each test."""

import shutil
import tempfile
import uuid
from contextlib import closing, contextmanager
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
            yield server
        finally:
            server.kill()


def administer(server, sql):
    with closing(psycopg2.connect(server.url)) as connection:
        connection.autocommit = True
        connection.cursor().execute(sql)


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
