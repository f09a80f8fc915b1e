"""Stored events keep their meaning until they are reread. An upcaster, in contrast, applies on every read."""

import json
import uuid

import pytest

from models.events.keys import digest_of
from tasks.journal import tombstones
from tasks.operations import reread, verification
from tests.doubles.bigquery_fixtures import bigquery as bigquery
from tests.doubles.bigquery_fixtures import flush, switch_on
from tests.events import amended, created, event, from_source, merged, recalled, studied, voided
from tests.interleaving import during_fold
from tests.site import ROOT
from tests.trail import trails

GOALS = """
from models import Count, Event, Id, Projector, Row

goals = Projector("goals")

class GoalSet(Event, frozen=True):
    user_id: Id
    {field}: Count
    {upcaster}

class Goal(Row):
    table = "goal"
    user_id: str
    minutes: int = 0

@goals.on
def set_goal(event: GoalSet, goal: Goal) -> None:
    goal.minutes = event.{field}
"""
UPCASTER = 'upcast = staticmethod(lambda sent: {"daily_minutes": sent.get("minutes")} | sent)'


def prefixed(sent):
    return sent | {"event_type": f"progress.{sent['event_type']}"}


def store_as_the_first_release_did(site, sent, **columns):
    """It kept the bytes, and ignored the fields that it did not know."""
    position = site.append([sent]).position
    assignments = "".join(f", {name} = %({name})s" for name in columns)
    sql = f"UPDATE projection_engine.journal SET data = %(data)s, original = NULL{assignments} WHERE position = %(at)s"
    site.sql(sql, {"data": json.dumps(sent).encode(), "at": position} | columns)


def recalls(site):
    site.project()
    return dict(site.sql("SELECT user_id, total_reviews FROM item_progress_view"))


def test_a_reread_shows_what_will_change_asks_and_refolds(site):
    site.append([prefixed(recalled()), prefixed(recalled(quality=9)), recalled(), event("Other")])
    site.configure(EVENT_TYPE_PREFIXES="progress.")
    assert recalls(site) == {"ann": 1}

    declined = site.cli("events", "reread", input="n", status=1).stdout
    assert "1 of 4 events will change" in declined and "position 2: recall_quality is too large" in declined
    assert site.json("events", "reread", "--type", "Other")["changed"] == {}
    assert recalls(site) == {"ann": 1}

    assert site.json("events", "reread", "--yes")["changed"] == {"ItemRecalled": 1}
    assert recalls(site) == {"ann": 2}
    assert "0 of 4 events will change" in site.cli("events", "reread").stdout
    site.cli("verify")

    site.configure(EVENT_TYPE_PREFIXES="")
    site.cli("events", "reread", "--yes")
    assert recalls(site) == {"ann": 1}
    assert [row["original"] for row in site.rows("projection_engine.journal")] == [None] * 4


def test_the_first_release_s_events_keep_their_meaning_until_then(site):
    def days():
        site.project()
        return [(str(row["date"]), row["new_items"]) for row in site.rows("learning_stats_daily")]

    sent = studied(at="2024-03-01T20:00:00Z", study_type="STUDY_TYPE_FIRST_TIME", time_zone="Asia/Tokyo")
    store_as_the_first_release_did(site, sent)
    assert (days(), site.append([sent]).duplicate) == ([("2024-03-01", 0)], 1)
    site.cli("verify")
    site.cli("events", "reread", "--yes")
    assert days() == [("2024-03-02", 1)]


def test_an_event_moves_to_its_user_also_in_bigquery_unless_that_user_was_erased(site, bigquery):
    switch_on(site, bigquery)
    for user in ("ann", "bob"):
        store_as_the_first_release_did(site, event("Other", event_id=user, userId=user), ordering_key=f"event:{user}")
    tombstones.add_finished(site.service.database, {digest_of("user:bob").hex(): None})  # As a release's erasure ended.
    site.project()
    flush(site)

    assert site.json("events", "reread", "--yes")["erased"] == 1
    flush(site)
    assert site.sql("SELECT event_id, ordering_key FROM projection_engine.journal") == [("ann", "user:ann")]
    copies = sorted(bigquery.rows["events"], key=lambda row: int(row["change_stamp"]))
    latest = {(row.get("user_id"), row["event_id"]): row["change_operation"] for row in copies}
    assert latest == {(None, "ann"): "DELETE", (None, "bob"): "DELETE", ("ann", "ann"): "INSERT"}


def test_a_repair_that_began_before_a_reread_does_not_write_what_it_folded_then(site, trail):
    def reread_and_refold():
        reread.reread(site.service, apply=True)
        site.project()

    events = [recalled(), recalled()]
    site.append([events[0], prefixed(events[1])])
    site.project()
    site.sql("UPDATE trail SET mark = 'damaged'")
    site.configure(EVENT_TYPE_PREFIXES="progress.")
    done = during_fold(trail, events[0], reread_and_refold)

    verification.verify(site.service, ["trail"], repair=True)
    done()
    assert trail.applied() == trails(events)


