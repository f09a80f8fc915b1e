"""What Pub/Sub adds to the engine: the bridges' health, and copying dead letters to their topic."""

from collections.abc import Sequence
from functools import partial
from math import inf

from tasks.outbox.policy import Pace, Policy
from tasks.outbox.sink import Destination, Round, Sink
from tasks.outbox.waking import Delivering, wake_up
from tasks.projection import sink_letters
from tasks.pubsub.settings import PubSubSettings
from tasks.runtime.extension import Finding, Report
from tasks.runtime.service import Service
from tasks.runtime.timing import Timing
from tasks.runtime.wakeups import MAINTENANCE_QUEUE

TOPIC = "the dead-letter topic"
_PUBLISHING = "the publishing of dead letters"
_LETTERS_AT_A_TIME = 8  # This many of the largest events, with the most attributes, fit in one request.
_METRICS = {
    "subscription_connected": (("subscription",), "1 if a bridge pulls from the subscription."),
    "bridge_silent_seconds": (("subscription",), "Time since a bridge last reported; +Inf if none ever has."),
    "unpublished_dead_letters": ((), "Dead letters that wait to be copied to the dead-letter topic."),
}

_RECORD = """
    INSERT INTO projection_engine.bridges (subscription, problem, reported_at) VALUES (%s, %s, now())
    ON CONFLICT (subscription) DO UPDATE SET problem = excluded.problem, reported_at = excluded.reported_at
"""
_LATEST = """
    SELECT problem, extract(epoch FROM now() - reported_at)::float
    FROM projection_engine.bridges WHERE subscription = %s
"""


class PubSubExtension(Delivering):
    def __init__(self, settings: PubSubSettings) -> None:
        super().__init__(
            after_dead_letter=[wake_up(TOPIC, MAINTENANCE_QUEUE)] if settings.uses_pubsub else [],
            metrics=_METRICS,
            default_fields={"subscription_connected": False if settings.subscriptions else None},
        )
        self._settings = settings

    def destinations(self, service: Service) -> Sequence[Destination]:
        policy = Policy(last_delay=service.settings.flush_interval_seconds)
        sinks = [Sink(_PUBLISHING, _take, policy, sink_letters.FIRST_UNPUBLISHED)]
        topic = Destination(TOPIC, MAINTENANCE_QUEUE, sinks, service.timing.task_slice)
        return [topic] if self._settings.uses_pubsub else []

    def report(self, service: Service) -> Report:
        report = Report()
        if self._settings.uses_pubsub:
            waiting = sink_letters.waiting_to_be_published(service.database)
            report.findings += waiting.findings(service.timing, _PUBLISHING, MAINTENANCE_QUEUE)
            report.samples.append(("unpublished_dead_letters", (), waiting.count))
        for path in self._settings.subscriptions:
            problem, silent = service.database.row(_LATEST, [path]) or (None, inf)
            fault = _fault(service.timing, path, problem, silent)
            report.findings += [fault] if fault else []
            report.samples += ("subscription_connected", (path,), not fault), ("bridge_silent_seconds", (path,), silent)
            report.fields["subscription_connected"] = not fault and report.fields.get("subscription_connected", True)
        return report


def _take(service: Service, _: Pace) -> Round:
    from tasks.pubsub import dead_letters  # Google's libraries are large, so only a process that needs them loads them.

    letters = sink_letters.unpublished(service.database, _LETTERS_AT_A_TIME)
    return Round([[letters]], partial(dead_letters.publish, service), more=True) if letters else Round()


def _fault(timing: Timing, subscription: str, problem: str | None, silent_seconds: float) -> Finding | None:
    if silent_seconds == inf:
        return Finding("degraded", f"no bridge has pulled from {subscription} yet; run `projections bridge`")
    if silent_seconds > timing.bridge_silence:
        return Finding("degraded", f"the bridge for {subscription} has been silent for {silent_seconds:.0f} s")
    return Finding.because("degraded", f"the bridge for {subscription} is not pulling", problem) if problem else None


def record_heartbeat(service: Service, subscription: str, problem: str | None) -> None:
    """Record a bridge's heartbeat. It goes to PostgreSQL, because a bridge keeps working without Redis."""
    service.database.run(_RECORD, [subscription, problem])
