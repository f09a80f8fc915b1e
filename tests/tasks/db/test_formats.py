from contextlib import closing, nullcontext
from datetime import UTC, datetime

import psycopg2
import pytest

from tasks.db import formats
from tasks.db.database import FORMAT
from tasks.db.errors import Outage
from tests.events import recalled

ALL_TABLES = """
    SELECT oid::regclass::text FROM pg_class
    WHERE relkind = 'r' AND relnamespace IN ('projection_engine'::regnamespace, 'public'::regnamespace)
"""
USES = {
    "none": ("status",),
    "archive": ("archive", "--days", 0),
    "void": ("events", "void", "one", "--yes"),
    "merge": ("merge", "ann", "member", "--yes"),
}


@pytest.fixture
def older(site):
    """A session like those of the last release, which declare no format."""
    with closing(site.service.database.connect()) as connection:
        connection.autocommit = True
        connection.cursor().execute("SET lock_timeout = '10s'")
        yield connection.cursor()


def raise_format(site):
    with site.service.database.transaction() as tx:
        formats.require(tx, "of a test")


def test_once_the_format_is_raised_an_older_process_can_write_to_no_table(site, older):
    site.load("examples/handles.py")
    tables = [name for (name,) in site.sql(ALL_TABLES)]
    assert {"projection_engine.journal", "item_progress_view", "user_handles"} <= set(tables)
    for table in tables:
        older.execute(f"DELETE FROM {table} WHERE false")

    raise_format(site)

    for table in tables:
        with pytest.raises(psycopg2.errors.ReadOnlySqlTransaction, match=r"too old .* because of a test"):
            older.execute(f"DELETE FROM {table} WHERE false")
    with pytest.raises(psycopg2.errors.ReadOnlySqlTransaction):  # So it cannot start or migrate either.
        older.execute("SELECT version_num FROM projection_engine.alembic_version")
    assert site.append([recalled()]).accepted == 1


@pytest.mark.parametrize("feature", USES)
def test_the_first_use_of_a_feature_raises_the_format(site, older, feature):
    site.append([recalled(event_id="one")])
    site.project()
    site.cli("migrate")
    older.execute("DELETE FROM projection_engine.gaps")

    site.cli(*USES[feature])

    with nullcontext() if feature == "none" else pytest.raises(psycopg2.errors.ReadOnlySqlTransaction):
        older.execute("DELETE FROM projection_engine.gaps")


def test_history_raises_the_format_once_a_reaction_could_send_messages_for_it(site, older, monkeypatch):
    monkeypatch.setenv("SEARCH_DB", str(site.folder / "search.db"))
    site.load("examples/search.py")
    site.append([recalled(at=datetime.now(UTC))])
    older.execute("DELETE FROM projection_engine.gaps")
    site.append([recalled(at="2019-06-01T09:00:00Z")])
    with pytest.raises(psycopg2.errors.ReadOnlySqlTransaction, match="history"):
        older.execute("DELETE FROM projection_engine.gaps")


def test_the_first_release_alone_is_refused_what_the_second_has_stored(site, older):
    first_release = "SET LOCAL enable_seqscan = off; SET LOCAL lock_timeout = 0; DELETE FROM projection_engine.gaps"
    site.append([recalled()])
    older.execute(first_release)
    site.cli(*USES["archive"])
    site.sql("DELETE FROM projection_engine.formats")  # The second release records none.

    older.execute("SET LOCAL enable_seqscan = off; DELETE FROM projection_engine.gaps")
    with pytest.raises(psycopg2.errors.ReadOnlySqlTransaction, match="stored format 2"):
        older.execute(first_release)


def test_a_process_that_does_not_know_corrections_cannot_store_the_first(site, older):
    with pytest.raises(psycopg2.errors.ReadOnlySqlTransaction, match="would store a correction"):
        older.execute(
            "INSERT INTO projection_engine.journal VALUES (1, now(), 0, 'v', 'projections.Voided', 'k', '', '')"
        )


def test_a_transaction_that_began_before_the_format_rose_is_refused_too(site, older):
    older.execute("BEGIN; DELETE FROM projection_engine.gaps")
    raise_format(site)
    with pytest.raises(psycopg2.errors.ReadOnlySqlTransaction):
        older.execute("DELETE FROM projection_engine.gaps")


def test_an_operators_own_sql_is_not_fenced(site, older):
    site.append([recalled(aggregate_id="a", aggregate_version=2)])
    raise_format(site)
    older.execute("SET application_name = psql; DELETE FROM projection_engine.gaps")
    assert older.rowcount == 1


def test_migrate_puts_back_a_fence_that_is_missing(site, older):
    site.sql("DROP TRIGGER fence ON item_progress_view")
    raise_format(site)
    site.cli("migrate")
    with pytest.raises(psycopg2.errors.ReadOnlySqlTransaction):
        older.execute("DELETE FROM item_progress_view")


def test_this_code_refuses_a_format_that_it_does_not_understand(site):
    site.sql("INSERT INTO projection_engine.formats (format, cause) VALUES (%s, 'of later data')", [FORMAT + 1])

    with pytest.raises(Outage, match=r"^this process is too old .* because of later data"):
        site.append([recalled()])
    for command in ("status", "migrate"):
        assert f"because of later data (stored format {FORMAT + 1})" in site.cli(command, status=1).stderr
