"""The fault-free reference run: one process folds the same events in another database, without Celery or Pub/Sub."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain

from pydantic import SecretStr

from chaos.feed import Feed
from chaos.rig import Rig
from examples import categories
from models.events.corrections import MOVED
from tasks.deploy.migrate import migrate
from tasks.derived import sink
from tasks.files import read_batches
from tasks.ingest import intake
from tasks.journal import browsing, entries
from tasks.journal.stored_text import JournalRow
from tasks.projection import lanes
from tasks.runtime.service import Service
from workers.bootstrap import connect

_ROWS = "SELECT it::text FROM {} it"
_GAPS = "(SELECT aggregate_id, missing_from, missing_to FROM event_gaps_view)"


def reference_run(rig: Rig, feed: Feed) -> Service:
    with closing(rig.service.database.connect()) as connection:
        connection.autocommit = True
        connection.cursor().execute("CREATE DATABASE reference")
    url = SecretStr(f"{rig.postgres.url.rpartition('/')[0]}/reference")
    settings = rig.service.settings.model_copy(
        update={"database_url": url, "bq_sync_enabled": False, "projector_modules": (categories.__name__,)}
    )
    reference = replace(connect(settings), wake=lambda work: None)
    migrate(reference)
    for batch in read_batches(feed.file, settings.batch_size):
        intake.append(reference, batch)
    head = entries.head(reference.database)
    for projector in reference.registry.with_rows():
        for number in range(projector.lanes):
            while (lane := lanes.step(reference, projector, number)) and lane.position < head:
                pass
    for derived in reference.registry.derived.values():
        sink.catch_up(reference, derived)
    return reference


def _digest(stored: JournalRow) -> int:
    """`jsonb` reorders the fields of an event that is recorded in the inbox."""
    return hash((stored.event_id, json.dumps(json.loads(stored.text), sort_keys=True)))


def compare(tested: Service, reference: Service) -> tuple[int, list[str]]:
    """Return the number of rows in the reference run, and a line for each table that differs."""
    tables = [table.name for projector in reference.registry.with_rows() for table in projector.tables]
    tables += [*reference.registry.derived, *reference.registry.rollups]
    journals = {sum(map(_digest, stored_events(service))) for service in (tested, reference)}
    total, differences = 0, ["the journal differs from the reference run's"] if len(journals) > 1 else []
    for name, relation in ({"event_gaps_view": _GAPS} | {name: name for name in tables}).items():
        found, expected = _rows(tested, relation), _rows(reference, relation)
        total += len(expected) if name in tables else 0
        if found != expected:
            wrong, missing = found - expected, expected - found
            differences.append(
                f"{name} lacks {len(missing)} of the reference run's rows and has {len(wrong)} others, such as\n"
                f"    found    {min(wrong, default='')}\n    expected {min(missing, default='')}"
            )
    return total, differences


def stored_events(service: Service) -> Iterator[JournalRow]:
    """Every event, archived or not. `Moved` entries are left out, since their number depends on the batches."""
    pages = browsing.pages(service.database, range(1, entries.head(service.database) + 1))
    return (one for one in chain.from_iterable(pages) if one.event_type != MOVED)


def _rows(service: Service, relation: str) -> set[str]:
    with service.database.transaction(snapshot=True, by_key=False) as tx:
        return set(tx.values(_ROWS.format(relation)))
