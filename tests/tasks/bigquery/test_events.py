"""What `events_latest` shows when events share an id or change hands, and what an erasure leaves of their copies."""

import json

from models.events.devices import marked
from tasks.bigquery import journal_export
from tasks.journal import lookup
from tests.doubles.bigquery_fixtures import flush, queue
from tests.events import created, event, from_source, merged, recalled, voided


def shown(site, bigquery):
    """The user, id and item of each event that is no correction."""
    site.project()
    flush(site)
    rows = [row for row in bigquery.view("events_latest") if not row["event_type"].startswith("projections.")]
    return sorted((row.get("user_id", ""), row["event_id"], json.loads(row["data"]).get("item_id")) for row in rows)


def erase(site, *whom):
    site.cli("erase", *whom, "--yes", status=None)
    site.sql("UPDATE projection_engine.bq_erasures SET due_at = now()")
    for _ in range(2):
        flush(site)
        site.sql("UPDATE projection_engine.bq_erasures SET due_at = now()")
    assert site.rows("projection_engine.bq_erasures") == site.rows("projection_engine.bq_erased_events") == []


def as_a_release_sent(bigquery):
    for row in bigquery.rows["events"]:
        del row["origin"]
        if row["change_operation"] == "DELETE":
            del row["position"]


def test_events_of_other_users_items_and_sources_with_one_id_are_all_shown(synced, bigquery):
    sourced = [from_source(f"/{item}", recalled("ann", item, event_id="1")) for item in ("cat", "dog")]
    items = [created(item, event_id="1") for item in ("cat", "dog")]
    synced.append([*sourced, *items, bobs := recalled("bob", event_id="1")])
    kept = [("", "1", "dog"), ("ann", "1", "cat"), ("ann", "1", "dog")]
    assert shown(synced, bigquery) == [("", "1", "cat"), *kept, ("bob", "1", "cat")]
    synced.append([voided(bobs), voided(items[0])])
    bigquery.fail("lost_reply", times=1, table="events")
    shown(synced, bigquery)
    assert shown(synced, bigquery) == kept


def test_a_devices_event_hides_none_whose_id_it_takes(synced, bigquery):
    void = voided(recalled("ann"))
    of_device = [{"data": one, "attributes": marked({})} for one in (recalled("ann", event_id="1"), void)]
    synced.append([event("Paid", user_id="ann", event_id="1", item_id="book"), void, *of_device])
    assert shown(synced, bigquery) == [("ann", "1", "book"), ("ann", "1", "cat")]
    assert len(bigquery.view("events_latest")) == 4


def test_events_that_a_merge_makes_equal_are_shown_once_until_it_is_undone(synced, bigquery):
    alike = [recalled("guest", event_id="same"), event("Other", event_id="unknown", user_id="guest")]
    synced.append([*alike, *(one | {"user_id": "ann"} for one in alike)])
    synced.append([recalled("guest", "dog", event_id="differs"), recalled("ann", event_id="differs")])
    apart = shown(synced, bigquery)
    synced.append([merged("guest", "ann")])
    together = [("differs", "cat"), ("differs", "dog"), ("same", "cat"), ("unknown", None)]
    assert shown(synced, bigquery) == [("ann", *one) for one in together]
    synced.cli("unmerge", "guest", "--yes")
    assert shown(synced, bigquery) == apart and len(apart) == 6


def test_a_lane_that_queues_an_event_during_its_merge_leaves_no_copy_under_the_guest(synced, bigquery):
    position = synced.append([recalled("guest", event_id="1")]).position
    [before] = lookup.identities(synced.service.database, [position])
    synced.append([merged("guest", "ann")])
    journal_export.queue(synced.service.database, [before])
    assert shown(synced, bigquery) == [("ann", "1", "cat")]


def test_an_event_that_is_sent_again_after_a_restore_is_shown_once(synced, bigquery):
    synced.append([lost := recalled(event_id="1")])
    shown(synced, bigquery)
    synced.sql("DELETE FROM projection_engine.journal")
    synced.append([lost])
    assert shown(synced, bigquery) == [("ann", "1", "cat")]
    synced.append([voided(lost)])
    assert shown(synced, bigquery) == []


