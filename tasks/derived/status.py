"""The state of each derived table, for `status`, health and the metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from models.quantities import counted
from tasks.db.database import Statements
from tasks.derived import deployment, failed, owed, records, sink
from tasks.derived.records import Record
from tasks.projection import drift
from tasks.runtime.extension import Finding, Report, Verdict
from tasks.runtime.service import Service
from tasks.runtime.timing import Timing

METRICS = {
    "derived_waiting": (("table",), "Changed rows that the derived table has yet to follow."),
    "derived_lag_seconds": (("table",), "The age of the oldest change that the derived table has yet to follow."),
    "derived_dead_letters": (("table",), "Source rows on which the derived table's function failed."),
    "derived_paused": (("table",), "1 if an operator has paused the derived table."),
}

State = Literal["running", "filling", "paused", "failing", "not_deployed", "not_declared"]


@dataclass
class DerivedStatus:
    name: str
    source: str
    version: int
    state: State
    waiting: int = 0
    oldest_seconds: float = 0
    dead_letters: int = 0
    discarded: int = 0
    drift: int = 0  # Rows that verify found wrong.
    shut_out: str | None = None  # Why the deployed table or its triggers do not match this process's declaration.
    cause: str | None = None  # Why it is failing.
    row_error: str | None = None  # The error of one of its dead letters.

    @property
    def obstacle(self) -> str | None:
        """Why the workers make no progress on the table, or None."""
        return f"it is paused; run `projections resume {self.name}`" if self.state == "paused" else self.cause


def status(service: Service) -> list[DerivedStatus]:
    """The tables that this process declares, followed by any others that are deployed."""
    with service.database.transaction(snapshot=True) as tx:
        stored, drifted = records.of_all(tx), drift.totals(tx)
        names = {**service.registry.derived, **stored}
        return [_of(service, tx, name, stored.get(name), drifted[name]) for name in names]


def _of(service: Service, tx: Statements, name: str, record: Record | None, drifted: int) -> DerivedStatus:
    derived = service.registry.derived.get(name)
    shut_out = records.why_fenced(service, derived, record) if derived else None
    if record is None:
        assert derived
        return DerivedStatus(name, derived.source.name, derived.version, "not_deployed", shut_out=shut_out)
    if derived and not shut_out and (fault := deployment.trigger_fault(service, tx, derived)):
        shut_out = f"the derived table {name} may be wrong, as {fault}; run `projections migrate`"
    waiting, problem = owed.waiting(tx, name), sink.problem(tx, name)
    states: dict[State, object] = {
        "not_declared": not derived,
        "paused": record.paused,
        "failing": problem and tx.value(owed.IS_DUE, [name, name]),
        "filling": not record.filled,
        "running": True,
    }
    state = next(one for one, holds in states.items() if holds)
    dead, discarded, error = failed.counts(tx, name)
    figures = waiting.count, round(waiting.seconds, 3), dead, discarded, drifted
    cause = problem if state == "failing" else None
    return DerivedStatus(name, record.inputs[0], record.version, state, *figures, shut_out, cause, error)


def findings(timing: Timing, one: DerivedStatus) -> Iterator[Finding]:
    name, late = f"the derived table {one.name}", one.oldest_seconds >= timing.lag_degraded
    waiting = f"{counted(one.waiting, 'change')} waiting for up to {one.oldest_seconds:,.0f} s"
    verdict: Verdict = "degraded" if late else "healthy"
    if one.shut_out:
        yield Finding("degraded", one.shut_out)
    if one.state == "not_declared":
        advice = f"add its module to PROJECTOR_MODULES, or run `DROP TABLE {one.name}` and `projections migrate`"
        yield Finding(verdict, f"{name} is not declared here, and has {waiting}; {advice}")
    elif one.state == "paused":
        yield Finding("healthy", f"{name} is paused, with {waiting}; run `projections resume {one.name}`")
    elif one.state == "failing":
        yield Finding.because("degraded", f"{name} is failing, with {waiting}", one.cause)
    elif late:
        yield Finding("degraded", f"{name} has {waiting}; check the workers of the queue {one.name}")
    if one.state == "filling":
        yield Finding("degraded", f"{name} is being filled, so some of its rows are missing or outdated")
    if one.dead_letters:
        dead = f"{name} is stale for {counted(one.dead_letters, 'source row')}"
        advice = f"see `projections dlq list --projector {one.name}`"
        yield Finding("degraded", f"{dead}; {advice}", f"{dead}, as one failed with {one.row_error}; {advice}")
    if one.discarded:
        yield Finding("healthy", f"{name} leaves out {counted(one.discarded, 'source row')} whose letter was discarded")
    if one.drift:
        rows = counted(one.drift, "row")
        yield Finding("healthy", f"{name} differs from its inputs in {rows}; run `projections verify {one.name}`")


def report(service: Service) -> Report:
    found = status(service)
    result = Report([finding for one in found for finding in findings(service.timing, one)])
    result.fields = {"derived": {one.name: one for one in found}}
    for one in found:
        figures = one.waiting, one.oldest_seconds, one.dead_letters, one.state == "paused"
        result.samples += ((metric, (one.name,), figure) for metric, figure in zip(METRICS, figures, strict=True))
    return result
