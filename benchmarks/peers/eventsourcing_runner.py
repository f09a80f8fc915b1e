"""The `eventsourcing` library: an application that records the events, and its ProjectionRunner on PostgreSQL.

As its documentation advises, the view is a tracking recorder that writes each event's rows and its tracking record in
one transaction. One projection keeps all the read models, and events are saved a thousand at a time by a process of
their own, both of which are in its favour.
"""

from collections import Counter
from datetime import UTC, datetime
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any
from urllib.parse import urlsplit
from uuid import NAMESPACE_URL, uuid5

from eventsourcing.application import Application
from eventsourcing.domain import DomainEvent
from eventsourcing.persistence import Tracking
from eventsourcing.postgres import PostgresTrackingRecorder
from eventsourcing.projection import Projection, ProjectionRunner

from benchmarks.checking import Fingerprint, check
from benchmarks.ground import Ground
from benchmarks.parser import PARSER
from benchmarks.peers import one_event
from models.events.envelope import Event
from models.events.message import Message

_SAVED_AT_A_TIME = 1000


class Received(DomainEvent):
    event_type: str
    text: str


class Learning(Application):
    pass


class ReadModels(PostgresTrackingRecorder):
    def apply(self, event: Event, tracking: Tracking) -> None:
        with self.datastore.transaction(commit=True) as cursor:
            self._insert_tracking(cursor, tracking)
            for projector in one_event.PROJECTORS.values():
                if type(event) in projector.folds:
                    one_event.apply(cursor, projector, event)


class Projecting(Projection[ReadModels]):
    name = "projecting"

    def process_event(self, domain_event: Any, tracking: Tracking) -> None:
        self.view.apply(PARSER.codec.decode(domain_event.event_type, domain_event.text), tracking)


def run(ground: Ground, file: Path, expected: Fingerprint) -> float:
    with ground.preloaded() as service:
        url = urlsplit(service.settings.database)
        login = {
            "DBNAME": url.path[1:],
            "HOST": url.hostname,
            "PORT": url.port,
            "USER": url.username,
            "PASSWORD": url.password,
        }
        env = {"PERSISTENCE_MODULE": "eventsourcing.postgres"} | {
            f"POSTGRES_{name}": str(value) for name, value in login.items()
        }
        context = get_context("spawn")
        ready = context.Barrier(2)
        with ProjectionRunner(
            application_class=Learning, projection_class=Projecting, view_class=ReadModels, env=env
        ) as runner:
            saver = context.Process(target=_save, args=[env, file, ready])
            saver.start()
            events = len(file.read_bytes().splitlines())
            ready.wait(60)
            started = perf_counter()
            runner.wait(events, timeout=600)
            seconds = perf_counter() - started
            saver.join()
        check(service, expected)
    return seconds


def _save(env: dict[str, str], file: Path, ready: Any) -> None:
    application, versions, now = Learning(env), Counter[str](), datetime.now(UTC)
    ready.wait(60)
    lines = file.read_bytes().splitlines()
    for start in range(0, len(lines), _SAVED_AT_A_TIME):
        events = []
        for line in lines[start : start + _SAVED_AT_A_TIME]:
            parsed = PARSER.parse(Message(line), now)
            versions[key := parsed.ordering_key] += 1
            stream = {"originator_id": uuid5(NAMESPACE_URL, key), "originator_version": versions[key]}
            events.append(Received(**stream, timestamp=now, event_type=parsed.event_type, text=parsed.text))
        application.save(*events)
    application.close()
