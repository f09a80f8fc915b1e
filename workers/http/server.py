"""The server process."""

import logging
import resource
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn

from tasks.db.errors import Outage, Problem
from tasks.deploy import registration
from tasks.journal import entries
from tasks.runtime.service import Service
from tasks.runtime.settings import EngineSettings
from tasks.runtime.timing import Timing
from workers import bootstrap
from workers.http import tokens
from workers.http.app import create_app
from workers.http.frames import OWN_NAMES
from workers.http.guard import is_loopback
from workers.http.protocol import Protocol, SocketProtocol
from workers.logs import configure_logging

log = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 3
_MAX_HEADER_BYTES = 160 * 2**10  # An unwrapped push has up to 100 attributes of 1,280 bytes as headers.
_UNSENT_BYTES = 2**15  # The kernel would otherwise buffer megabytes for each client that does not read.


def run_server(descriptor: int | None = None) -> None:
    service = bootstrap.service()
    configure_logging(service.settings)
    # Each stream needs a file descriptor.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # Uvicorn's log line for a WebSocket would include the query, which has users' ids.
    logging.getLogger("uvicorn.error").addFilter(lambda record: '"WebSocket %s"' not in str(record.msg))
    if taken := OWN_NAMES & set(service.registry.live):
        raise Problem(f"a live projector cannot be named {min(taken)}, which /api/live uses itself; rename it")
    with _listen(service.settings, descriptor) as listener:
        config = uvicorn.Config(
            create_app(service, _head(service)),
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            **connection_options(service.timing),
            lifespan="on",
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        host, port = listener.getsockname()[:2]
        log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def connection_options(timing: Timing) -> dict[str, Any]:
    websockets = {"ws": SocketProtocol, "ws_max_size": 16_384, "ws_per_message_deflate": False}
    http = {"http": partial(Protocol, timing, {}), "h11_max_incomplete_event_size": _MAX_HEADER_BYTES}
    return {**http, "timeout_keep_alive": timing.http_keep_alive, **websockets}


def _listen(settings: EngineSettings, descriptor: int | None) -> socket.socket:
    host, port = settings.bind_host.strip("[]"), settings.metrics_port
    if not tokens.are_required(settings) and not is_loopback(host):
        raise Problem(f"BIND_HOST is {host}, which others can reach, but API_TOKEN is not set; set it to a long secret")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        is_given = descriptor is not None
        listener = socket.socket(fileno=descriptor) if is_given else socket.create_server((host, port), family=family)
    except OSError as error:
        raise Problem(f"cannot listen on {host}:{port} ({error.strerror}); set BIND_HOST or METRICS_PORT") from None
    set_socket_options(listener, settings.timing)
    return listener


def set_socket_options(listener: socket.socket, timing: Timing) -> None:
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":  # Closing a socket waits for unsent bytes, which a stalled client never reads.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(3 * timing.slow_client * 1000))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


def _head(service: Service) -> int | None:
    """The journal's head, or None during an outage. The server starts anyway, so that /health can report the outage."""
    try:
        registration.check(service)
        return entries.head(service.database)
    except Outage as outage:
        log.warning("%s", outage)
        return None
