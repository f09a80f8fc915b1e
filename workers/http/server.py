"""The server process."""

import logging
import socket
import sys
from contextlib import suppress

import uvicorn

from tasks import entries, registration
from tasks.errors import Outage, Problem
from tasks.service import Service
from tasks.settings import Settings
from workers import bootstrap
from workers.http.app import create_app
from workers.http.frames import OWN_NAMES
from workers.http.guard import is_loopback, token_of
from workers.http.routes.live import SLOW_CLIENT_SECONDS
from workers.logs import configure_logging

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 3
_KEEP_ALIVE_SECONDS = 75  # Longer than a client or a proxy keeps an idle connection, so that it is they who close it.


def run_server() -> None:
    service = bootstrap.service()
    configure_logging(service.settings)
    if taken := OWN_NAMES & set(service.registry.live):
        raise Problem(f"a live projector cannot be named {min(taken)}, which /api/live uses itself; rename it")
    with _listen(service.settings) as listener:
        config = uvicorn.Config(
            create_app(service, _head(service)),
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            lifespan="on",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        host, port = listener.getsockname()[:2]
        log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.bind_host.strip("[]"), settings.metrics_port
    if not token_of(settings) and not is_loopback(host):
        raise Problem(f"BIND_HOST is {host}, which others can reach, but API_TOKEN is not set; set it to a long secret")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise Problem(f"cannot listen on {host}:{port} ({error.strerror}); set BIND_HOST or METRICS_PORT") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":  # Closing waits for unsent bytes, which a client that has stopped reading never takes.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 3 * SLOW_CLIENT_SECONDS * 1000)
    return listener


def _head(service: Service) -> int | None:
    """A server starts without its database, to say that it is away."""
    try:
        registration.check(service)
        return entries.head(service.database)
    except Outage as outage:
        log.warning("%s", outage)
        return None
