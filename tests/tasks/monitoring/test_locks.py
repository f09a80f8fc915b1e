"""Health and `status` name a lock that holds up the service, and the session that holds it."""

from contextlib import closing, contextmanager

import psycopg2
import pytest

from tasks.monitoring.health import judge
from tasks.monitoring.health_inputs import Reader
from tests.events import recalled
from tests.readings import notes, reasons, scrape
from tests.site import until


@pytest.fixture(autouse=True)
def at_once(site):
    site.configure(TIMING__LOCK_HELD=0)


@contextmanager
def psql(site, sql):
    """Another program's open transaction. Yields how health names it."""
    with closing(psycopg2.connect(site.variables["DATABASE_URL"], application_name="psql")) as connection:
        connection.cursor().execute(f"{sql} /* SECRET */")
        yield f"session {connection.info.backend_pid} (user {connection.info.user!r}, application 'psql'"


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("LOCK item_mapping IN SHARE MODE", "a lock on item_mapping in SHARE mode"),
        ("LOCK learning_session_view", "a lock on learning_session_view in ACCESS EXCLUSIVE mode"),
        ("SELECT FROM projection_engine.head FOR UPDATE", "the append lock"),
        ("SELECT FROM projection_engine.checkpoints WHERE projector = 'catalog' FOR UPDATE", "(catalog lane 0)"),
    ],
)
def test_a_lock_is_named_with_its_session_and_never_with_its_query(site, sql, words):
    with psql(site, sql) as session:
        [reason] = reasons(site.service, session)
        assert words in reason and "SECRET" not in reason
        assert scrape(site.service)["blocking_locks",] == 1
        assert session in site.cli("status").stdout
        assert session in site.json("status")["locks"][0]
    until(lambda: not reasons(site.service, session))


def test_a_reader_is_no_finding_and_a_row_lock_that_holds_up_nothing_is_a_note(site):
    site.append([recalled()])
    site.project()
    with psql(site, "SELECT * FROM item_progress_view") as session:
        assert reasons(site.service, session) == notes(site.service, session) == []
    with psql(site, "SELECT * FROM item_progress_view FOR UPDATE") as session:
        assert reasons(site.service, session) == []
        assert "progress will wait if it needs one of those rows" in notes(site.service, session)[0]


def test_a_brief_lock_is_no_finding(site):
    site.configure(TIMING__LOCK_HELD=3600)
    with psql(site, "LOCK item_mapping") as session:
        assert reasons(site.service, session) == []


def test_a_lock_that_hides_the_projectors_state_is_still_named(site):
    site.configure(TIMING__DATABASE__LOCK_WAIT=0.2)
    with psql(site, "LOCK projection_engine.checkpoints") as session:
        health = judge(site.service, Reader(site.service).read(30))
        assert health.status == "unhealthy"
        assert any(session in reason and "projection_engine.checkpoints" in reason for reason in health.reasons)
        assert session in site.cli("status", status=1).stderr
