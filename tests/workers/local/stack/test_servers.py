import os
import stat
from contextlib import closing
from pathlib import Path

import psutil
import psycopg2
import pytest
import redis

from tasks.db.errors import Problem
from workers.local.stack import programs
from workers.local.stack.processes import is_alive
from workers.local.stack.servers import Postgres, Redis


def query(url, statement):
    with closing(psycopg2.connect(url)) as connection, connection, connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    folder.chmod(0o700)
    return folder


@pytest.fixture(scope="module")
def awkward(private):
    return private / 'it\'s a "long" $path 長' / ("x" * 150)


@pytest.fixture(scope="module")
def server(awkward):
    (awkward / "data.new" / "left by a start that was cut short").mkdir(parents=True)
    postgres = Postgres(awkward)
    postgres.start()
    yield postgres
    postgres.stop()


def test_postgres_keeps_its_data_in_a_private_folder_with_an_awkward_path(server, private, awkward):
    (table_file,) = query(server.url, "CREATE TABLE here (n int); SELECT pg_relation_filepath('here')")
    assert (awkward / "data" / table_file).is_file()
    assert stat.S_IMODE(private.stat().st_mode) == 0o700


def test_postgres_is_durable_and_listens_only_on_loopback(server):
    names = ("fsync", "synchronous_commit", "server_encoding", "listen_addresses", "unix_socket_directories")
    assert [query(server.url, f"SHOW {name}")[0] for name in names] == ["on", "on", "UTF8", "127.0.0.1", ""]


def test_postgres_needs_its_password(server):
    with pytest.raises(psycopg2.OperationalError, match="password authentication failed"):
        psycopg2.connect(server.url.replace(server.password, "guess"))
    assert stat.S_IMODE((server.folder / "password").stat().st_mode) == 0o600


def test_a_commit_survives_a_crash_of_the_whole_server(server):
    url = server.url
    query(url, "CREATE TABLE kept AS SELECT 7 AS n; SELECT 1")
    processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
    server.kill()
    assert not any(map(is_alive, processes))
    server.start()
    assert query(url, "SELECT n FROM kept") == (7,)


def test_postgres_starts_although_a_stranger_has_its_old_pid(server):
    psutil.Process(server.pid).kill()
    server.stop()
    pid_file = server.data / "postmaster.pid"
    _, folder, _, *rest = pid_file.read_text().splitlines()
    neighbour = Postgres(server.folder.with_name("neighbour"))  # Of the same account, or PostgreSQL would not mind.
    neighbour.start()
    try:
        pid_file.write_text("\n".join([str(neighbour.pid), folder, "1000000000", *rest]))
        server.start()
        assert query(server.url, "SELECT 1") == query(neighbour.url, "SELECT 1") == (1,)
    finally:
        neighbour.stop()


def test_data_is_opened_by_the_major_version_that_made_it(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "fetched", lambda package, major: Path(f"/{package}-{major}"))
    monkeypatch.setattr("workers.local.stack.servers.postgres_programs", programs.postgres_programs.__wrapped__)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "PG_VERSION").write_text("99\n")
    assert Postgres(tmp_path).programs == Path("/postgresql-99")


@pytest.mark.parametrize(
    ("installed", "chosen"),
    [
        ({"a/redis-server": "6.0.16"}, "fetched/redis-server"),
        ({"a/redis-server": "6.0.16", "b/redis-server": "6.2.0"}, "b/redis-server"),
        ({"a/redis-server": "6.0.16", "a/valkey-server": "10.0.1"}, "a/valkey-server"),
    ],
)
def test_a_redis_older_than_6_2_is_passed_over(tmp_path, monkeypatch, caplog, installed, chosen):
    for name, version in installed.items():
        (program := tmp_path / name).parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\necho Redis server v={version} sha=00000000:0 malloc=jemalloc-5.2.1\n")
        program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/a:{tmp_path}/b")
    monkeypatch.setattr(programs, "fetched", lambda package: tmp_path / "fetched")
    assert programs.redis_program.__wrapped__() == tmp_path / chosen
    assert caplog.messages == [
        f"Passing over {tmp_path}/a/redis-server, which is version 6.0; Redis 6.2 or later is needed"
    ]


def test_redis_needs_its_password_and_keeps_its_url_across_a_crash(awkward):
    server = Redis(awkward.with_name("redis"))
    server.start()
    try:
        url = server.url
        with pytest.raises(redis.AuthenticationError):
            redis.Redis.from_url(url.replace(f":{server.password}@", "")).ping()
        server.kill()
        server.start()
        assert redis.Redis.from_url(url).config_get("bind") == {"bind": "127.0.0.1"}
        assert Redis(server.folder).password == server.password
        assert Redis(server.folder).port != server.port  # The port it kept is taken.
    finally:
        server.stop()


@pytest.mark.parametrize("plant", [lambda path: path.symlink_to(path.parent), lambda path: path.mkdir(0o777)])
def test_programs_are_never_run_from_a_folder_that_others_control(tmp_path, monkeypatch, plant):
    monkeypatch.setattr(programs, "cache_candidates", lambda: [tmp_path / "cache"])
    umask = os.umask(0)
    plant(tmp_path / "cache")
    os.umask(umask)
    with pytest.raises(Problem, match="only you can write"):
        programs.cache_folder()
