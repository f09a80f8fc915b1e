"""A rollup's change log."""

from tests.doubles.bigquery_fixtures import flush, switch_on
from tests.events import recalled, voided
from tests.readings import reasons

MODULE = """
from examples.difficulty import difficulty
from models import Export

hardest = Export.of(difficulty, "item_difficulty")
"""


def test_a_rollups_fill_changes_and_deletions_reach_bigquery(site, bigquery):
    site.append([recalled(), dog := recalled(item="dog")])
    site.project()
    (module := site.folder / "exported_rollup.py").write_text(MODULE)
    switch_on(site, bigquery, PROJECTOR_MODULES=module)
    site.cli("bq", "backfill")
    site.append([recalled("bo", quality=0), voided(dog)])
    site.project()
    flush(site)
    latest = {
        row["item_id"]: row
        for row in sorted(bigquery.rows["item_difficulty"], key=lambda row: int(row["change_stamp"]))
    }
    assert (int(latest["cat"]["learners"]), int(latest["cat"]["misses"])) == (2, 1)
    assert latest["dog"]["change_operation"] == "DELETE"
    assert all(int(row["learners"]) for row in bigquery.rows["item_difficulty"] if row["change_operation"] != "DELETE")

    site.sql("ALTER TABLE item_difficulty DISABLE TRIGGER export_item_difficulty_u")
    site.append([recalled("cy")])
    site.project()
    assert reasons(site.service, "queues item_difficulty for BigQuery is missing or disabled")
    site.cli("migrate")
    flush(site)
    assert int(max(bigquery.rows["item_difficulty"], key=lambda row: int(row["change_stamp"]))["learners"]) == 3
