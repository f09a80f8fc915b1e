"""The same events with no fault, in a database of their own: one process, with no Celery and no Pub/Sub."""

from contextlib import closing
from dataclasses import replace

from pydantic import SecretStr

from chaos.feed import Feed
from chaos.rig import Rig
from tasks import entries, journal, lanes
from tasks.files import read_batches
from tasks.migrations import migrate
from tasks.service import Service
from workers.bootstrap import connect

_ROWS = "SELECT it::text FROM {} it"
_GAPS = "(SELECT aggregate_id, missing_from, missing_to FROM event_gaps_view)"
_JOURNAL = """(
    SELECT count(*), sum(hashtextextended(event_id || convert_from(data, 'UTF8'), 0)) FROM projection_engine.journal
)"""


def calm_run(rig: Rig, feed: Feed) -> Service:
    with closing(rig.service.database.connect()) as connection:
        connection.autocommit = True
        connection.cursor().execute("CREATE DATABASE calm")
    url = SecretStr(f"{rig.postgres.url.rpartition('/')[0]}/calm")
    settings = rig.service.settings.model_copy(update={"database_url": url, "bq_sync_enabled": False})
    calm = replace(connect(settings), wake=lambda work: None)
    migrate(calm)
    for batch in read_batches(feed.file, settings.batch_size):
        journal.append(calm, batch)
    head = entries.head(calm.database)
    for projector in calm.registry.with_rows():
        for number in range(projector.lanes):
            while (lane := lanes.step(calm, projector, number)) and lane.position < head:
                pass
    return calm


def compare(stormy: Service, calm: Service) -> tuple[int, list[str]]:
    """How many rows the calm run has, and a line for each table that differs."""
    tables = [table.name for projector in calm.registry.with_rows() for table in projector.tables]
    total, differences = 0, []
    for name, relation in (
        {"the journal": _JOURNAL, "event_gaps_view": _GAPS} | {name: name for name in tables}
    ).items():
        found, expected = _rows(stormy, relation), _rows(calm, relation)
        total += len(expected) if name in tables else 0
        if found != expected:
            wrong, missing = found - expected, expected - found
            differences.append(
                f"{name} lacks {len(missing)} of the calm run's rows and has {len(wrong)} others, such as\n"
                f"    found    {min(wrong, default='')}\n    expected {min(missing, default='')}"
            )
    return total, differences


def _rows(service: Service, relation: str) -> set[str]:
    with service.database.transaction(snapshot=True, by_key=False) as tx:
        return set(tx.values(_ROWS.format(relation)))
