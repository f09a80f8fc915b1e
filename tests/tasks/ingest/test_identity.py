"""An event is identified by its key, its source and its id, and a correction that finds no such event says so."""

import json
from itertools import count, permutations

import pytest

from models.events.message import Message
from models.learning.progress import progress
from models.testing import check_any_order
from tasks.ingest import duplicates, intake
from tasks.journal import originals
from tasks.operations import sweep
from tests.events import amended, event, from_source, merged, recalled, scheduled, voided


def reviews(site):
    site.project()
    return dict(site.sql("SELECT user_id, sum(total_reviews) FROM item_progress_view GROUP BY 1"))


def kinds(receipt):
    return {one.kind: one.count for one in receipt.notices}


def cloudevent(source, sent):
    return {"specversion": "1.0", "source": source, "id": sent["event_id"], "data": sent}


def binary(source, sent):
    return Message(json.dumps(sent).encode(), {"ce-specversion": "1.0", "ce-source": f'"{source}"'})


@pytest.mark.parametrize("archived", [False, True])
def test_users_who_share_an_id_each_keep_their_event(site, archived):
    users = [f"u{number}" for number in range(20)]  # More segments than the archive looks through for one id.
    sent = [recalled(user) | {"event_id": "1"} for user in users]
    assert kinds(site.append(sent[:-1])) == {"shared_id": 18}
    if archived:
        site.cli("archive", "--days", 0)

    receipt = site.append([*sent, sent[17] | {"recall_quality": 0}, voided(sent[3]), amended(sent[4], item_id="dog")])

    assert (receipt.accepted, receipt.duplicate, kinds(receipt)) == (3, 19, {"shared_id": 1})
    assert ["conflicts" in one.reason for one in receipt.rejections] == [True]
    assert reviews(site) == dict.fromkeys({*users} - {"u3"}, 1)
    assert site.sql("SELECT user_id FROM item_progress_view WHERE item_id = 'dog'") == [("u4",)]


def test_two_ids_with_one_digest_are_two_events(site):
    [(ids,)] = site.sql("""
        SELECT array_agg(n::text) FROM generate_series(1, 200000) n
        GROUP BY hashtext(n::text) HAVING count(*) = 2 LIMIT 1
    """)
    first, second = (recalled() | {"event_id": one} for one in ids)
    receipts = [site.append([one]) for one in (first, second, voided(first))]
    assert [(one.accepted, one.notices) for one in receipts] == [(1, [])] * 3
    assert reviews(site) == {"ann": 1}


@pytest.mark.parametrize("together", [False, True])
def test_another_source_makes_another_event_unless_the_content_is_equal(site, together):
    first, second, third = (recalled(quality=quality) | {"event_id": "1"} for quality in (4, 2, 1))
    messages = [Message(json.dumps(cloudevent(*pair)).encode()) for pair in (("/phone", first), ("/tablet", second))]
    messages += [binary("/tablet", second), binary("/watch", first), binary("/tablet", third)]

    receipts = [intake.append(site.service, some) for some in ([messages] if together else zip(messages))]

    counts = [(one.accepted, one.duplicate, len(one.rejections)) for one in receipts]
    assert list(map(sum, zip(*counts, strict=True))) == [2, 2, 1]
    assert reviews(site) == {"ann": 2}
    site.append([amended(first, recall_quality=5)])
    assert reviews(site) == {"ann": 1}
    site.append([voided(first, at="2024-05-01T00:00:00Z")])
    assert reviews(site) == {}


@pytest.mark.parametrize("apart_by", ["source", "user"])
def test_which_of_two_events_with_one_id_and_time_is_the_latest_does_not_depend_on_arrival(site, apart_by):
    def pair(user, at):
        one, other = scheduled(user, event_id="1", at=at, interval_days=3), scheduled(user, event_id="1")
        if apart_by == "source":
            return [from_source("/phone", one), from_source("/tablet", other)]
        return [one | {"user_id": f"{user}-guest"}, other]

    first, second = pair("a", "2024-03-01T09:00:00Z"), pair("b", "2024-03-01T18:00:00+09:00")
    joining = [merged(f"{user}-guest", user) for user in "ab"] if apart_by == "user" else []
    site.append([first[0], second[1]])
    site.project()
    site.cli("archive", "--days", 0)
    site.append([first[1], second[0], *joining])
    site.project()

    assert site.sql("SELECT interval_days FROM item_progress_view") == [(3,), (3,)]
    assert site.json("show", "b", "--at", "2025-01-01", "--table", "item_progress_view")[0]["interval_days"] == 3
    site.cli("verify")
    check_any_order(progress, [*first, *joining], shuffles=5)


