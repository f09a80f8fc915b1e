"""Migrating while others read, and rolling a view back."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tasks.db.errors import Problem
from tasks.deploy.migrate import migrate
from tests.interleaving import locking
from tests.site import until

MODULE = """
from models import ItemRecalled, Projector, Row

class Tally(Row):
    table = "tally"
    user_id: str
    recalls: int = 0

tally = Projector("tally", views={{"tally_view": "SELECT {} FROM tally"}})

@tally.on
def recalled(event: ItemRecalled, row: Tally) -> None:
    row.recalls += 1
"""
OLD, NEW = "user_id, recalls", "user_id, recalls, recalls * 2 AS doubled"


def deploy(site, columns):
    """Only configures: the test migrates."""
    module = site.folder / f"tally_{uuid.uuid4().hex}.py"
    module.write_text(MODULE.format(columns))
    site.configure(PROJECTOR_MODULES=module)
    return site.service


@pytest.fixture(autouse=True)
def first_release(site):
    migrate(deploy(site, OLD))
    site.sql("INSERT INTO tally VALUES ('a', 3)")


def test_a_migration_with_nothing_to_do_waits_for_no_reader(site):
    with locking(site, "SELECT FROM tally_view, tally, user_progress_view, projection_engine.alembic_version"):
        site.cli("migrate", "--lock-wait", 1)


def test_a_migration_that_a_reader_blocks_names_it_and_lets_other_readers_pass(site, caplog):
    service = deploy(site, NEW)
    with ThreadPoolExecutor() as pool:
        with locking(site, "SELECT FROM tally_view"):
            refused = site.cli("migrate", "--lock-wait", 1, status=1).stderr
            assert "changed nothing" in refused and "holds a lock on tally_view in ACCESS SHARE mode" in refused
            caplog.clear()
            waiting = pool.submit(migrate, service)
            until(lambda: "the migration waits" in caplog.text)
            assert site.rows("tally_view") == [{"user_id": "a", "recalls": 3}]
        waiting.result()
    assert site.rows("tally_view") == [{"user_id": "a", "recalls": 3, "doubled": 6}]


def test_a_rollback_drops_no_view_and_the_next_release_fills_the_column_again(site):
    migrate(deploy(site, NEW))
    site.sql("CREATE VIEW of_a_reader AS SELECT doubled FROM tally_view")

    migrate(deploy(site, OLD))
    assert site.rows("tally_view") == [{"user_id": "a", "recalls": 3, "doubled": None}]
    with locking(site, "SELECT FROM tally_view"):
        site.cli("migrate", "--lock-wait", 1)

    migrate(deploy(site, NEW))
    assert site.sql("SELECT doubled FROM of_a_reader") == [(6,)]


def test_a_renamed_column_is_refused_with_what_to_do(site):
    with pytest.raises(Problem, match="would lose recalls and gain others; a column can be neither renamed"):
        migrate(deploy(site, "user_id, recalls AS reviews"))
