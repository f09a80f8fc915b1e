"""A connection that a proxy has lost in silence is dropped, and one that is only slow is not."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tasks.db.errors import Outage
from tests.doubles.proxy import Proxy
from tests.events import recalled
from tests.site import until
from tests.trail import trails

QUICK_TO_ASK = {f"TIMING__DATABASE__MONITOR_{name}": "0.1" for name in ("TICK", "QUIET", "CONFIRM", "UNCOUNTED")}


@pytest.fixture
def proxy(site):
    with closing(Proxy(site.variables["DATABASE_URL"])) as proxy:
        yield proxy


@pytest.fixture
def database(site, proxy):
    """Behind the proxy, with a monitor that is quick to ask."""
    return site.connect(DATABASE_URL=proxy.url, **QUICK_TO_ASK).database


def test_a_lost_transaction_ends_with_the_cause_and_frees_its_locks(database, proxy):
    with pytest.raises(Outage, match="a proxy or the network lost it"), database.transaction() as tx:
        assert tx.advisory_lock("ours")
        proxy.lose_connections()
        tx.run("SELECT")

    with database.transaction(lock_wait=5) as tx:  # Shorter than the server's own timeout for an idle transaction.
        assert tx.advisory_lock("ours", wait=True)


def test_one_lost_connection_retires_the_others_of_its_time(database, proxy):
    with database.transaction(), ThreadPoolExecutor() as pool:
        pool.submit(database.run, "SELECT").result()
    proxy.lose_connections()
    with pytest.raises(Outage):
        database.run("SELECT")
    assert database.value("SELECT 1") == 1


def test_a_statement_that_the_server_is_working_on_is_left_alone(database, proxy):
    assert database.value("SELECT 1 FROM pg_sleep(1.5)") == 1
    assert proxy.accepted > 2, "the monitor never asked"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a connection's bytes")
@pytest.mark.slow
def test_a_result_that_arrives_slowly_is_not_taken_for_silence(site, proxy):
    """The server has long sent it all, so only the socket can show that the statement is not lost."""
    limits = QUICK_TO_ASK | {"TIMING__DATABASE__MONITOR_QUIET": "0.5", "TIMING__DATABASE__MONITOR_UNCOUNTED": "0.5"}
    database = site.connect(DATABASE_URL=proxy.url, **limits).database
    database.run("SELECT")
    proxy.pause = 0.02
    assert len(database.value("SELECT repeat('x', 12000000)")) == 12_000_000


def test_a_wait_ends_even_if_new_connections_are_lost_too(site, proxy):
    limits = {"TIMING__DATABASE__MONITOR_PROBE": "0.2", "TIMING__DATABASE__MONITOR_UNREACHABLE": "0.5"}
    database = site.connect(DATABASE_URL=proxy.url, **QUICK_TO_ASK, **limits).database
    database.run("SELECT")
    proxy.losing_new = True
    proxy.lose_connections()
    with pytest.raises(Outage, match="new connections get no answer either"):
        database.run("SELECT")


@pytest.mark.slow
def test_workers_go_on_after_losing_their_connections_in_the_middle_of_a_batch(site, trail, proxy):
    site.worker("trail", DATABASE_URL=proxy.url, **QUICK_TO_ASK)
    site.beat()
    proxy.lose_connections_at(b'INSERT INTO "trail"')
    site.append(events := [recalled(f"user {number % 8}") for number in range(40)])

    until(lambda: trail.applied() == trails(events))
    until(lambda: "a connection was dropped" in site.children[0].log.read_text())
    assert trail.letters() == []
