"""Beat's continuous check: it verifies one small chunk of a projector's keys at a time, and records any drift."""

import logging
from collections import Counter

from models.projection.derived import Derived
from models.projection.projector import Projector
from models.projection.row import Table
from tasks.derived import records
from tasks.derived.sources import Span
from tasks.journal import audit, damage, entries, segments
from tasks.operations.verification import KEY_RECORDS, WHOLE_RECORDS, Job, check_derived, check_records
from tasks.projection import drift, projector_state, reconcile, rollups
from tasks.projection.fold_watchdog import idle_limit
from tasks.refold import chunks, rebuild_jobs
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

SAMPLE_EVENTS = 2000
_MOST_EVENTS_FOR_GAPS = 100_000  # Checking the gaps reads the whole journal, so the sample skips that in a longer one.


def verify_sample(service: Service, projector: Projector) -> None:
    """Verify the projector's next chunk of keys. Only one sample runs per projector, so samples cannot pile up."""
    with service.with_short_lock_timeout().exclusively(
        name := f"sample {projector.name}", idle=idle_limit(service, projector)
    ) as alone:
        if alone and not any(one["projector"] == projector.name for one in rebuild_jobs.progress(alone.database)):
            _verify_next_chunk(alone, projector, name)


def _verify_next_chunk(service: Service, projector: Projector, lock: str) -> None:
    database = service.database
    if (state := projector_state.of(database, projector.name)).rebuild_owed or not state.version:
        return
    chunk = chunks.following(database, projector, state.verified_up_to, SAMPLE_EVENTS)
    outcomes = reconcile.in_background(
        service, projector, lock, chunks.keys_in(database, projector, chunk), repair=False
    )
    projector_state.move_sample(database, projector, chunk[1])  # Last, so a crash is isolated in the same chunk.
    if starts_a_round := chunk == chunks.following(database, projector, "", SAMPLE_EVENTS):
        _verify_rollups(service, projector)
    _verify_records(service, projector, chunk, starts_a_round)
    _verify_derived(service, projector, chunk, starts_a_round)
    drifted = [change.ordering_key for outcome in outcomes for change in outcome.changes]
    failures = [failure for outcome in outcomes for failure in outcome.failures]
    damage.note(database, (one.error for one in failures))
    drifted += [one.ordering_key for one in failures if not segments.named_in(one.error)]  # Health lists damage.
    if drifted:
        drift.record(database, projector.name, Counter(drifted))
        log.error("%s differs from the journal; run `projections verify %s`", projector.name, projector.name)


def _verify_records(service: Service, projector: Projector, chunk: chunks.Chunk, starts_a_round: bool) -> None:
    """Check the engine's records of the chunk, if this is the first projector that has rows for its kind of key."""
    with_rows, jobs = service.registry.with_rows(), []
    if projector is next(one for one in with_rows if one.owns(chunk[0])):
        jobs.append(Job(audit.NAME, chunk, stage=KEY_RECORDS))
    if starts_a_round and projector is with_rows[0] and entries.head(service.database) <= _MOST_EVENTS_FOR_GAPS:
        jobs.append(Job(audit.NAME, chunks.ALL_KEYS, stage=WHOLE_RECORDS))
    found = (one for job in jobs for one in check_records(service, job).differences)
    if wrong := Counter(one["ordering_key"] for one in found if not segments.named_in(one["error"])):
        drift.record(service.database, audit.NAME, wrong)
        log.error("the engine's records differ from the journal's events; run `projections verify`")


def _root_of(table: Table) -> Table:
    return _root_of(table.source) if table.source else table


def _verify_derived(service: Service, projector: Projector, chunk: chunks.Chunk, starts_a_round: bool) -> None:
    """Check the chunk's keys in the projector's derived tables. A table with no owner is checked once a round."""
    database = service.database
    tables = [one for one in service.registry.derived.values() if _root_of(one.source) in projector.tables]
    keys = [key for own in chunks.keys_in(database, projector, chunk) for key in own] if tables else []
    for derived in tables:
        name, record = derived.name, records.of(database, derived.name)
        if records.why_fenced(service, derived, record) or not (record and record.filled):
            continue
        span = Span(owners=list(derived.table.owners_in(keys))) if derived.table.is_owned else Span()
        if not (span.owners or starts_a_round):
            continue
        found = check_derived(service, derived, span, repair=False).differences
        # A row that fails is reported as a dead letter, not as drift.
        if wrong := Counter(one["ordering_key"] for one in found if one["kind"] != "failed"):
            drift.record(database, name, wrong)
            log.error("%s differs from its inputs; run `projections verify %s`", name, name)
        if starts_a_round:
            _verify_rollups(service, derived)


def _verify_rollups(service: Service, projector: Projector | Derived) -> None:
    """Check the projector's rollups. This reads each rollup whole, so it runs once per round through the keys."""
    unfilled = rollups.unfilled(service, service.database)
    for rollup in service.registry.rollups_of(projector):
        ready = rollup.name not in unfilled and rollups.is_deployed(service, service.database, rollup)
        if ready and rollups.differences(service, rollup):
            rollups.mark_unfilled(service.database, rollup)
            log.error("%s differs from %s; run `projections verify %s`", rollup.name, rollup.source.name, rollup.name)
