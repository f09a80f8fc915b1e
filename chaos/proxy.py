"""The proxies through which the service reaches PostgreSQL and Redis, so that a fault can silence its connections.

Each proxy is a process. As a thread here, it would delay every round trip behind the publisher and the doubles.
"""

import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from tests.doubles import proxy
from workers.local.stack.child import Child
from workers.local.stack.servers import Postgres, Redis

ROOT = Path(__file__).parent.parent
_OPEN_FILES = 24_000  # The proxy keeps every socket until it ends.


class Proxy(Child):
    """The log has the proxy's port, and then two ports for each connection: the server's view, and the client's."""

    def __init__(self, server: Postgres | Redis) -> None:
        command = (sys.executable, "-m", "chaos.proxy", str(server.port))
        super().__init__(f"{server.name}-proxy", server.folder, command, os.environ | {"PYTHONPATH": str(ROOT)})
        self._server = server

    @property
    def url(self) -> str:
        return self._server.url.replace(f":{self._server.port}/", f":{self._ports()[0]}/")

    def ready(self) -> bool:
        return bool(self._ports())

    def client_ports(self) -> dict[int, int]:
        """Each client's own port, by the port that the server sees."""
        ports = self._ports()
        return dict(zip(ports[1::2], ports[2::2], strict=False))

    def lose_connections(self) -> None:
        os.kill(self.pid, signal.SIGUSR1)

    def _ports(self) -> list[int]:
        return [int(word) for word in self.log.read_text().split() if word.isdigit()] if self.log else []


class _Logging(proxy.Proxy):
    def _link(self, client: socket.socket) -> None:
        super()._link(client)
        with suppress(OSError):  # The server is down.
            print(self._sockets[-1].getsockname()[1], client.getpeername()[1], flush=True)


def _serve(port: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, _OPEN_FILES) if most > 0 else _OPEN_FILES, most))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    serving = _Logging(f"tcp://{proxy.LOOPBACK}:{port}/")
    print(urlsplit(serving.url).port, flush=True)
    while signal.sigwait([signal.SIGUSR1]):
        serving.lose_connections()


if __name__ == "__main__":
    _serve(sys.argv[1])
