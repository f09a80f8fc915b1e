"""A full disk is unhealthy, whoever meets it. The errors are PostgreSQL's own: some of its files lead to /dev/full."""

from contextlib import contextmanager
from pathlib import Path

import pytest

from tasks.db.errors import Outage
from tasks.monitoring.health import judge
from tasks.monitoring.health_inputs import Reader
from tasks.queries.status import status
from tests.events import recalled
from tests.readings import reasons, scrape
from tests.site import until

FULL = Path("/dev/full")
pytestmark = pytest.mark.skipif(not FULL.exists(), reason="this system has no /dev/full")


@contextmanager
def no_room_in(site, server, table):
    """The table must be empty. A session that has its file open already would not notice the change."""
    path = server.data / site.value("SELECT pg_relation_filepath(%s)", [table])
    path.rename(aside := path.with_name("aside"))
    path.symlink_to(FULL)
    site.service.database.close()
    try:
        yield
    finally:
        aside.replace(path)
        site.service.database.close()


@contextmanager
def no_room_for_temporary_files(site, server):
    """In the one session that the site's service keeps."""
    folder, pid = server.data / "base/pgsql_tmp", site.value("SELECT pg_backend_pid()")
    site.sql("SET LOCAL work_mem = 64; SELECT count(*) FROM generate_series(1, 10000)")  # It makes the folder.
    for link in (links := [folder / f"pgsql_tmp{pid}.{number}" for number in range(10)]):
        link.symlink_to(FULL)
    yield
    for link in links:
        link.unlink(missing_ok=True)


@pytest.mark.parametrize("table", ["projection_engine.journal", "item_progress_view"])
def test_it_shows_after_an_append_or_a_lane_has_met_it(site, postgres_server, table):
    assert scrape(site.service)["disk_full",] == 0
    with no_room_in(site, postgres_server, table), pytest.raises(Outage, match="No space left on device"):
        site.append([recalled()])
        site.project()
    health = judge(other := site.connect(), Reader(other).read(30))
    assert health.status == "unhealthy" and "disk is full: could not extend file" in health.reasons[0]
    assert "disk is full" in site.cli("status").stdout and scrape(other)["disk_full",] == 1


def test_it_shows_after_a_migration_has_met_it(site, postgres_server):
    with no_room_in(site, postgres_server, "projection_engine.rollups"):
        site.configure(PROJECTOR_MODULES="examples.difficulty")
        assert "No space left on device" in site.cli("migrate", status=1).stderr
    assert reasons(site.service, "disk is full")


def test_it_shows_until_there_is_room_although_nothing_else_tries_to_write(site, postgres_server):
    site.configure(TIMING__DISK_FULL=0.001)
    with no_room_in(site, postgres_server, "projection_engine.journal"), pytest.raises(Outage):
        site.append([recalled()])
    with no_room_for_temporary_files(site, postgres_server):
        until(lambda: "could not write to file" in status(site.service).disk_full)
    until(lambda: status(site.service).disk_full is None)
