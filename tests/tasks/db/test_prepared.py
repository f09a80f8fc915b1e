import pytest

from tasks.db import prepared
from tasks.db.errors import Problem, Unwritable
from tasks.db.prepared import Frequent

ECHO = Frequent("SELECT %(text)s::text, %(number)s::int %% 5, %(text)s::text || '%%'")
OFTEN = range(prepared.PREPARED_AFTER + 2)


@pytest.fixture(autouse=True)
def plans_last(site):
    site.configure(TIMING__DATABASE__PLAN_LIFETIME=600)


def run(site, sql, parameters=None):
    """The first row, and how many statements the connection has prepared."""
    with site.service.database.transaction() as tx:
        return tx.row(sql, parameters), tx.value("SELECT count(*) FROM pg_prepared_statements")


def test_a_frequent_statement_gives_the_same_once_it_is_prepared(site):
    text = "it's 100%s $1 \\ %(text)s"

    results = [run(site, ECHO, {"number": 7, "text": text}) for _ in OFTEN]

    assert {row for row, _ in results} == {(text, 2, f"{text}%")}
    assert [count for _, count in results] == [0] * prepared.PREPARED_AFTER + [1, 1]


def test_a_large_batch_is_planned_afresh(site):
    assert {run(site, ECHO, {"number": 7, "text": "x" * 50_000})[1] for _ in OFTEN} == {0}


def test_a_failure_of_the_first_prepared_run_does_not_spoil_the_next(site):
    share = Frequent("SELECT 6 / %s::int")
    for _ in range(prepared.PREPARED_AFTER):
        run(site, share, [1])
    with pytest.raises(Unwritable, match="division by zero"):
        run(site, share, [0])

    assert run(site, share, [2]) == ((3,), 1)


def test_plans_expire_so_a_changed_column_is_a_passing_problem_and_no_event_s_fault(site, monkeypatch):
    site.sql("CREATE TABLE own AS SELECT 1::int AS number")
    read = Frequent("SELECT number FROM own")
    for _ in OFTEN:
        run(site, read)
    site.sql("ALTER TABLE own ALTER number TYPE bigint")
    with pytest.raises(Problem):
        run(site, read)

    monkeypatch.setattr(prepared, "monotonic", lambda: float("inf"))
    assert run(site, read) == ((1,), 0)
