"""What /health is made from."""

from threading import Event

from tasks.monitoring import health_inputs
from tasks.monitoring.health import judge
from tasks.monitoring.health_inputs import Reader, Stored
from tests.site import until


def test_a_database_that_takes_no_writes_is_unhealthy(new_site):
    site = new_site()
    site.sql(f"ALTER DATABASE {site.value('SELECT current_database()')} SET default_transaction_read_only = on")
    service = site.connect()
    found = judge(service, Reader(service).read(30))
    assert (found.status, found.database_connected, found.position) == ("unhealthy", False, 0)
    assert found.reasons[0].startswith("PostgreSQL is read-only")


def test_one_slow_reading_is_no_outage_but_a_lasting_lock_is(new_site, monkeypatch):
    site, unlocked = new_site(), Event()
    recent, stale = (Reader(site.connect(TIMING__HEALTH_STALE=seconds)) for seconds in ("600", "0"))
    last = recent.read(30).stored
    assert isinstance(last, Stored) and isinstance(stale.read(30).stored, Stored)
    monkeypatch.setattr(health_inputs, "_stored", lambda *_, **__: unlocked.wait())
    until(lambda: recent.read(0.1).stored is last)  # Once PostgreSQL itself has answered in time.
    assert "too slow or too locked" in str(stale.read(0.1).stored)
    unlocked.set()