def test_events_of_other_sources_with_the_id_are_not_parsed_again(site, monkeypatch):
    sent = [from_source(f"/{number}", recalled(event_id="1", item=f"item {number}")) for number in range(20)]
    site.append(sent[1:])
    real, read = duplicates._as_read_today, []
    monkeypatch.setattr(duplicates, "_as_read_today", lambda *stored: (read.append(stored), real(*stored))[1])
    assert (site.append(sent[:1]).accepted, read) == (1, [])


def test_a_message_that_today_has_another_key_is_still_a_duplicate(site):
    site.append([sent := event("old.VocabularyItemCreated", user_id="ann", item_id="cat", title="t")])
    site.configure(EVENT_TYPE_PREFIXES="old.")
    assert site.append([sent]).duplicate == 1


def test_an_event_that_is_uploaded_again_after_signing_in_counts_once_in_any_order(site):
    expected = {}
    for number, order in enumerate(list(permutations(range(4)))[::2]):
        guest, user = f"g{number}", f"u{number}"
        own, other = recalled(guest), recalled(guest, quality=1)
        sent = [[own, other], [own | {"user_id": user}], [other | {"user_id": user, "recall_quality": 2}]]
        for part in order:
            site.append([*sent, [merged(guest, user)]][part])
            if number in (3, 8):
                site.project()
        expected[user] = 3

    assert reviews(site) == expected
    site.cli("verify")
    assert site.json("show", "u0", "--at", "2025-01-01", "--table", "item_progress_view")[0]["total_reviews"] == 3
    site.cli("unmerge", "g0", "--yes")
    assert reviews(site) == expected | {"g0": 2, "u0": 2}


def test_a_placeholder_user_gets_a_notice_and_joins_nobody(site):
    receipt = site.append([recalled("a"), recalled("NULL"), merged("a", "[object Object]"), merged("NULL", "a")])

    assert (len(receipt.rejections), kinds(receipt)) == (2, {"placeholder_user": 1})
    assert reviews(site) == {"a": 1, "NULL": 1}
    assert "placeholder" in site.cli("merge", "a", "None", "--yes", status=1).output


@pytest.mark.parametrize("arrival", ["together", "target first", "target last"])
def test_a_correction_that_cannot_apply_gets_one_notice_and_is_not_shown_as_applied(site, arrival):
    review, merge = recalled("bo"), merged("guest", "bo")
    strangers = voided(review, user_id="teacher")
    useless = {
        "another ordering key": strangers,
        "lacks its target's ordering key": event("projections.Voided", voided_event_id=review["event_id"]),
        "it names a correction": voided(strangers, user_id="bo"),
        "under its own user_id": voided(merge, user_id="bo"),
    }
    targets, voids = [review, merge], list(useless.values())
    batches = {"together": [targets + voids], "target first": [targets, voids], "target last": [voids, targets]}
    for batch in [*batches[arrival], targets]:
        site.append(batch)

    assert reviews(site) == {"bo": 1}
    found = dict(site.sql("SELECT kind, count FROM projection_engine.notices"))
    assert found == {"target_elsewhere": 1, "no_key": 1, "target_uncorrectable": 2}
    for words, void in useless.items():
        outcomes = set(site.json("events", "show", void["event_id"])["projectors"].values())
        assert [one.startswith("skipped: ") and words in one for one in outcomes] == [True]


def test_a_correction_gets_a_notice_once_it_has_waited_too_long(site):
    waiting, undoing = voided(late := recalled()), voided(merge := merged("guest", "ann"))
    assert site.append([waiting, merge, undoing]).notices == []
    sweep.maintain(site.service)
    assert site.rows("projection_engine.notices") == []

    site.sql("UPDATE projection_engine.journal SET received_at = now() - interval '25 hours'")
    for _ in range(2):
        sweep.maintain(site.service)
    site.project()

    assert site.sql("SELECT kind, count FROM projection_engine.notices") == [("target_missing", 1)]
    assert "has not arrived" in site.cli("status", status=None).output
    shown = [
        site.json("events", "show", one["event_id"])["projectors"]["progress"] for one in (waiting, merge, undoing)
    ]
    assert [one.split(":")[0] for one in shown] == ["waiting", "skipped", "applied"]
    site.append([late])
    assert reviews(site) == {}


def test_a_merge_elsewhere_during_the_search_for_repeats_loses_no_other_key_s_rows(site, monkeypatch):
    users = [f"u{number}" for number in range(6)]
    site.append([*map(recalled, users), *(voided(recalled(user)) for user in users)])
    site.append(cloudevent(source, recalled(item=source) | {"event_id": "1"}) for source in "ab")
    numbers = count()
    monkeypatch.setattr(originals, "rewrites", lambda _: next(numbers))

    assert reviews(site) == dict.fromkeys(users, 1) | {"ann": 2}
