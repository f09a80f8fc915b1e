"""The demo's temporary stack, which shares nothing with the user's, and the check of its results."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from tempfile import TemporaryDirectory

import msgspec

from models.events.message import Message
from tasks.db.errors import Problem
from tasks.ingest import intake
from tasks.journal import entries, lookup
from tasks.operations import verification
from tasks.queries.waits import wait_for_projectors
from tasks.runtime.service import Service
from workers.bootstrap import registry_of
from workers.local.emulator import run_emulator
from workers.local.simulation import Event
from workers.local.stack.processes import eventually
from workers.local.stack.stack import Stack
from workers.logs import configure_logging
from workers.settings import is_setting, load_settings

TIMEOUT_SECONDS = 120
# The demo keeps only these of the user's settings. Any other could point it at the user's data.
_KEPT = {"bind_host", "metrics_port", "flower_port", "api_token"}
_LIBRARIES = ("CELERY_", "PG", "GOOGLE_")


@dataclass(frozen=True)
class Demo:
    stack: Stack
    deliver: Callable[[list[Message]], object]

    def send(self, events: Sequence[Event]) -> None:
        self.deliver([Message(msgspec.json.encode(event)) for event in events])

    def play(self, events: Sequence[Event]) -> None:
        """Send the events, and wait until the read models show them all."""
        service = self.stack.service
        distinct = len({event["event_id"] for event in events})
        self.send(events)
        if not eventually(lambda: entries.head(service.database) >= distinct, TIMEOUT_SECONDS):
            raise Problem(f"only {entries.head(service.database):,} of {distinct:,} events reached the journal")
        wait_for_projectors(service, TIMEOUT_SECONDS)


@contextmanager
def running(say: Callable[[str], object]) -> Iterator[Demo]:
    """Run the demo's stack. This replaces the process's environment, so that commands called here find that stack."""
    with ExitStack() as cleanup:
        _forget_the_users_settings()
        folder = cleanup.enter_context(TemporaryDirectory(prefix="projections-demo-"))
        os.environ.update(PROJECTIONS_DATA_DIR=folder, TMPDIR=folder, NO_GCE_CHECK="true")
        configure_logging(load_settings())
        publish = _through_emulator(cleanup, say)
        stack = cleanup.enter_context(Stack(load_settings(), drain_seconds=0))
        yield Demo(stack, publish or partial(intake.append, stack.service))


def _forget_the_users_settings() -> None:
    for name in list(os.environ):
        if (is_setting(name) and name.lower() not in _KEPT) or name.startswith(_LIBRARIES):
            del os.environ[name]


def _through_emulator(cleanup: ExitStack, say: Callable[[str], object]) -> Callable[[list[Message]], None] | None:
    try:
        host = cleanup.enter_context(run_emulator())
    except Problem as problem:
        say(f"Events go straight to the journal: {problem}")
        return None
    from tasks.pubsub import admin, client, publishing  # Google's libraries are slow to load.

    os.environ.update(PUBSUB_EMULATOR_HOST=host, PUBSUB_PROJECT_ID="demo")
    pubsub = cleanup.enter_context(client.PubSub(load_settings()))
    admin.set_up(pubsub)
    say("Events go through Google's Pub/Sub emulator and the bridge.")
    return partial(publishing.publish, pubsub, registry_of(load_settings()).parser)


def prove(service: Service, events: Sequence[Event]) -> verification.VerifyReport:
    """Check that the journal holds each sent event exactly once, and that the tables pass `verify`."""
    sent = {event["event_id"] for event in events}
    journaled = [one.event_id for one in lookup.identities(service.database, range(entries.head(service.database) + 1))]
    if sorted(journaled) != sorted(sent):
        raise Problem(f"the proof failed: the journal's {len(journaled):,} events are not the {len(sent):,} sent")
    report = verification.verify(service)
    if report.differing:
        first = report.differences[0]
        raise Problem(
            f"the proof failed: {report.differing:,} differences from the journal, "
            f"the first in {first['projector']} for {first['ordering_key']}"
        )
    return report
