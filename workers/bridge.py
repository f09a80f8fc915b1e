"""The bridge process: a relay for each subscription, until SIGTERM or Ctrl-C."""

import logging
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Thread

from tasks import bridges, journal, registration
from tasks.errors import Outage
from tasks.pubsub.client import PubSub
from tasks.pubsub.relay import Relay
from tasks.pubsub.subscription import Subscription
from tasks.service import Service
from workers import bootstrap, probe
from workers.logs import configure_logging

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_REPORT_SECONDS = 3.0


def run_bridge() -> None:
    stopping = _stop_on_signals()
    service = bootstrap.service()
    configure_logging(service.settings)
    with PubSub(service.settings) as pubsub:
        append = partial(journal.append, service)
        relays = [
            Relay(Subscription(pubsub, path), append, service.settings.batch_size) for path in pubsub.subscriptions
        ]
        if _wait_for_database(service, stopping):
            _run(service, relays, stopping)


def _stop_on_signals() -> Callable[[], bool]:
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    return lambda: bool(received)


def _wait_for_database(service: Service, stopping: Callable[[], bool]) -> bool:
    said = False
    while not stopping():
        try:
            registration.check(service)
            return True
        except Outage as outage:
            if not said:
                log.warning("%s; waiting for it", outage)
            said = True
            probe.turn()
            time.sleep(0.5)
    return False


def _run(service: Service, relays: list[Relay], stopping: Callable[[], bool]) -> None:
    for relay in relays:
        log.info("pulling from %s", relay.subscription.path)
        relay.start()
    # In a thread of its own, so that a database that hangs cannot hold up a shutdown.
    Thread(target=_keep_reporting, args=[service, relays, stopping], daemon=True).start()
    try:
        while not stopping():
            _raise_if_hopeless(relays)
            probe.turn()
            time.sleep(_TICK_SECONDS)
        log.info("stopping once what was pulled is appended and acked")
    finally:
        for relay in relays:
            relay.stop()
        for relay in relays:
            relay.drain()
    log.info("stopped")


def _raise_if_hopeless(relays: list[Relay]) -> None:
    """A bridge that is refused everywhere from the start is set up wrong. Any other keeps trying."""
    for relay in relays:
        if relay.crash:
            raise relay.crash
    problems = [None if relay.ever_pulled else relay.problems.get("pull") for relay in relays]
    refusals = [problem for problem in problems if problem and not isinstance(problem, Outage)]
    if len(refusals) == len(relays):
        raise refusals[0]


def _keep_reporting(service: Service, relays: list[Relay], stopping: Callable[[], bool]) -> None:
    reported: list[tuple[str, str | None]] = []
    due = 0.0
    while not stopping():
        states = [(each.subscription.path, each.problem) for each in relays if each.ever_pulled or each.problem]
        if states != reported or time.monotonic() >= due:
            reported, due = states, time.monotonic() + _REPORT_SECONDS
            with suppress(Outage):
                for subscription, problem in states:
                    bridges.report(service, subscription, problem)
        time.sleep(_TICK_SECONDS)
