"""The whole service on one machine, for as long as a `with` block lasts."""

import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from socket import socket
from typing import Self

from pydantic import SecretStr

from tasks.db.errors import Problem
from tasks.deploy.migrate import migrate
from workers.bootstrap import connect
from workers.local.stack.child import STOP_SECONDS, Child
from workers.local.stack.commands import CELERY, PROJECTIONS, WORKER, commands
from workers.local.stack.environment import child_environment, env_file_text
from workers.local.stack.files import write_private
from workers.local.stack.folder import locked
from workers.local.stack.interrupts import interruptibly
from workers.local.stack.processes import eventually
from workers.local.stack.servers import Postgres, Redis
from workers.local.stack.supervisor import supervising
from workers.local.stack.web import PORT_SETTINGS, WebServer
from workers.settings import Settings

__all__ = ["CELERY", "PROJECTIONS", "WEB", "WORKER", "Stack"]

READY_SECONDS = 120
WEB = tuple(PORT_SETTINGS)
_NEED_NO_DATABASE = ("beat", "flower")  # These start while the database is created and migrated.


class Stack:
    """Runs the service within a `with` block, and restarts any child that dies. Entering waits until it is ready.

    `children` has `postgres` and `redis`, unless the settings name other servers. It also has `worker`, `beat`, `api`,
    `flower` and, with Pub/Sub, `bridge`, except for the names in `without`. The commands in `extra` are added, and
    replace any child of the same name.

    Once entered, `settings` has both URLs and the token, `urls` has the addresses of `api` and `flower`, `environment`
    is the children's environment, and `service` is connected. If `quiet`, the children write to log files instead of
    this process's output. On exit, the service's processes get `drain_seconds` to finish before they are killed.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        quiet: bool = True,
        inherited: Mapping[str, str] = os.environ,
        without: Collection[str] = (),
        extra: Mapping[str, Sequence[str]] | None = None,
        drain_seconds: float = STOP_SECONDS,
    ) -> None:
        self.settings = settings
        self.folder = settings.projections_data_dir.absolute()
        self.env_file = self.folder / "env"
        self.children: dict[str, Child] = {}
        self._commands = {name: line for name, line in commands(settings).items() if name not in without}
        self._commands |= extra or {}
        self._listeners: dict[str, socket] = {}
        self._drain_seconds = drain_seconds
        self._quiet = quiet
        self._inherited = inherited

    def __enter__(self) -> Self:
        if token := self.settings.api_token:  # A secret that was read from a file often ends in a line break.
            self._set(api_token=SecretStr(token.get_secret_value().strip()))
        env_file_text(self.settings)  # Fail before anything starts if a value cannot go in the `env` file.
        with ExitStack() as cleanup:
            cleanup.enter_context(locked(self.folder))
            self._set(api_token=self.settings.api_token or self._saved("api-token"))
            self._set(token_secrets=self.settings.token_secrets or (self._saved("token-secret"),))
            self._run(self._own_servers(), cleanup)
            cleanup.callback(self.env_file.unlink, missing_ok=True)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def urls(self) -> dict[str, str]:
        return {name: child.url for name, child in self.children.items() if isinstance(child, WebServer)}

    def _set(self, **changes: object) -> None:
        self.settings = self.settings.model_copy(update=changes)

    def _saved(self, name: str) -> SecretStr:
        path = self.folder / name
        if not (path.exists() and path.read_text().strip()):
            write_private(path, secrets.token_hex(24))
        return SecretStr(path.read_text().strip())

    def _own_servers(self) -> dict[str, Child]:
        own: dict[str, Postgres | Redis] = {
            "redis_url": Redis(self.folder / "redis"),
            "database_url": Postgres(self.folder / "postgres"),
        }
        needed = {name: server for name, server in own.items() if server.is_needed_for(getattr(self.settings, name))}
        self._set(**{name: SecretStr(server.url) for name, server in needed.items()})
        return {server.name: server for server in needed.values()}

    def _write_env_file(self) -> None:
        write_private(self.env_file, env_file_text(self.settings, self.urls))

    def _own_processes(self) -> list[Child]:
        children = [self._child(name, command) for name, command in self._commands.items()]
        web = {child.name: child for child in children if isinstance(child, WebServer)}
        if web.keys() == set(WEB):  # For the console's link.
            web["api"].environment = {**self.environment, "FLOWER_URL": web["flower"].url}
        return children

    def _run(self, servers: Mapping[str, Child], cleanup: ExitStack) -> None:
        self.service = connect(self.settings)
        self.environment = child_environment(self.settings, self._inherited)
        children = self._own_processes()
        self._start_server(servers.get("redis"), cleanup)
        self._launch([child for child in children if child.name in _NEED_NO_DATABASE], cleanup)
        self._start_server(servers.get("postgres"), cleanup)
        cleanup.callback(self.service.database.close)
        interruptibly(lambda: migrate(self.service))
        self._launch(children, cleanup)
        self._wait_until_ready(children)
        cleanup.enter_context(supervising(self.children.values()))
        self._write_env_file()

    def _wait_until_ready(self, children: Sequence[Child]) -> None:
        for child in children:
            if child.name == "worker":
                self._wait_until_consuming(child)
            elif isinstance(child, WebServer):
                child.wait_until_ready()
                self._set(**{PORT_SETTINGS[child.name]: child.port})

    def _start_server(self, server: Child | None, cleanup: ExitStack) -> None:
        if server:
            self.children[server.name] = server
            cleanup.callback(server.stop)
            server.start()

    def _child(self, name: str, command: Sequence[str]) -> Child:
        # Python and Celery both import from the working directory, and the user's may have a `models` or a `tasks`.
        folder = self.folder / "run"
        if name not in WEB:
            return Child(name, folder, command, self.environment, quiet=self._quiet)
        address = self.settings.bind_host, getattr(self.settings, PORT_SETTINGS[name])
        listener = self._listeners.get(name)
        return WebServer(name, folder, command, self.environment, address, quiet=self._quiet, listener=listener)

    def _wait_until_consuming(self, child: Child) -> None:
        queues, served = set(self.service.registry.queues), self.service.heartbeats.served
        if not interruptibly(lambda: eventually(lambda: not child.running or served(queues) >= queues, READY_SECONDS)):
            causes = "".join(f": {cause}" for cause in set(self.service.heartbeats.faults(queues).values()))
            raise Problem(f"{child.name} was not consuming its queues after {READY_SECONDS} s{causes}")
        if not child.running:
            raise Problem(child.exit_report())

    def _launch(self, children: Sequence[Child], cleanup: ExitStack) -> None:
        """Start the children in parallel. They also stop in parallel, before any that were launched earlier."""
        for child in children:
            cleanup.callback(child.stop, self._drain_seconds)
        for child in children:
            cleanup.callback(child.ask_to_stop)
            self.children[child.name] = child
            child.launch()
