"""`GET /livez` for the processes that serve no HTTP of their own: a worker, beat and the bridge.

It reports only whether the process's main loop still sends heartbeats, because a stalled loop is all that a restart can
fix. The heartbeats continue during lag, and while the process waits for PostgreSQL or Redis.
"""

import math
import os
import socket
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import Event, Thread
from time import monotonic

from redis import RedisError

from tasks.db.errors import Problem
from tasks.runtime.service import Service

_heartbeat_at = -math.inf


def heartbeat() -> None:
    """Record that the process is alive. The main loop calls this, and so does any loop that waits for a server."""
    global _heartbeat_at
    _heartbeat_at = monotonic()


class Probe(ThreadingTCPServer):
    """Serves on background threads from its creation until it is closed."""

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
        os.register_at_fork(after_in_child=self.socket.close)  # Otherwise pool processes would hold the port.
        Thread(target=self.serve_forever, daemon=True).start()
        Thread(target=self._heartbeat_during_outages, daemon=True).start()

    def alive(self) -> bool:
        """Celery beat sends a heartbeat only when a periodic task is due, so its interval is added to the limit."""
        limit = self._service.timing.loop_stall + self._service.settings.flush_interval_seconds
        return monotonic() - _heartbeat_at < limit

    def close(self) -> None:
        self._closed.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: object) -> None:
        """Print nothing when a client disconnects."""

    def _heartbeat_during_outages(self) -> None:
        """Celery suspends its loop while the broker is down, without a signal, and that must not count as a stall."""
        while not self._closed.wait(self._service.timing.loop_ping):
            try:
                self._service.broker.ping()
            except RedisError:
                heartbeat()


class _Answer(BaseHTTPRequestHandler):
    server: Probe
    timeout = 5

    def do_GET(self) -> None:
        self.send_response_only(404 if self.path != "/livez" else 200 if self.server.alive() else 503)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """Do not log probes: these plain lines would break the JSON log."""
