"""Celery with one task and one transaction per event and projector. A table of handled ids makes it safe to repeat."""

import os
import sys
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import psycopg2
from celery import Celery

from benchmarks.checking import Fingerprint, check
from benchmarks.ground import ROOT, Ground
from benchmarks.parser import PARSER
from benchmarks.peers import one_event
from models.events.message import Message
from workers.local.stack.child import Child

app = Celery("task_per_event", broker=os.environ.get("REDIS_URL"), changes={"task_acks_late": True})


@cache
def _connection() -> Any:
    return psycopg2.connect(os.environ["DATABASE_URL"])


@app.task(name="handle", ignore_result=True)
def handle(projector: str, event_type: str, key: str, text: str) -> None:
    event = PARSER.codec.decode(event_type, text)
    with _connection() as connection, connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_advisory_xact_lock(hashtext(%s)); INSERT INTO handled VALUES (%s, %s) ON CONFLICT DO NOTHING",
            [f"{projector} {key}", projector, event.event_id],
        )
        if cursor.rowcount:
            one_event.apply(cursor, one_event.PROJECTORS[projector], event)


def run(ground: Ground, file: Path, expected: Fingerprint) -> float:
    with ground.preloaded() as service:
        service.database.run("CREATE TABLE handled (projector text, event_id text, PRIMARY KEY (projector, event_id))")
        urls = {
            "DATABASE_URL": service.settings.database,
            "REDIS_URL": service.settings.broker,
            "PYTHONPATH": str(ROOT),
        }
        line = [
            sys.executable,
            "-m",
            "celery",
            "-A",
            __name__,
            "worker",
            "-c",
            "4",
            "--without-gossip",
            "--without-mingle",
        ]
        worker = Child("task-per-event", ground.folder / "peer", line, os.environ | urls)
        sender = Celery(broker=service.settings.broker, set_as_current=False)
        worker.start()
        try:
            while not sender.control.ping(timeout=0.3):
                sleep(0.1)
            started, sent = perf_counter(), _send(sender, file)
            while service.database.value("SELECT count(*) FROM handled") < sent:
                sleep(0.1)
            seconds = perf_counter() - started
        finally:
            worker.kill()
        check(service, expected)
    return seconds


def _send(sender: Celery, file: Path) -> int:
    sent, now = 0, datetime.now(UTC)
    with sender.producer_or_acquire() as producer:
        for line in file.read_bytes().splitlines():
            parsed = PARSER.parse(Message(line), now)
            for name, projector in one_event.PROJECTORS.items():
                if type(parsed.event) in projector.folds:
                    arguments = [name, parsed.event_type, parsed.ordering_key, parsed.text]
                    sender.send_task("handle", arguments, producer=producer, ignore_result=True)
                    sent += 1
    return sent