def test_an_upcaster_lets_old_events_fold_under_the_new_class(site):
    def deploy(field, upcaster=""):
        (module := site.folder / f"goals_{uuid.uuid4().hex}.py").write_text(
            GOALS.format(field=field, upcaster=upcaster)
        )
        site.load(module)

    deploy("minutes")
    site.append([event("GoalSet", user_id="old", minutes=10)])
    deploy("daily_minutes", UPCASTER)
    site.append([event("GoalSet", user_id="new", daily_minutes=20), event("GoalSet", user_id="late", minutes=30)])
    site.project()

    assert dict(site.sql("SELECT * FROM goal")) == {"old": 10, "new": 20, "late": 30}
    assert "minutes 10" in site.cli("history", "old").stdout
    site.cli("verify")


def reread_with(site, prefixes):
    site.configure(EVENT_TYPE_PREFIXES=prefixes)
    return site.json("events", "reread", "--yes")


def titles(site):
    site.project()
    site.cli("verify")
    return dict(site.sql("SELECT item_id, title FROM item_mapping"))


def of_user(user, item="cat", **fields):
    """It is the user's until its prefix is known, and then the item's."""
    return prefixed(created(item, user_id=user, **fields))


@pytest.mark.parametrize("page_bytes", [1, 2**20])
@pytest.mark.slow
def test_corrections_follow_their_target_there_and_back_and_into_an_export(site, new_site, monkeypatch, page_bytes):
    monkeypatch.setattr(reread, "PAGE_BYTES", page_bytes)
    cat, dog = of_user("guest"), of_user("guest", "dog")
    site.append(sent := [voided(cat), cat, dog, amended(dog, title="new"), merged("guest", "ann")])
    site.cli("archive", "--days", 0)
    for _ in range(2):
        assert reread_with(site, "progress.")["changed"]["VocabularyItemCreated"] == 2
        assert (site.append(sent).accepted, reread_with(site, "progress.")["changed"]) == (0, {})
        assert titles(site) == {"dog": "new"}
        (exported := site.folder / "export.jsonl").write_text(site.cli("events", "export").stdout)
        reread_with(site, "")
        assert [one["corrected"] for one in site.json("events", "list", "--type", cat["event_type"])] == [
            *("voided", "amended")
        ]
    site.cli("unmerge", "guest", "--yes")
    assert site.json("events", "show", cat["event_id"], "--user", "guest")["corrected"] == "voided"
    assert titles(site) == {}
    (copy := new_site()).cli("ingest", exported)
    assert titles(copy) == {"dog": "new"}


def test_a_void_that_followed_to_a_merged_user_stays_with_its_target_after_the_unmerge(site):
    site.configure(EVENT_TYPE_PREFIXES="progress.")
    site.append([cat := of_user("guest"), recalled("guest"), merged("guest", "ann")])
    site.cli("events", "void", cat["event_id"], "--yes")
    reread_with(site, "")
    site.cli("unmerge", "guest", "--yes")
    assert site.json("events", "show", cat["event_id"], "--user", "guest")["corrected"] == "voided"


def test_an_event_stays_if_its_corrections_cannot_follow(site):
    turned, split = of_user("ann"), [of_user("ann", item, event_id="split") for item in ("dog", "fox")]
    site.append([turned, amended(turned, **recalled(event_id=turned["event_id"]))])
    site.append([*map(from_source, "ab", split), voided(split[0])])
    report = reread_with(site, "progress.")
    assert (report["changed"], titles(site), recalls(site)) == ({}, {}, {"ann": 1})
    assert "its amendment" in report["reasons"]["1"] and "shares its corrections" in report["reasons"]["4"]


def test_events_that_come_under_one_key_and_id_are_sorted_out_as_at_the_append(site):
    first, other_source = (
        of_user("ann", event_id="1"),
        of_user("di", event_id="1", at="2024-03-02T09:00:00Z", title="d"),
    )
    site.append([first, of_user("bob", event_id="1", title="conflict"), from_source("/d", other_source)])
    site.append([repeat := of_user("cy", event_id="1")])
    site.configure(EVENT_TYPE_PREFIXES="progress.")
    assert reread.reread(site.service, apply=True, may_delete=False).duplicates == 1  # And it is left for the next.
    report = reread_with(site, "progress.")
    assert (report["changed"], report["duplicates"]) == ({"VocabularyItemCreated": 2}, 1)
    assert "an event with other content" in report["reasons"]["2"] and titles(site) == {"cat": "d"}
    assert site.append([first, repeat]).duplicate == 2


def test_a_reread_neither_undoes_a_merge_nor_brings_a_voided_event_back_as_a_void(site):
    merge, review = merged("guest", "ann"), recalled("guest")
    undos = [event("ReviewUndone", user_id="guest", undone_event_id=one["event_id"]) for one in (merge, review)]
    site.append([merge, review, *undos, voided(undos[1])])
    site.load(ROOT / "examples/undo.py")
    assert (reread_with(site, "")["unreadable"], recalls(site)) == (2, {"ann": 1})


def test_a_discard_follows_its_event_to_another_key(site):
    site.append([prefixed(created(user_id="ann"))])
    columns = "projector, ordering_key, position"
    site.sql(f"INSERT INTO projection_engine.discards ({columns}) VALUES ('catalog', 'user:ann', 1)")
    site.configure(EVENT_TYPE_PREFIXES="progress.")
    site.cli("events", "reread", "--yes")
    site.project()
    assert site.sql("SELECT ordering_key FROM projection_engine.discards") == [("item:cat",)]
    assert site.rows("item_mapping") == []
