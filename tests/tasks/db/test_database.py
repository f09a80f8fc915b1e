"""One connection at a time for each thread, which is what lets a pooler's pool have any size."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from tasks.db.database import SecondConnection
from tasks.db.errors import Unwritable


def test_a_thread_that_holds_a_connection_gets_no_other_until_it_lets_go(site):
    database = site.service.database
    ways = [
        lambda: database.run("SELECT"),
        lambda: database.with_short_lock_timeout().run("SELECT"),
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


def test_a_queued_statement_belongs_to_its_transaction_alone(site):
    database, insert = site.service.database, "INSERT INTO queued VALUES (%s)"
    database.run("CREATE TABLE queued (word text)")
    for holding in (nullcontext(database), database.exclusively("ours")):
        with holding as held:
            with pytest.raises(ZeroDivisionError), held.transaction() as tx:
                with pytest.raises(Unwritable):  # The driver refuses it, so BEGIN must stay in the queue.
                    tx.run(insert, ["\0"])
                tx.run(insert, ["rolled back"])
                tx.queue(insert, ["never sent"])
                raise ZeroDivisionError
            with held.transaction() as tx:
                tx.queue(insert, ["100%s"])
    assert database.values("TABLE queued") == ["100%s", "100%s"]
