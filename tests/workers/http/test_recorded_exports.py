"""Exports of people's data in the record of actions."""

import pytest

from tasks.audit import actions
from tasks.journal import tombstones
from tasks.operations import erasure
from tests.events import recalled
from tests.workers.http.serving import answer, bearing, refusal


@pytest.fixture(autouse=True)
def empty_record(site):
    site.sql("DELETE FROM projection_engine.actions")


def exports(site):
    return [(one["via"], one["details"]) for one in site.json("actions")[::-1] if one["action"] == "export"]


def test_every_way_of_exporting_is_recorded_until_an_erasure_takes_the_person_out(site, api):
    site.append([recalled("di-7")])
    answer(api.get("/api/users/di-7/export", headers=bearing("read", name="kim")))
    answer(api.get("/api/users/di-7/export", headers=bearing("read", sub="di-7", name="Di Seven")))
    site.cli("export", "di-7")
    site.cli("events", "export", "--user", "di-7", "--anonymise")
    site.cli("events", "export")
    refusal(api.get("/api/users/nobody/export"), 404)
    refusal(api.get("/api/users/di-7/export", headers=bearing("read", sub="another")), 403)
    person = {"ordering_key": "user:di-7"}
    assert exports(site) == [
        ("route", person),
        ("route", person),
        ("command", person),
        ("command", person | {"anonymise": True}),
        ("command", {}),
    ]
    assert [one["who"] for one in site.json("actions")[-2:]] == ["user di-7", "token kim"]

    site.cli("erase", "di-7", "--yes")
    site.sql("ALTER TABLE projection_engine.actions ADD CHECK (who || details NOT ILIKE '%di_7%')")  # Not for a moment.

    refusal(api.get("/api/users/di-7/export", headers=bearing("read", sub="di-7")), 404)
    site.cli("events", "export", "--user", "di-7")
    assert exports(site)[5:] == [("command", {"ordering_key": "(erased)"})]


def test_a_users_own_exports_are_counted_in_one_entry(site, api):
    site.append([recalled("eve"), recalled("fay")])
    for number, user in enumerate(["eve", "fay", "eve", "eve"]):
        answer(api.get(f"/api/users/{user}/export", headers=bearing("read", sub=user, name=f"name {number}")))
    eve, fay = site.json("actions")
    assert (eve["who"], eve["details"]["times"], fay["details"]) == ("user eve", 3, {"ordering_key": "user:fay"})
    assert site.value("SELECT %s::timestamptz < %s::timestamptz", [eve["details"]["first_at"], fay["at"]])


def test_a_user_who_asks_again_for_their_erasure_adds_no_entry(site, api):
    site.append([recalled("flo")])
    for _ in range(3):
        answer(api.post("/api/users/flo/erase", headers=bearing("erase", sub="flo")))
    assert [(one["who"], one["action"]) for one in site.json("actions")] == [("user (erased)", "erase")]


def test_an_erasure_that_ends_while_an_export_is_being_recorded_leaves_no_id(site, monkeypatch):
    site.append([recalled("gus-3")])

    def erase_after_the_check(*arguments):
        found = tombstones.erased(*arguments)
        monkeypatch.undo()
        erasure.leave_tombstone(site.service, "user:gus-3")
        erasure.finish(site.service, "user:gus-3")
        return found

    monkeypatch.setattr(actions, "tombstones", type("Racing", (), {"erased": erase_after_the_check}))
    site.cli("export", "gus-3")
    assert exports(site) == [("command", {"ordering_key": "(erased)"})]


def test_a_read_only_database_gives_the_journal_but_no_person_unrecorded(new_site):
    site = new_site()
    site.append([recalled("hal")])
    site.configure(DATABASE_URL=site.variables["DATABASE_URL"] + "?options=-cdefault_transaction_read_only%3Don")
    for command in (["export", "hal"], ["events", "export", "--user", "hal"]):
        refused = site.cli(*command, status=1)
        assert not refused.stdout and "the export cannot be recorded" in refused.stderr
    whole = site.cli("events", "export")
    assert '"hal"' in whole.stdout and "the export cannot be recorded" in whole.stderr