def test_a_release_s_copies_and_queue_entries_still_count(synced, bigquery):
    sent = [recalled(event_id=name) for name in ("kept", "voided", "voided later")]
    synced.append([*sent, voided(sent[1]), created(event_id="item")])
    shown(synced, bigquery)
    as_a_release_sent(bigquery)
    synced.append([recalled(event_id="queued")])
    synced.project()
    synced.sql("UPDATE projection_engine.bq_sync_queue SET position = NULL")
    others = [created("dog", event_id="item"), recalled("bob", event_id="queued")]
    synced.append([voided(sent[2]), *others, voided(others[0])])
    wanted = [("", "item", "cat"), ("ann", "kept", "cat"), ("ann", "queued", "cat"), ("bob", "queued", "cat")]
    assert shown(synced, bigquery) == wanted
    synced.cli("bq", "backfill", "journal")
    assert shown(synced, bigquery) == wanted
    delete = {"event_id": "kept", "user_id": "ann", "change_operation": "DELETE"}  # As during a rolling deploy.
    bigquery.rows["events"].append(delete | {"change_stamp": synced.value("SELECT projection_engine.bq_stamp()")})
    assert shown(synced, bigquery) == [wanted[0], *wanted[2:]]


def test_erasing_an_unmerged_guest_removes_the_copies_under_the_account_and_no_others(synced, bigquery):
    synced.append([recalled("guest", "secret", event_id=name) for name in ("1", "guest's")])
    synced.append([recalled("ann", event_id="1"), merged("guest", "ann")])
    shown(synced, bigquery)
    synced.cli("unmerge", "guest", "--yes")
    synced.cli("archive", "--days", 0)
    shown(synced, bigquery)
    erase(synced, "guest")
    left = str([bigquery.rows["events"], queue(synced, table_name="journal")])
    assert "secret" not in left and "guest" not in left
    assert shown(synced, bigquery) == [("ann", "1", "cat")]


def test_erasing_the_account_leaves_the_unmerged_guest_and_no_merge_that_names_it(synced, bigquery):
    synced.append([recalled("guest", event_id="1"), recalled("annika", event_id="1"), merged("guest", "annika")])
    shown(synced, bigquery)
    synced.cli("unmerge", "guest", "--yes")
    shown(synced, bigquery)
    erase(synced, "annika")
    assert shown(synced, bigquery) == [("guest", "1", "cat")] and "annika" not in str(bigquery.rows)
    assert "projections.Merged" in [row["event_type"] for row in bigquery.view("events_latest")]


def test_an_erasure_removes_the_copies_that_a_release_s_reread_left(synced, bigquery, monkeypatch):
    for module in ("erasure", "deleting"):
        monkeypatch.setattr(f"tasks.bigquery.{module}.EVENTS_AT_ONCE", 1)
    synced.configure(EVENT_TYPE_PREFIXES="old.")
    moving = [
        created(event_id=f"secret {n}", user_id="ann") | {"event_type": "old.VocabularyItemCreated"} for n in "12"
    ]
    synced.append([*moving, other := created("dog", event_id="other"), voided(other)])
    shown(synced, bigquery)
    synced.configure(EVENT_TYPE_PREFIXES="")
    synced.cli("events", "reread", "--yes")
    shown(synced, bigquery)
    as_a_release_sent(bigquery)
    synced.append([recalled(event_id="other")])
    erase(synced, "ann")
    assert "secret" not in str(bigquery.rows["events"]) and shown(synced, bigquery) == []


def test_an_erasure_that_a_release_s_worker_finished_is_taken_up_again(synced, bigquery):
    synced.append([created(), created("dog")])
    shown(synced, bigquery)
    synced.cli("erase", "--key", "item:cat", "--yes", status=None)
    synced.sql("DELETE FROM projection_engine.bq_erasures")
    erase(synced, "nobody")
    assert [item for *_, item in shown(synced, bigquery)] == ["dog"]
