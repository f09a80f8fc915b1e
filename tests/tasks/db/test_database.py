"""One connection at a time for each thread, which is what lets a pooler's pool have any size."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tasks.db.database import SecondConnection


def test_a_thread_that_holds_a_connection_gets_no_other_until_it_lets_go(site):
    database = site.service.database
    ways = [
        lambda: database.run("SELECT"),
        lambda: database.impatient().run("SELECT"),
        lambda: database.spare.run("SELECT"),
        lambda: database.connect().close(),
        lambda: database.connect_monitored().close(),
    ]
    for holding in (database.transaction(), database.exclusively("ours")):
        with holding as held, ThreadPoolExecutor() as pool:
            for ask in ways:
                with pytest.raises(SecondConnection, match="while it holds one"):
                    ask()
            assert pool.submit(database.value, "SELECT 1").result() == held.value("SELECT 1") == 1
    with pytest.raises(ZeroDivisionError), database.transaction():
        raise ZeroDivisionError
    assert database.value("SELECT 1") == 1


def test_a_pause_is_allowed_only_between_a_holders_transactions(site):
    limit = "SHOW idle_in_transaction_session_timeout"
    with site.connect(FROZEN_AFTER_SECONDS="15").database.exclusively("ours", pause=600) as session:
        assert session.value(limit) == "15s"
        (between := session._connection.cursor()).execute(limit)
        assert between.fetchone() == ("10min",)
