"""What Pub/Sub adds to the engine: the bridges' health, and copying dead letters to their topic."""

from math import inf
from typing import Any

from tasks.pubsub.settings import PubSubSettings
from tasks.runtime.extension import Extension, Finding, Report
from tasks.runtime.service import Service
from tasks.runtime.timing import Timing
from tasks.runtime.waiting import Waiting
from tasks.runtime.wakeups import MAINTENANCE_QUEUE, Work

PUBLISH_DEAD_LETTERS = Work("projections.publish_dead_letters", MAINTENANCE_QUEUE, merge="publish")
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
_UNPUBLISHED = """
    SELECT id, projector, error, data, attributes FROM projection_engine.dead_letters
    WHERE NOT published AND state <> 'retrying' ORDER BY id LIMIT %s
"""
_UNPUBLISHED_SINCE = """
    SELECT last_failed_at FROM projection_engine.dead_letters WHERE NOT published AND state <> 'retrying' ORDER BY id
"""


class PubSubExtension(Extension):
    def __init__(self, settings: PubSubSettings) -> None:
        super().__init__(
            after_dead_letter=[PUBLISH_DEAD_LETTERS],
            metrics=_METRICS,
            default_fields={"subscription_connected": False if settings.subscriptions else None},
        )
        self._settings = settings

    def on_maintenance(self, service: Service) -> None:
        if self._settings.uses_pubsub and unpublished(service, 1):
            service.wake([PUBLISH_DEAD_LETTERS])

    def report(self, service: Service) -> Report:
        report = _report_unpublished(service) if self._settings.uses_pubsub else Report()
        for path in self._settings.subscriptions:
            problem, silent = service.database.row(_LATEST, [path]) or (None, inf)
            fault = _fault(service.timing, path, problem, silent)
            report.findings += [fault] if fault else []
            report.samples += ("subscription_connected", (path,), not fault), ("bridge_silent_seconds", (path,), silent)
            report.fields["subscription_connected"] = not fault and report.fields.get("subscription_connected", True)
        return report


def _report_unpublished(service: Service) -> Report:
    waiting = Waiting.read(service.database, _UNPUBLISHED_SINCE)
    findings = waiting.findings(service.timing, "the publishing of dead letters", MAINTENANCE_QUEUE)
    return Report(findings, samples=[("unpublished_dead_letters", (), waiting.count)])


def _fault(timing: Timing, subscription: str, problem: str | None, silent_seconds: float) -> Finding | None:
    if silent_seconds == inf:
        return Finding("degraded", f"no bridge has pulled from {subscription} yet; run `projections bridge`")
    if silent_seconds > timing.bridge_silence:
        return Finding("degraded", f"the bridge for {subscription} has been silent for {silent_seconds:.0f} s")
    return Finding.because("degraded", f"the bridge for {subscription} is not pulling", problem) if problem else None


def record_heartbeat(service: Service, subscription: str, problem: str | None) -> None:
    """A bridge's heartbeat is in the database, because a bridge goes on working without the broker."""
    service.database.run(_RECORD, [subscription, problem])


def unpublished(service: Service, limit: int) -> list[dict[str, Any]]:
    return service.database.records(_UNPUBLISHED, [limit])
