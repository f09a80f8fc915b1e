"""Run Flower in this process, because its command line would split a password at commas and show it to `ps`."""

import logging
from contextlib import suppress
from typing import Any

from flower.app import Flower
from flower.options import options
from flower.urls import settings as web_settings
from tornado.httputil import HTTPHeaders
from tornado.ioloop import PeriodicCallback
from tornado.web import ErrorHandler, OutputTransform

from tasks.db.errors import Problem
from tasks.runtime.settings import EngineSettings
from workers.celery import app
from workers.http import tokens
from workers.http.guard import is_loopback
from workers.local.stack.interrupts import interrupt_on_signals
from workers.logs import configure_logging

log = logging.getLogger(__name__)

USER = "operator"
KEPT_TASKS = 10_000
KEPT_WORKERS = 500
_NEW_WORKER_MS = 2000
_NOT_LOOPBACK = r"(?!(localhost|127(\.[0-9]+){3}|\[::1\])$).*"


class _DenyFraming(OutputTransform):
    """Prevents clickjacking: the browser remembers the login, and Flower has a Shut Down button."""

    def transform_first_chunk(
        self, status_code: int, headers: HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, HTTPHeaders, bytes]:
        headers["Content-Security-Policy"] = "frame-ancestors 'none'"
        return status_code, headers, chunk


def run_flower(settings: EngineSettings) -> None:
    configure_logging(settings)
    logging.getLogger("tornado.access").setLevel(logging.ERROR)
    logging.getLogger("flower.inspector").setLevel(logging.ERROR)  # It warns when no worker has started yet.
    interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        flower = _listen(settings)
        PeriodicCallback(lambda: _inspect_new_workers(flower), _NEW_WORKER_MS).start()
        try:
            flower.start()
        finally:
            flower.stop()


def _listen(settings: EngineSettings) -> Any:
    options.address, options.port = settings.bind_host, settings.flower_port
    options.max_tasks, options.max_workers = KEPT_TASKS, KEPT_WORKERS
    options.enable_events = False  # The workers are already configured to send events.
    app.conf.broker_use_ssl = app.connection().ssl  # Flower reads TLS options from this setting, not from the URL.
    try:
        options.basic_auth = _logins(settings)
        flower = Flower(capp=app, options=options, **web_settings)
        flower.add_transform(_DenyFraming)
        if not options.basic_auth:  # Against DNS rebinding, whose requests carry the other site's host name.
            flower.add_handlers(_NOT_LOOPBACK, [(".*", ErrorHandler, {"status_code": 403})])
        port = flower.start_http_server()
    except OSError as error:
        address = f"{settings.bind_host}:{settings.flower_port}"
        raise Problem(f"cannot listen on {address}: {error.strerror}; change BIND_HOST or FLOWER_PORT") from None
    log.info("Flower listens on %s port %d", settings.bind_host, port)
    return flower


def _logins(settings: EngineSettings) -> list[str]:
    token = tokens.api_token(settings)
    if not token and settings.token_secrets:
        raise Problem("TOKEN_SECRETS is set, but only API_TOKEN opens Flower; set that too")
    if not token and not is_loopback(settings.bind_host):
        raise Problem(f"BIND_HOST {settings.bind_host} reaches beyond this machine, so set API_TOKEN")
    if not token.isascii():
        raise Problem("API_TOKEN has a character outside ASCII, which Flower's login cannot take")
    return [f"{USER}:{token.decode()}"] if token else []


def _inspect_new_workers(flower: Any) -> None:
    """Flower inspects only the workers that run when it starts, and would never list the queues of later ones."""
    for name, worker in list(flower.events.state.workers.items()):
        if worker.alive and "active_queues" not in flower.workers.get(name, {}):
            flower.update_workers(name)
