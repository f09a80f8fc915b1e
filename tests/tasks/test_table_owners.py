"""Each of the engine's tables has one owner, a module or a package, and only that has SQL which names it."""

import re
from importlib import import_module

from tasks.db.schema import SCHEMA, metadata
from tests.site import ROOT

OWNERS = {
    "db": "formats revision",
    "journal": """
        journal head segments archived_ids damaged_segments corrections aliases tombstones aggregates gaps
        expiries expiry_scan imports
    """,
    "audit": "actions",
    "projection": "projectors checkpoints parked dead_letters discards time_marks calendar",
    "projection/calendar.py": "zone_offsets",
    "projection/drift.py": "drift",
    "projection/rollups.py": "rollups",
    "outbox/records.py": "sinks",
    "ingest": "rejected",
    "ingest/notices.py": "notices",
    "inbox": "inbox",
    "operations/retention.py": "retention",
    "refold": "rebuilds rebuild_chunks",
    "derived": "derived_tables owed_rows failed_rows",
    "bigquery": "bq_sync_queue bq_tables bq_counts bq_erasures bq_erased_events bq_redactions",
    "cache": "stale_users",
    "pubsub": "bridges",
    "reactions": "reactions row_states planned settled attempted",
}
OWNER_OF = {table: ROOT / "tasks" / owner for owner, tables in OWNERS.items() for table in tables.split()}


def test_every_table_has_one_owner():
    for path in (ROOT / "tasks").glob("*/schema.py"):  # They declare their tables on the same metadata.
        import_module(f"tasks.{path.parent.name}.schema")
    assert sorted(" ".join(OWNERS.values()).split()) == sorted(table.name for table in metadata.tables.values())


def test_only_its_owner_names_a_table():
    sources = [path for folder in ("models", "tasks", "workers") for path in (ROOT / folder).rglob("*.py")]
    named = re.compile(rf"(?:{SCHEMA}|{{SCHEMA}})\.({'|'.join(OWNER_OF)})\b")
    uses = {(table, path) for path in sources for table in named.findall(path.read_text())}
    assert ("journal", ROOT / "tasks/journal/entries.py") in uses
    assert {(table, path) for table, path in uses if not path.is_relative_to(OWNER_OF[table])} == set()
