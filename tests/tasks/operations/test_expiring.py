"""`Personal(keep_days=...)`."""

import json
from decimal import Decimal

import pytest

from tasks.operations import expiring
from tests import payments
from tests.damage import check_records
from tests.events import event
from tests.payments import amend, buy, days_ago
from tests.readings import reasons
from tests.searching import holding
from tests.site import ROOT
from tests.waiting import until

OLD, NEW = "old@example.com", "new@example.org"


@pytest.fixture
def shop(site):
    site.load("tests.payments", LEARNING_MODELS="false")
    payments.sent.clear()
    return site


def expire(site):
    while expiring.step(site.service):
        pass
    site.project()
    site.derive()
    site.react()


def test_each_field_goes_at_its_own_time_wherever_it_is_and_a_redelivery_is_a_duplicate(shop):
    old = buy(days=91, email=OLD, name="Ann Lee")
    journaled = [
        old,
        amend(old, cents=6),
        buy("bo", days=91, mail=f"bo-{OLD.upper()}"),
        f"\x01b1|{days_ago(91)}|cy|cy-{OLD}|".encode(),
        buy("di", days=89, email=NEW, phone="555-0100"),
        buy("ed", days=91, cents=13, email=f"ed-{OLD}"),
    ]
    kept = [old | {"cents": 8}, buy(days=91, cents="many", email=OLD), buy(days=1, cents="many", email=NEW)]
    shop.append(journaled + kept)
    shop.project()
    shop.derive()
    shop.cli("archive", "--days", 0)
    assert " ".join(holding(shop, OLD)) == "buyers contacts dead_letters journal labels rejected row_states segments"
    shop.cli("dlq", "discard", "--projector", "buyers", "--yes", status=None)
    expire(shop)
    assert holding(shop, OLD) == holding(shop, "555-0100") == []
    assert holding(shop, NEW) == ["buyers", "contacts", "labels", "rejected", "segments"]
    assert holding(shop, "Ann Lee") == ["dead_letters", "journal", "segments"]
    assert [row["cents"] for row in shop.rows("buyers")] == [6, 5, 1, 5]
    assert shop.append(journaled + kept).duplicate == len(journaled)
    assert holding(shop, OLD) == []
    assert payments.sent == [{"to": None, "note": None}]  # The amendment is news. The redactions are not.
    assert not expiring.is_behind(shop.service)
    shop.cli("verify")
    [(position, days)] = shop.sql("SELECT position, extract(day FROM due_at - now()) FROM projection_engine.expiries")
    assert (position, days) == (5, 0)


def test_events_that_differ_only_in_personal_fields_are_duplicates_and_twins_agree_in_any_order(shop):
    sent = buy(email=OLD)
    assert shop.append([sent, sent | {"email": NEW}]).duplicate == shop.append([sent | {"email": None}]).duplicate == 1
    for user, emails in {"a": ["a@a", "a@b"], "b": ["b@b", "b@a"], "c": [None, "c@b"]}.items():
        twin = buy(user, email=emails[0])
        shop.append([twin, twin | {"user_id": f"{user}-guest", "email": emails[1]}])
        shop.cli("merge", f"{user}-guest", user, "--yes")
    shop.project()
    found = {row["user_id"]: (row["cents"], row["email"]) for row in shop.rows("buyers")}
    assert found == {"ann": (5, OLD), **{user: (5, f"{user}@b") for user in "abc"}}


def test_a_new_declaration_and_a_reread_reach_events_that_were_stored_before(site):
    site.load("tests.payments", LEARNING_MODELS="false")
    sent = [
        event(name, days_ago(91), user_id="ann", amount="2", email=f"{name}@example.com") for name in ("Paid", "paid")
    ]
    site.append([*sent, sent[0] | {"event_id": None}])
    expire(site)
    assert holding(site, "Paid@") == ["journal", "rejected"]
    site.load(ROOT / "examples/wallet.py")
    expire(site)
    assert holding(site, "Paid@") == ["journal"]
    site.cli("events", "reread", "--yes")
    expire(site)
    assert holding(site, "Paid@") == []
    assert site.rows("wallets") == [{"user_id": "ann", "balance": Decimal(4), "email": None}]


def test_health_names_an_event_that_cannot_be_redacted_and_the_others_go_on(shop):
    shop.append([event("Invited", days_ago(91), user_id="ann", text="hi", email=NEW), buy(days=91, email=OLD)])
    expire(shop)
    assert holding(shop, OLD) == []
    [reason] = reasons(shop.service, "personal")
    assert reason.startswith("1 event may keep personal fields past their time, the first at position 1")
    shop.cli("erase", "ann", "--yes", status=None)
    shop.sql("UPDATE projection_engine.expiries SET due_at = now() - interval '1 day'")
    assert any("is stalled, with 1 waiting" in one for one in reasons(shop.service, "personal"))
    expire(shop)
    assert reasons(shop.service, "personal") == []


def test_a_damaged_segment_is_reported_and_redacted_once_it_is_mended(shop):
    shop.append([buy(days=91, email=OLD)])
    shop.project()
    shop.cli("archive", "--days", 0)
    data = shop.value("SELECT data FROM projection_engine.segments")
    shop.sql("UPDATE projection_engine.segments SET data = 'broken'")
    expire(shop)
    assert len(reasons(shop.service, "personal")) == 1
    shop.sql(
        "UPDATE projection_engine.segments SET data = %s; UPDATE projection_engine.expiries SET due_at = now()", [data]
    )
    expire(shop)
    assert holding(shop, OLD) == reasons(shop.service, "personal") == []


def test_verify_finds_and_mends_a_redaction_that_is_not_planned(shop):
    shop.append([buy(email=OLD), buy("bo")])
    expire(shop)
    shop.cli("verify")
    shop.sql("DELETE FROM projection_engine.expiries")
    assert "the redaction of the event at position 1 is not planned" in shop.cli("verify", status=1).output
    check_records(shop, repair=True)
    expire(shop)
    assert shop.sql("SELECT position FROM projection_engine.expiries WHERE due_at > now()") == [(1,)]
    assert (
        json.loads(
            shop.json("events", "show", "--position", 1, shop.rows("projection_engine.journal")[0]["event_id"])["plain"]
        )["email"]
        == OLD
    )


@pytest.mark.slow
def test_beat_does_it(site):
    site.load(ROOT / "examples/wallet.py", LEARNING_MODELS="false")
    site.append([event("Paid", days_ago(91), user_id="ann", amount="2.50", email=OLD)])
    site.project()
    assert site.rows("wallets")[0]["email"] == OLD
    site.worker()
    site.beat()
    until(lambda: site.rows("wallets") == [{"user_id": "ann", "balance": Decimal("2.50"), "email": None}])
    assert holding(site, OLD) == []
