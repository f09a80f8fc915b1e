"""Real PostgreSQL and Redis servers, each in a folder of its own, on a loopback port, behind a password."""

import os
import secrets
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psycopg2
import redis
from pydantic import SecretStr

from tasks.db.errors import Problem
from workers.local.stack.child import Child
from workers.local.stack.files import try_lock, write_private
from workers.local.stack.ports import LOOPBACK, free_port
from workers.local.stack.processes import eventually, find
from workers.local.stack.programs import postgres_account, postgres_programs, redis_program

POSTGRES_USER = "projections"
POSTGRES_SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",  # A socket's path holds only about 100 bytes.
    "fsync": "on",
    "synchronous_commit": "on",
    "max_connections": "200",
    "shared_buffers": "256MB",
    "work_mem": "16MB",
    "wal_buffers": "16MB",
    "max_wal_size": "1GB",  # Also bounds what is replayed after a crash.
    "jit": "off",
    "timezone": "UTC",
    "log_checkpoints": "off",
    "log_error_verbosity": "terse",  # A failing row, and the statement that wrote it, may hold personal values.
    "log_min_error_statement": "panic",
}
LEFTOVER_SECONDS = 30


class Server(Child):
    """A server that keeps its password and its port in its folder, so that its URL survives a restart."""

    @cached_property
    def password(self) -> str:
        return self._load("password") or self._save("password", secrets.token_hex(24))

    @cached_property
    def port(self) -> int:
        return int(self._save("port", str(free_port(int(self._load("port") or 0)))))

    def is_needed_for(self, url: SecretStr | None) -> bool:
        """True if no URL is set, or if it is this server's own, as after sourcing the `env` file of an earlier run."""
        password = self._load("password")
        return url is None or (bool(password) and f":{password}@{LOOPBACK}:" in url.get_secret_value())

    def _load(self, name: str) -> str:
        path = self.folder / name
        return path.read_text(encoding="ascii") if path.exists() else ""

    def _save(self, name: str, value: str) -> str:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(self.folder / name, value)
        return value


class Redis(Server):
    """Redis without persistence. It holds only wake-ups, so every start may begin empty."""

    def __init__(self, folder: Path) -> None:
        super().__init__("redis", folder)

    @property
    def url(self) -> str:
        return f"redis://:{self.password}@{LOOPBACK}:{self.port}/0"

    def ready(self) -> bool:
        with suppress(redis.RedisError), redis.Redis.from_url(self.url, socket_timeout=2) as client:
            return bool(client.ping())
        return False

    def _launch(self) -> None:
        self._save("redis.conf", f'bind {LOOPBACK}\nport {self.port}\nrequirepass {self.password}\nsave ""\n')
        self._spawn([str(redis_program()), "./redis.conf"], cwd=self.folder, env={"LC_ALL": "C"})


class Postgres(Server):
    stop_signal = signal.SIGINT  # Fast shutdown: it does not wait for clients to leave.
    orphan_signal = signal.SIGQUIT  # Immediate shutdown, which also ends the backends.

    def __init__(self, folder: Path, **settings: str) -> None:
        super().__init__("postgres", folder)
        self.data = self.folder / "data"
        self.settings = POSTGRES_SETTINGS | settings

    @property
    def url(self) -> str:
        return f"postgresql://{POSTGRES_USER}:{self.password}@{LOOPBACK}:{self.port}/postgres"

    @property
    def programs(self) -> Path:
        """The folder of the PostgreSQL programs, including `pg_dump` and `psql`, whose version matches the data."""
        version = self.data / "PG_VERSION"
        return postgres_programs(int(version.read_bytes())) if version.exists() else postgres_programs()

    def ready(self) -> bool:
        try:
            psycopg2.connect(self.url, connect_timeout=2, sslmode="disable").close()
        except psycopg2.OperationalError as error:
            if "password authentication failed" in str(error):
                raise Problem(f"PostgreSQL in {self.data} refuses the password in {self.folder / 'password'}") from None
            return False
        return True

    def _launch(self) -> None:
        if not self.data.exists():
            self._initialise()
        settings = [f"--{name}={value}" for name, value in {**self.settings, "port": self.port}.items()]
        with _locked(self.data) as (path, options):
            self._remove_stale_pid_file()
            self._spawn([str(self.programs / "postgres"), "-D", path, *settings], **options)

    def _initialise(self) -> None:
        """Run initdb in a temporary folder and rename that, so that an interrupted start leaves no partial cluster."""
        draft = self.folder / "data.new"
        if draft.exists():
            with _locked(draft):
                shutil.rmtree(draft)
        draft.mkdir(mode=0o700)
        initdb = [str(self.programs / "initdb"), f"--username={POSTGRES_USER}", "--auth=scram-sha-256"]
        with _locked(draft) as (path, options), tempfile.TemporaryFile(buffering=0) as password:
            password.write(self.password.encode())
            password.seek(0)
            os.fchown(password.fileno(), options.get("user", -1), -1)
            command = [*initdb, "--encoding=UTF8", "--locale=C", "--pwfile=/dev/stdin", "-D", path]
            if self.settings["fsync"] == "off":
                command.append("--no-sync")
            self.run(command, stdin=password, **options)
        draft.rename(self.data)

    def _remove_stale_pid_file(self) -> None:
        """PostgreSQL would take a zombie, or an unrelated process with the old pid, for a running server."""
        pid_file = self.data / "postmaster.pid"
        with suppress(FileNotFoundError, ValueError):
            pid, _, started_at, *_ = pid_file.read_bytes().splitlines()
            if find(int(pid), int(started_at)):
                return
        pid_file.unlink(missing_ok=True)


@contextmanager
def _locked(data: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Lock a data folder, and give the path and the `subprocess` options with which PostgreSQL can open it.

    Every process of the server inherits the descriptor, so the lock is free only when the last of them has gone. The
    descriptor also gives the user `nobody` access when a parent folder, such as /root, denies it.
    """
    account = postgres_account()
    descriptor = os.open(data, os.O_RDONLY)
    try:
        if not eventually(lambda: try_lock(descriptor), LEFTOVER_SECONDS):
            raise Problem(f"another PostgreSQL is still using {data}; stop it first")
        if account and data.stat().st_uid == 0:  # New, or copied by root.
            for path in (*data.rglob("*"), data):
                os.chown(path, account["user"], account["group"], follow_symlinks=False)
        location = f"/proc/self/fd/{descriptor}" if sys.platform == "linux" else str(data)
        yield location, {"cwd": "/", "env": {"LC_ALL": "C"}, "pass_fds": [descriptor], **account}
    finally:
        os.close(descriptor)
