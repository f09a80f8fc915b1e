"""A derived table's change log."""

from tasks.operations.erasure import erase
from tests.doubles.bigquery_fixtures import flush, one_pass, queue, switch_on
from tests.events import recalled
from tests.levels import happen, module, rule

EXPORT = """
from models import Export
from tests.levels import Level

log = Export.of(Level, "levels")
"""


def test_its_fill_and_changes_reach_bigquery_and_an_erasure_removes_them(site, bigquery):
    happen(site, recalled(), recalled("bo"), recalled("bo"))
    switch_on(site, bigquery, PROJECTOR_MODULES=module(site, EXPORT))
    site.cli("bq", "backfill")
    flush(site)
    assert len(bigquery.latest("levels", "user_id", "item_id", "level")) == 3
    happen(site, rule(2))
    flush(site)
    changes = sorted(bigquery.rows["levels"], key=lambda row: int(row["change_stamp"]))
    latest = {(row["user_id"], int(row["level"])): row["change_operation"] for row in changes}
    assert {key for key, operation in latest.items() if operation != "DELETE"} == {("bo", 1)}

    happen(site, recalled("bo"), recalled("bo"))
    erase(site.service, "user:bo")
    site.derive()
    assert "'bo'" not in str(queue(site))
    site.sql("UPDATE projection_engine.bq_erasures SET due_at = now()")
    one_pass(site.service)
    assert {row["user_id"] for row in bigquery.rows["levels"]} == {"ann"}
