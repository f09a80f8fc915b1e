"""What /health is made from."""

from threading import Event

from tasks.monitoring import health_inputs
from tasks.monitoring.health import judge
from tasks.monitoring.health_inputs import Reader, Stored


def test_a_database_that_takes_no_writes_is_unhealthy(new_site):
    site = new_site()
    site.sql(f"ALTER DATABASE {site.value('SELECT current_database()')} SET default_transaction_read_only = on")
    service = site.connect()
    found = judge(service, Reader(service).read(30))
    assert (found.status, found.database_connected, found.position) == ("unhealthy", False, 0)
    assert found.reasons[0].startswith("PostgreSQL is read-only")


def test_one_slow_reading_is_no_outage_but_a_lasting_lock_is(new_site, monkeypatch):
    reader, unlocked = Reader(new_site().service), Event()
    assert isinstance(last := reader.read(30).stored, Stored)
    monkeypatch.setattr(health_inputs, "_stored", lambda *_, **__: unlocked.wait())
    monkeypatch.setattr(health_inputs, "STALE_SECONDS", 600)
    assert reader.read(0.5).stored is last
    monkeypatch.setattr(health_inputs, "STALE_SECONDS", 0)
    assert "too slow or too locked" in str(reader.read(0.1).stored)
    unlocked.set()
