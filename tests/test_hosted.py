"""PostgreSQL as it is hosted: the service's role is no superuser, and change capture publishes every table."""

import uuid
from contextlib import closing, nullcontext

import psycopg2
import pytest

from tasks.deploy.migrate import migrate
from tasks.operations import sweep
from tests.deploy.vm import existing_database
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_fixtures import switch_on
from tests.events import recalled
from tests.site import Site
from tests.together.live import Live, first_modules
from tests.together.operations import *  # noqa: F403
from tests.together.running import run

pytestmark = pytest.mark.slow

# ruff: noqa: F405
FLOW = [
    *map(Deploy, ["mirror", "milestones", "timers"]),
    Append(1, "gustav", aggregate="shared", version=3),
    Append(2, "annika"),
    Append(3, "bobby", "start"),
    Append(4, "bobby", "alarm"),
    Append(5, "kimiko", "create", prefixed=True),
    Duplicate(1, changed=True),
    Reject("annika"),
    Park("tally", Append(6, "bobby")),
    CatchUp(),
    Discard("tally", 6),
    Void(7, "annika", 2),
    Amend(8, Append(1, "gustav", value=2)),
    Merge(9, "gustav", "annika"),
    Append(10, "annika", item="dog"),
    Append(11, "gustav", item="dog"),
    MoveTime(),
    CatchUp(),
    Archive(),
    Unmerge("gustav"),
    Reread(),
    Tamper("archived ids"),
    Lanes("tally", 3),
    Release("amount"),
    Rebuild("tally"),
    CatchUp(),
    Erase("annika"),
    Readmit("annika"),
]
INVALID_INDEXES = "SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid WHERE NOT indisvalid"


@pytest.fixture
def site(postgres_server, redis_server, tmp_path):
    """Its role has only what docs/how-to/vm.md gives it, and the read models are in a schema of their own."""
    with existing_database(postgres_server, "CREATE PUBLICATION everything FOR ALL TABLES") as database:
        urls = {"DATABASE_URL": database.url("projection_service"), "REDIS_URL": redis_server.url}
        with closing(Site(tmp_path / "hosted", **urls)) as site:
            site.service.cache.flushall()
            assert site.sql("SELECT current_setting('is_superuser'), current_schema()") == [("off", "read_models")]
            yield site


def test_the_whole_flow_agrees_with_the_model(site):
    with BigQueryDouble() as bigquery:
        modules = first_modules(site.folder)
        switch_on(site, bigquery, PROJECTOR_MODULES=",".join(map(str, modules)))
        outcome = run(lambda: nullcontext(Live(site, bigquery, modules)), FLOW)
        assert (outcome.differences, outcome.performed) == ([], FLOW)
        assert site.value("SELECT count(*) FROM projection_engine.archived_ids") > 0
        for command in ("migrate", "plan", "verify", "status"):
            site.cli(command)
        sweep.prune(site.service)


def test_the_archive_gives_room_back_after_an_interrupted_reindex(site):
    migrate(site.service)
    site.append([recalled(f"user {number % 10}") for number in range(5000)])
    with closing(site.service.database.connect()) as writer, closing(site.service.database.connect()) as reindexer:
        writer.autocommit = reindexer.autocommit = True
        writer.cursor().execute("BEGIN; LOCK projection_engine.journal IN ROW EXCLUSIVE MODE")
        reindexer.cursor().execute("SET lock_timeout = 100")
        with pytest.raises(psycopg2.errors.LockNotAvailable):
            reindexer.cursor().execute("REINDEX TABLE CONCURRENTLY projection_engine.journal")
        writer.cursor().execute("ROLLBACK")
    [of_toast] = [one for one in site.sql(INVALID_INDEXES) if one[0].startswith("pg_toast")]
    assert len(site.sql(INVALID_INDEXES)) > 1

    assert site.json("archive", "--days", "0")["events"] == 5000

    assert site.sql(INVALID_INDEXES) == [of_toast]
    assert site.value("SELECT pg_indexes_size('projection_engine.journal')") < 100_000
    large = recalled(padding=uuid.uuid4().hex.join(str(hash(str(number))) for number in range(1000)))
    assert site.append([large]).accepted == 1 and site.json("archive", "--days", "0")["events"] == 1
