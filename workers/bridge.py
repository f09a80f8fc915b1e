"""The bridge process: a relay for each subscription, until SIGTERM or Ctrl-C."""

import logging
import signal
import time
from collections.abc import Callable
from threading import Thread

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_fixed

from tasks.broker import troubles
from tasks.broker.troubles import Trouble
from tasks.db.errors import Outage, Problem
from tasks.deploy import registration
from tasks.ingest import intake
from tasks.pubsub.client import PubSub
from tasks.pubsub.extension import record_heartbeat
from tasks.pubsub.relay import Relay
from tasks.pubsub.subscription import Subscription
from tasks.runtime.service import Service
from workers import bootstrap, liveness
from workers.logs import configure_logging
from workers.settings import Settings

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2


def run_bridge() -> None:
    stopping = _stop_on_signals()
    service = bootstrap.service()
    configure_logging(service.settings)
    with PubSub(service.settings_as(Settings)) as pubsub:
        relays = [
            Relay(Subscription(pubsub, path), intake.Appender(service), service.settings.batch_size, service.timing)
            for path in pubsub.subscriptions
        ]
        _wait_for_database(service, stopping)
        if not stopping():
            _run(service, relays, stopping)


def _stop_on_signals() -> Callable[[], bool]:
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    return lambda: bool(received)


def _wait_for_database(service: Service, stopping: Callable[[], bool]) -> None:
    def waiting(attempt: RetryCallState) -> None:
        liveness.heartbeat()
        if attempt.outcome and attempt.attempt_number == 1:
            log.warning("%s; waiting for it", attempt.outcome.exception())

    for attempt in Retrying(retry=retry_if_exception_type(Outage), wait=wait_fixed(0.5), after=waiting):
        with attempt:
            if not stopping():
                registration.check(service)


def _run(service: Service, relays: list[Relay], stopping: Callable[[], bool]) -> None:
    for relay in relays:
        log.info("pulling from %s", relay.subscription.path)
        relay.start()
        # Reports have their own thread, so that a database that hangs cannot delay a shutdown.
        Thread(target=_keep_reporting, args=[service, relay, stopping], daemon=True).start()
    try:
        while not stopping():
            _raise_if_fatal(relays)
            liveness.heartbeat()
            time.sleep(_TICK_SECONDS)
        log.info("stopping once what was pulled is appended and acked")
    finally:
        for relay in relays:
            relay.stop()
        for relay in relays:
            relay.drain()
    log.info("stopped")


def _raise_if_fatal(relays: list[Relay]) -> None:
    """Exit on a bug in a relay, or if Pub/Sub refuses the first pull of every subscription: the settings are wrong."""
    for relay in relays:
        if relay.crash:
            raise relay.crash
    problems = [None if relay.ever_pulled else relay.problems.get("pull") for relay in relays]
    refusals = [problem for problem in problems if problem and not isinstance(problem, Outage)]
    if len(refusals) == len(relays):
        raise refusals[0]


def _keep_reporting(service: Service, relay: Relay, stopping: Callable[[], bool]) -> None:
    """Report every few seconds, and at once when the relay's problem changes."""
    reported, due = None, 0.0
    while not stopping():
        problem = relay.problem
        if (relay.ever_pulled or problem) and (problem != reported or time.monotonic() >= due):
            _report(service, relay.subscription.path, problem, recovered=bool(reported and not problem))
            if unchecked := relay.unchecked:
                trouble, seconds = Trouble(troubles.WAITING, None, unchecked), 2 * service.timing.bridge_report
                troubles.record(service.broker, f"waiting {relay.subscription.path}", trouble, seconds)
            reported, due = problem, time.monotonic() + service.timing.bridge_report
        time.sleep(_TICK_SECONDS)


def _report(service: Service, subscription: str, problem: str | None, *, recovered: bool) -> None:
    """Record the heartbeat in PostgreSQL. A problem also goes to Redis, since PostgreSQL may be its cause."""
    broker, name = service.broker, f"bridge {subscription}"
    if problem:
        troubles.record(broker, name, Trouble("bridge", None, problem), service.timing.bridge_silence)
    elif recovered:
        troubles.clear(broker, name)
    try:
        record_heartbeat(service, subscription, problem)
    except Problem as failure:
        if not problem:
            cause = f"cannot record its heartbeat: {failure}"
            troubles.record(broker, name, Trouble("bridge", None, cause), 2 * service.timing.bridge_report)
