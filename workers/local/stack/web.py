"""The children that serve HTTP: each on its usual port if that is free, and otherwise on another."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from socket import socket

import psutil

from tasks.db.errors import Problem
from workers.local.stack.child import Child
from workers.local.stack.ports import LOOPBACK, free_port

PORT_SETTINGS = {"api": "metrics_port", "flower": "flower_port"}
_EVERYWHERE = {"0.0.0.0": LOOPBACK, "::": "::1"}


class WebServer(Child):
    def __init__(
        self,
        name: str,
        folder: Path,
        command: Sequence[str],
        environment: Mapping[str, str],
        address: tuple[str, int],
        *,
        quiet: bool,
        listener: socket | None = None,
    ) -> None:
        """With a `listener`, the child serves that socket, and connections queue on it while the child is down."""
        super().__init__(name, folder, command, environment, quiet=quiet)
        self.host, usual = address
        self._listener = listener
        self.port: int = listener.getsockname()[1] if listener else free_port(usual, self.host)

    @property
    def url(self) -> str:
        host = _EVERYWHERE.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    def ready(self) -> bool:
        """Check the process's own sockets, because a request could reach another process that took the port first."""
        with suppress(psutil.Error):
            sockets = psutil.Process(self.pid).net_connections("tcp")
            return any(one.status == psutil.CONN_LISTEN and one.laddr[1:] == (self.port,) for one in sockets)
        return False

    def wait_until_ready(self) -> None:
        """Retry on another port if the first was lost, as when two stacks start together and pick the same port."""
        try:
            super().wait_until_ready()
        except Problem:
            if self._listener:
                raise
            lost, self.port = self.port, free_port(self.port, self.host)
            if self.port == lost:
                raise
            self.launch()
            super().wait_until_ready()

    def _launch(self) -> None:
        self.environment = {**(self.environment or {}), PORT_SETTINGS[self.name].upper(): str(self.port)}
        if self._listener:
            self._spawn([*self.command, "--listener=0"], self._listener.fileno(), cwd=self.folder, env=self.environment)
        else:
            super()._launch()
