"""While a reaction's trigger is off, health says so, and the reaction misses nothing that the service writes."""

import pytest

from tests import alarms
from tests.alarms import alarm, happen, outside
from tests.readings import reasons

OFF = "ALTER TABLE alarms DISABLE TRIGGER USER"


@pytest.fixture
def site(site):
    alarms.reset()
    site.load("tests.alarms")
    return site


def test_a_message_is_sent_once_and_a_cancelled_timer_never(site):
    alarms.deploy(site, "notify")
    happen(site, alarm("bo", rings="2999-01-01T00:00:00Z"))
    site.sql(OFF)
    happen(site, alarm("ann"), alarm("bo", text="off"))
    site.sql(OFF.replace("DISABLE", "ENABLE"))
    assert reasons(site.service, "the trigger that feeds ring")
    site.cli("migrate")
    site.react()
    assert outside.sent == ["ann a"] and not site.rows("projection_engine.planned")
    assert not reasons(site.service, "ring")


def test_a_mirror_gets_every_deletion_and_after_a_migration_what_was_written_by_hand(site):
    alarms.deploy(site, "mirror")
    happen(site, alarm("ann"), alarm("bo"), alarm("cy"))
    site.sql(f"{OFF}; UPDATE alarms SET text = 'by hand' WHERE user_id = 'ann'")
    happen(site, alarm("bo", text="off"))
    site.cli("erase", "cy", "--yes", status=None)
    site.cli("migrate")
    site.react()
    copy = {change.key[0]: change.row and change.row.text for batch in outside.batches for change in batch}
    assert copy == {"ann": "by hand", "bo": None, "cy": None}


def test_a_time_with_an_offset_that_postgresql_cannot_read_is_followed_too(site):
    alarms.deploy(site, "notify")
    site.sql(OFF)
    happen(site, alarm("bo", rings="2999-01-02T00:00:00+23:00"))
    site.react()
    assert [str(one["at"]) for one in site.rows("projection_engine.planned")] == ["2999-01-01 01:00:00+00:00"]
