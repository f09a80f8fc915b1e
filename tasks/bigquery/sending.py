"""A round of one table: claim some batches, insert them, and record each row's outcome."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

from models.errors import storable
from models.projection.exports import Export
from tasks.bigquery import claims, synced_flags, withholding
from tasks.bigquery.encoding import Encoded, Encoder, Queued, Unsendable, batches
from tasks.bigquery.settings import settings_of
from tasks.db.database import Statements
from tasks.db.errors import Outage, Problem, Unwritable
from tasks.outbox.policy import Outcomes, Pace, Policy, TooLarge
from tasks.outbox.sink import Round, Sink
from tasks.runtime.service import Service

log = logging.getLogger(__name__)

BATCHES_A_CLAIM = 10
ROWS_A_CLAIM = 1000

_UNKNOWN_COLUMN = (
    "{} does not accept a column yet ({}); a new column takes BigQuery some minutes. "
    "If it has not been added, run `projections bq setup`"
)
_SYNCED = f"""
    UPDATE projection_engine.bq_tables
    SET last_sync_at = now(), withheld_for = CASE WHEN {withholding.IS_CURRENT} THEN now() END WHERE table_name = %s
"""
_RECORD_ERROR = "UPDATE projection_engine.bq_tables SET last_error = %s, last_error_at = now() WHERE table_name = %s"


def sink_name(table: str) -> str:
    return f"bigquery {table}"


def sink(service: Service, export: Export) -> Sink:
    settings = settings_of(service)
    policy = Policy(
        first_delay=settings.bq_sync_retry_seconds,
        last_delay=settings.longest_wait,
        batch_size=settings.bq_sync_batch_size,
        concurrency=settings.bq_sync_concurrency,
        regrow=settings.bq_sync_interval_seconds,
        seconds=service.timing.bigquery_slice,
    )
    return Sink(sink_name(export.source), partial(_take, export, policy), policy)


def _take(export: Export, policy: Policy, service: Service, pace: Pace) -> Round:
    flagged, size = _set_flags(service, export), pace.batch_size(policy)
    limit = 1 if pace.failures else policy.concurrency * size * max(1, min(BATCHES_A_CLAIM, ROWS_A_CLAIM // size))
    if not (rows := claims.take(service, export.source, limit, is_probe=pace.failures > 0)):
        return Round(more=flagged)
    claimed = _Claimed(service, export, rows)
    requests, threads = list(batches(claimed.encoded(), size)), policy.concurrency
    lines = [requests[first::threads] for first in range(min(threads, len(requests)))]
    return Round(lines, claimed.insert, claimed.settle, more=True)


def _set_flags(service: Service, export: Export) -> bool:
    try:
        return synced_flags.set_flags(service.database, export)
    except Outage:
        raise
    except (Problem, Unwritable) as error:
        _record_error(service.database, export, "synced_to_bq cannot be set", f"synced_to_bq cannot be set: {error}")
        return False


class _Claimed:
    """The claimed rows of one round. BigQuery answers for each row, so a request can succeed in part."""

    def __init__(self, service: Service, export: Export, rows: Sequence[Queued]) -> None:
        self._service, self._export, self._rows = service, export, rows
        self._completed, self._invalid = set[int](), dict[int, str]()

    def encoded(self) -> Iterator[Encoded]:
        encode = Encoder(self._export, withholding.before_sending(self._service, self._export))
        for row in self._rows:
            try:
                if encoded := encode(row):
                    yield encoded
                else:
                    self._completed.add(row.id)
            except Unsendable as reason:
                self._invalid[row.id] = str(reason)

    def insert(self, batch: Sequence[Encoded]) -> None:
        from tasks.bigquery.client import BigQuery, reason_of  # Google's libraries load once there is a row to send.

        self._service.database.keep_alive()
        refused = BigQuery(settings_of(self._service)).insert(self._export.table, batch)
        reasons = {row: {error.get("reason") for error in errors} for row, errors in refused.items()}
        unknown_column = {row for row, errors in refused.items() if any(map(_is_unknown_column, errors))}
        invalid = {row: reason_of(refused[row]) for row in refused.keys() - unknown_column if "invalid" in reasons[row]}
        self._completed |= {row.id for row in batch} - refused.keys()
        self._invalid |= invalid
        if unknown_column:
            raise Problem(_UNKNOWN_COLUMN.format(self._export.table, reason_of(refused[min(unknown_column)])))
        for row in refused:
            if row not in invalid and not (invalid and reasons[row] == {"stopped"}):
                raise Outage(f"BigQuery did not write a row: {reason_of(refused[row])}")

    def settle(self, outcomes: Outcomes) -> int:
        """Records each row's outcome. Only an outage uses up a row's retries."""
        failed = [(batch, error) for batch, error in outcomes if error]
        self._invalid |= {one[0].id: str(error) for one, error in failed if isinstance(error, TooLarge) and not one[1:]}
        hit_by_outage = {row.id: str(error) for batch, error in failed if isinstance(error, Outage) for row in batch}
        with self._service.database.transaction() as tx:
            if completed := claims.complete(tx, self._completed):
                tx.run(_SYNCED, [self._export.source])
            claims.give_back(tx, self._invalid, invalid=True)
            claims.give_back(tx, hit_by_outage, use_retry=True)
            claims.give_back(tx, dict.fromkeys({row.id for row in self._rows} - self._completed))
            if failed or self._invalid:
                error = str(failed[-1][1]) if failed else next(iter(self._invalid.values()))
                _record_error(tx, self._export, "a request failed" if failed else "a row is invalid", error)
        return completed


def _is_unknown_column(error: dict[str, str]) -> bool:
    """BigQuery calls such a row invalid, but the table is at fault. Later parts of a message can quote the row."""
    return error.get("message", "").startswith("no such field")


def _record_error(tx: Statements, export: Export, words: str, error: str) -> None:
    """Stores the error, but does not log it: it can quote a row, and erasures do not reach logs."""
    log.warning("BigQuery sync of %s: %s; see `projections bq status`", export.source, words)
    tx.run(_RECORD_ERROR, [storable(error[:1000]), export.source])
