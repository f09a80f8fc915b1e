"""The service of one pytest session. Its public methods are what `projections_pytest` calls."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from typing import Any

import msgspec
import requests

from models.errors import Invalid
from models.events.unwrapping import Unwrapped
from tasks.db.database import APPLICATION_NAME
from tasks.db.errors import Problem
from tasks.deploy import registration
from tasks.deploy.migrate import migrate
from tasks.journal import entries
from tasks.outbox import waking
from tasks.projection import calendar
from tasks.reactions import status
from tasks.reactions.outbox import sink_name
from workers.bootstrap import connect
from workers.http import tokens
from workers.local.stack import forking
from workers.local.stack.ports import LOOPBACK
from workers.local.stack.servers import Redis
from workers.local.testing import clock, environment, reading, waiting
from workers.local.testing.postgres import QuickPostgres
from workers.local.testing.processes import Processes
from workers.local.testing.receiver import Receiver
from workers.local.testing.snapshot import Snapshot
from workers.settings import load_settings

_START_SECONDS = 120
_END_SESSIONS = """
    SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE application_name = %s AND pid <> pg_backend_pid()
"""


class Host:
    def __init__(self, cleanup: ExitStack, is_awaited: Callable[[], bool]) -> None:
        """`is_awaited` returns false once pytest has abandoned the call, as after Ctrl-C or a test's timeout."""
        self._cleanup, self._is_awaited = cleanup, is_awaited
        self._folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="projections-")))
        self._receiver = Receiver(self._folder)

    def start(self, modules: Sequence[str], variables: Mapping[str, str], folders: Sequence[str]) -> dict[str, str]:
        postgres, redis = QuickPostgres(self._folder / "postgres"), Redis(self._folder / "redis")
        environment.adopt(modules, variables, folders, DATABASE_URL=postgres.url, REDIS_URL=redis.url)
        os.chdir(self._folder)
        os.environ["PROJECTIONS_DATA_DIR"] = str(self._folder)
        self._service = connect(settings := load_settings())
        forking.start_server("workers.local.testing.preloaded")
        for server in (redis, postgres):
            self._cleanup.callback(server.stop)
            server.start()
        self._processes = Processes(self._service, self._folder)
        self._cleanup.callback(self._processes.kill)
        self._deploy()
        self._url = f"http://{LOOPBACK}:{settings.metrics_port}"
        self._api_token = tokens.api_token(settings).decode()
        secrets = {"api_token": self._api_token, "token_secret": settings.token_secrets[0].get_secret_value()}
        return {"url": self._url, "database_url": postgres.url, **secrets}

    def _deploy(self) -> None:
        service = self._service
        clock.install(service.database)
        migrate(service)
        clock.adapt_views(service.database)
        registration.take_over(service, service.registry.queues)
        for name in service.registry.reactions:  # A new reaction first scans its table, which is empty.
            waking.deliver(service, sink_name(name))
        self._snapshot = Snapshot(service.database)

    def reset(self) -> None:
        service = self._service
        self._processes.kill()
        # The servers may not have read all that the killed processes sent.
        self._until(lambda: service.database.value(_END_SESSIONS, [APPLICATION_NAME]), _START_SECONDS)
        service.broker.client_kill_filter(_type="normal", skipme=True)
        service.broker.flushall()
        self._snapshot.restore(service.database)
        self._receiver.clear()
        self._rejections, self._numbers = waiting.Rejections(service), count(1)
        self._processes.launch()
        self._until(self._processes.starting, _START_SECONDS)

    def _until(self, unfinished: Callable[[], object], timeout: float) -> None:
        started = monotonic()
        while cause := unfinished():
            if (waited := monotonic() - started) > timeout or not self._is_awaited():
                raise Problem(f"after {timeout:g} s, {cause}")
            sleep(min(0.01 + waited / 10, 0.1))

    def finish(self) -> str:
        """End a test's processes, and return their log."""
        self._processes.kill()
        return self._processes.log()

    def send(self, events: Sequence[tuple[str | bytes, bool]], timeout: float) -> Any:
        """Post the events. Each comes as its JSON text, and a flag that says whether the test gave it as a dict."""
        now = self.now()
        lines = [self._completed(text, now) if is_dict else text for text, is_dict in events]
        body = b"\n".join(line.encode() if isinstance(line, str) else line for line in lines)
        answer = self.request("POST", "/api/events", None, {"data": body, "timeout": timeout})
        if not answer.ok:
            raise Problem(answer.json()["detail"])
        if rejections := (receipt := answer.json())["rejections"]:
            raise Problem("\n".join(f"event {one['index'] + 1} was rejected: {one['reason']}" for one in rejections))
        return receipt

    def _completed(self, text: str | bytes, now: datetime) -> bytes:
        """Add `event_id` and `occurred_at` unless the event has them under any spelling.

        The ids rise, because events with the same time are ordered by id.
        """
        filled = {"event_id": f"sent-{next(self._numbers):06}", "occurred_at": now}
        with suppress(Invalid):
            sent = Unwrapped(msgspec.json.decode(text), {}, self._service.registry.parser.types).fields
            filled = {name: value for name, value in filled.items() if sent.get(name) is None}
        return msgspec.json.encode(msgspec.json.decode(text, type=dict[str, msgspec.Raw]) | filled)

    def wait(self, timeout: float) -> None:
        self._until(self._working, timeout)
        self._receiver.collect()
        self._rejections.check()

    def _working(self) -> str | None:
        self._processes.check()
        return waiting.unfinished(self._service)

    def rows(self, name: str, columns: Mapping[str, Any], timeout: float) -> list[dict[str, Any]]:
        return reading.rows(self._service, name, columns, timeout)

    def sql(self, statement: str, parameters: Any, timeout: float) -> list[dict[str, Any]]:
        return reading.sql(self._service, statement, parameters, timeout)

    def messages(self, notify: str | None) -> list[dict[str, Any]]:
        return self._receiver.messages(notify and self._declared("notify", notify))

    def mirrored(self, mirror: str) -> list[dict[str, Any]]:
        return self._receiver.rows(self._declared("mirror", mirror))

    def _declared(self, kind: str, name: str) -> str:
        if name not in (names := [one.name for one in self._service.registry.reactions.values() if one.kind == kind]):
            raise Problem(f"there is no {kind} {name!r}; the loaded modules declare {', '.join(names) or 'none'}")
        return name

    def now(self) -> datetime:
        return self._service.now()

    def move(self, where: timedelta | str, timeout: float) -> None:
        """Move the clock, stopping at each timer on the way, since a message is not sent after its `until`."""
        self.wait(timeout)
        service, now = self._service, self.now()
        target = now + where if isinstance(where, timedelta) else datetime.fromisoformat(where)
        if not target.tzinfo:
            raise Problem(f"{where} has no UTC offset; add Z or one such as +09:00")
        if target < now and entries.head(service.database):
            raise Problem(f"the clock is at {now:%F %T}Z, and cannot go back once there are events; move it first")
        stop = None
        while stop != target:
            timers = (one.next_at for one in status.status(service) if one.next_at and one.state != "paused")
            clock.set_to(service.database, stop := min([target, *timers]))
            calendar.record(service)
            self.wait(timeout)

    def token(self, scopes: Sequence[str], seconds: int, user_id: str | None, groups: list[str] | None) -> str:
        claims = None if groups is None else tokens.read_groups(self._service.registry.groups, groups)
        return tokens.mint(self._service.settings, scopes, seconds, user_id, None, claims)

    def request(self, method: str, path: str, token: str | None, options: dict[str, Any]) -> requests.Response:
        token = self._api_token if token is None else token
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | options.pop("headers", {})
        with requests.Session() as session, self._rejections.answered() if method.upper() == "POST" else nullcontext():
            session.trust_env = False
            url, options["stream"] = f"{self._url}/{path.lstrip('/')}", True
            with session.request(method, url, headers=headers, **options) as answer:
                if answer.headers.get("Content-Type", "").startswith("text/event-stream"):
                    raise Problem(f"{path} is a stream, which never ends; read it from `projections.url` yourself")
                _ = answer.content
        return answer

    def run(self, arguments: Sequence[str], folder: str, expected: int, timeout: float) -> str:
        with self._rejections.answered():
            return self._processes.run(arguments, Path(folder), expected, timeout)
