"""`GET /livez` for the processes that serve no HTTP of their own: a worker, beat and the bridge.

It says whether the process's main loop turns, which is all that a restart can mend. Lag does not stop the loop, and
waiting for PostgreSQL or Redis counts as a turn.
"""

import math
import os
import socket
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import Event, Thread
from time import monotonic

from redis import RedisError

from tasks.errors import Problem
from tasks.service import Service

STALLED_SECONDS = 90  # Well over Celery's longest pause between two attempts to reach the broker.
_PING_SECONDS = 1

_turned_at = -math.inf


def turn() -> None:
    """The main loop calls this, and so does whatever it waits in."""
    global _turned_at
    _turned_at = monotonic()


class Probe(ThreadingTCPServer):
    """Answers from threads of its own, from now until it is closed."""

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, service: Service) -> None:
        host, port = service.settings.bind_host.strip("[]"), service.settings.metrics_port
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._service = service
        self._closed = Event()
        try:
            super().__init__((host, port), _Answer)
        except OSError as error:
            raise Problem(f"cannot listen on {host}:{port} ({error.strerror}); set BIND_HOST or METRICS_PORT") from None
        os.register_at_fork(after_in_child=self.socket.close)  # Or a pool's process would keep the port.
        Thread(target=self.serve_forever, daemon=True).start()
        Thread(target=self._excuse_outages, daemon=True).start()

    def alive(self) -> bool:
        """Beat's loop shows itself only when a round is due."""
        return monotonic() - _turned_at < STALLED_SECONDS + self._service.settings.flush_interval_seconds

    def close(self) -> None:
        self._closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """A prober that hangs up is no news."""

    def _excuse_outages(self) -> None:
        """Celery stops its loop while the broker is away, and has no hook for that."""
        while not self._closed.wait(_PING_SECONDS):
            try:
                self._service.presence.broker.ping()
            except RedisError:
                turn()


class _Answer(BaseHTTPRequestHandler):
    server: Probe
    timeout = 5

    def do_GET(self) -> None:
        self.send_response_only(404 if self.path != "/livez" else 200 if self.server.alive() else 503)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """The log is JSON, and not for probes."""
