"""Flower, set up in this process: its own options would split a password at its commas, or show it to `ps`."""

import logging
from contextlib import suppress
from importlib import import_module
from typing import Any

from flower.app import Flower
from flower.options import options
from flower.urls import settings as web_settings
from tornado.httputil import HTTPHeaders
from tornado.ioloop import PeriodicCallback
from tornado.web import ErrorHandler, OutputTransform

from tasks.errors import Problem
from tasks.settings import Settings
from workers.celery import app
from workers.http.guard import is_loopback, token_of
from workers.logs import configure_logging
from workers.stack.interrupts import interrupt_on_signals

log = logging.getLogger(__name__)

USER = "operator"
KEPT_TASKS = 10_000
KEPT_WORKERS = 500
_NEW_WORKER_MS = 2000
_NOT_LOOPBACK = r"(?!(localhost|127(\.[0-9]+){3}|\[::1\])$).*"


class _Unframed(OutputTransform):
    """A browser keeps the login, so a page that framed Flower could lead a click to Shut Down."""

    def transform_first_chunk(
        self, status_code: int, headers: HTTPHeaders, chunk: bytes, finishing: bool
    ) -> tuple[int, HTTPHeaders, bytes]:
        headers["Content-Security-Policy"] = "frame-ancestors 'none'"
        return status_code, headers, chunk


def run_flower(settings: Settings) -> None:
    configure_logging(settings)
    logging.getLogger("tornado.access").setLevel(logging.ERROR)
    logging.getLogger("flower.inspector").setLevel(logging.ERROR)  # It warns when no worker has started yet.
    import_module("celeryconfig")  # Before Celery looks for one in the working directory.
    interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        flower = _listening(settings)
        PeriodicCallback(lambda: _inspect_new_workers(flower), _NEW_WORKER_MS).start()
        try:
            flower.start()
        finally:
            flower.stop()


def _listening(settings: Settings) -> Any:
    options.address, options.port = settings.bind_host, settings.flower_port
    options.max_tasks, options.max_workers = KEPT_TASKS, KEPT_WORKERS
    options.enable_events = False  # The workers send them unasked.
    try:
        options.basic_auth = _logins(settings)
        flower = Flower(capp=app, options=options, **web_settings)
        _keep_other_sites_out(flower)
        port = flower.start_http_server()
    except OSError as error:
        address = f"{settings.bind_host}:{settings.flower_port}"
        raise Problem(f"cannot listen on {address}: {error.strerror}; change BIND_HOST or FLOWER_PORT") from None
    log.info("Flower listens on %s port %d", settings.bind_host, port)
    return flower


def _keep_other_sites_out(flower: Any) -> None:
    flower.add_transform(_Unframed)
    if not options.basic_auth:  # Another site can point a name of its own at 127.0.0.1, but requests then carry it.
        flower.add_handlers(_NOT_LOOPBACK, [(".*", ErrorHandler, {"status_code": 403})])


def _logins(settings: Settings) -> list[str]:
    token = token_of(settings)
    if not token and not is_loopback(settings.bind_host):
        raise Problem(f"BIND_HOST {settings.bind_host} reaches beyond this machine, so set API_TOKEN")
    if not token.isascii():
        raise Problem("API_TOKEN has a character outside ASCII, which Flower's login cannot take")
    return [f"{USER}:{token.decode()}"] if token else []


def _inspect_new_workers(flower: Any) -> None:
    """Flower itself asks only those that run when it starts, and would never list the others' queues."""
    for name, worker in list(flower.events.state.workers.items()):
        if worker.alive and "active_queues" not in flower.workers.get(name, {}):
            flower.update_workers(name)
