"""An action's outcome says what happened, in the same words by route and by command."""

import json
from functools import partial
from unittest import mock

import pytest

from tasks.db.errors import Problem
from tests.doubles.bigquery_fixtures import switch_on
from tests.events import amended, created, event, merged, recalled, voided
from tests.workers.http.serving import answer, bearing, refusal, serving
from tests.workers.http.test_scopes import run_here
from workers import bootstrap
from workers.fleet.broker import Broker

CAP = 3


@pytest.fixture(scope="module")
def api(site, trail, bigquery):
    with serving(switch_on(site, bigquery, MAX_PARKED_KEYS=CAP)) as api:
        broker = bootstrap.broker()
        broker.app.service = bootstrap.service
        with mock.patch.object(Broker, "submit", side_effect=partial(run_here, broker)):
            yield api


def said(response, status=200):
    """Each part as its kind and its words, as a command prints them."""
    parts = answer(response, status)["outcome"]["parts"]
    return [(one["kind"], ": ".join(filter(None, (one["text"], one["cause"])))) for one in parts]


def last_action(api, **search):
    return answer(api.get("/api/actions", params=search))["items"][0]


def qualities(site, user):
    site.project()
    return [[day[f"recall_quality_{n}"] for n in range(6)] for day in site.rows("learning_stats_daily", user_id=user)]


def labels(api, user):
    events = answer(api.get("/api/events", params={"user_id": user, "event_type": "ItemRecalled"}))["items"]
    return [one["corrected"] for one in events]


def test_restoring_all_that_were_voided_gives_the_figures_and_labels_from_before(site, api):
    site.append([*(sent := [recalled("rae", quality=n) for n in (1, 2, 3)]), amended(sent[1], recall_quality=5)])
    before = qualities(site, "rae"), labels(api, "rae")
    assert before == ([[0, 1, 0, 1, 0, 1]], [None, "amended", None])
    for _ in range(2):
        assert said(api.post("/api/events/void", json={"user_id": "rae"})) == [("done", "3 events voided")]
        assert qualities(site, "rae") == []
        assert said(api.post("/api/events/restore", json={"user_id": "rae"})) == [("done", "3 events restored")]
        assert (qualities(site, "rae"), labels(api, "rae")) == before

    [(kind, words)] = said(api.post("/api/events/restore", json={"user_id": "rae"}))
    assert kind == "unchanged" and site.cli("events", "restore", "--user", "rae", "--yes").output == f"{words}\n"
    assert words.startswith("1 amended event left as amended") and qualities(site, "rae") == before[0]

    site.cli("events", "restore", "--user", "rae", "--as-sent", "--yes")
    assert (qualities(site, "rae"), labels(api, "rae")) == ([[0, 1, 1, 1, 0, 0]], [None] * 3)
    site.cli("verify", "--user", "rae")


def test_restoring_by_a_filter_leaves_what_a_publisher_or_the_user_had_voided(site, api):
    by_publisher, by_user, _ = sent = [recalled("viv", quality=n) for n in (1, 2, 3)]
    site.append([*sent, voided(by_publisher)])
    answer(api.post("/api/events", json=voided(by_user, author="viv"), headers=bearing("write", sub="viv")))
    before = qualities(site, "viv")
    site.cli("events", "void", "--user", "viv", "--yes")
    done, (kind, words) = said(api.post("/api/events/restore", json={"user_id": "viv"}))
    assert (done, kind, words[:20]) == (("done", "1 event restored"), "unchanged", "2 events left voided")
    assert qualities(site, "viv") == before == [[0, 0, 0, 1, 0, 0]]
    site.cli("events", "restore", by_publisher["event_id"], "--yes")
    site.cli("events", "restore", "--user", "viv", "--as-sent", "--yes")
    assert qualities(site, "viv") == [[0, 1, 1, 1, 0, 0]]


def test_a_restored_amendment_stays_with_its_event_through_an_unmerge(site, api):
    sent = recalled("visitor", quality=1)
    site.append([sent, merged("visitor", "member"), amended(sent | {"user_id": "member"}, recall_quality=5)])
    for verb in ("void", "restore"):
        site.cli("events", verb, sent["event_id"], "--yes")
    site.cli("unmerge", "visitor", "--yes")
    assert qualities(site, "visitor") == [[0, 0, 0, 0, 0, 1]]


def test_a_correction_shows_its_reason_and_author_to_staff_and_not_to_the_user(site, api):
    site.append([sent := recalled("cal", quality=1), amended(sent, recall_quality=4) | {"reason": "a slip"}])
    for verb, reason in (("void", "ticket 7"), ("restore", None)):
        api.post(
            f"/api/events/{verb}", json={"user_id": "cal", "reason": reason}, headers=bearing("operate", name="kim")
        )
    path = f"/api/events/{sent['event_id']}"
    found = answer(api.get(path, headers=bearing("read")))
    assert found["amended"] == {"recall_quality": {"before": 1, "after": 4}}
    assert [(one["effect"], one["reason"], one["author"], one["in_effect"]) for one in found["corrections"]] == [
        ("amended", "a slip", None, False),
        ("voided", "ticket 7", "token kim", False),
        ("amended", None, "token kim", True),
    ]
    for own in (path, "/api/users/cal/export", "/api/users/cal/history"):
        text = api.get(own, headers=bearing("read", sub="cal")).text
        assert sent["event_id"] in text and not any(word in text for word in ("kim", "ticket 7", "a slip"))


def test_events_are_counted_by_item_and_time_of_arrival_and_a_long_count_says_where_it_stopped(site, api):
    site.append(recalled("tam", item) for item in ("x", "y", "x"))
    arrived = answer(api.get("/api/events", params={"user_id": "tam"}))["items"][0]["received_at"]
    count = lambda **asked: answer(api.get("/api/event-count", params=asked))  # noqa: E731
    assert count(item_id="x", received_since=arrived) == {"total": 2, "next_position": None}
    assert count(item_id="x", received_until=arrived)["total"] == 0
    assert answer(api.get("/api/event-count", headers=bearing("read", sub="tam")))["total"] == 3
    with mock.patch.multiple(
        "tasks.queries.stored_events", _COUNTED_AT_ONCE=2, monotonic=iter(range(0, 10**6, 999)).__next__
    ):
        first = count(user_id="tam")
        assert (first["total"], count(user_id="tam", to_position=first["next_position"])["total"]) == (2, 1)


@pytest.mark.parametrize(
    ("into", "doubts"),
    [
        ("bob ", ["'bob ' has a space at its start or end", "'bob ' had no events, so check the id", "meant 'bob'"]),
        ("nobody", ["'nobody' had no events, so check the id"]),
        ("bob", []),
    ],
)
def test_a_merge_into_a_doubtful_id_warns_before_and_after_and_can_be_undone(site, api, into, doubts):
    site.append([recalled("bob"), recalled(guest := f"guest of {into}.")])
    path = f"/api/users/{guest}/merge"
    warnings = said(api.post(path, json={"into_user_id": into, "dry_run": True}))
    assert [kind for kind, _ in warnings] == ["warning"] * len(doubts)
    assert all(doubt in words for doubt, (_, words) in zip(doubts, warnings, strict=True))
    asking = site.cli("merge", guest, into, input="n\n", status=1).output
    assert all(f"warning: {words}" in asking for _, words in warnings)

    moved, *rest = said(api.post(path, json={"into_user_id": into}))
    assert moved == ("done", f"{guest!r} is merged into {into!r}; 1 event moved")
    assert rest == (doubts and [*warnings, ("warning", f"if that was a mistake, unmerge {guest!r}")])
    assert said(api.post(path, json={"into_user_id": into}))[0][0] == "unchanged"
    assert said(api.post(f"/api/users/{guest}/unmerge", json={}))[0][0] == "done"
    assert standing(api, into)["state"] == ("unknown" if doubts else "known")


def parked_twice(site, trail, user):
    for one in (events := [recalled(user), recalled(user), recalled(user)])[:2]:
        trail.break_on(one)
    site.append(events)
    site.project()
    return events


def open_letter(site, user):
    return site.value(
        "SELECT id FROM projection_engine.dead_letters WHERE ordering_key = %s AND state = 'dead'", [f"user:{user}"]
    )


@pytest.mark.parametrize(("verb", "fate"), [("discard", "discarded"), ("retry", "resolved")])
def test_a_letter_that_is_closed_is_told_apart_from_the_next_event_that_fails(site, trail, api, verb, fate):
    first, second, _ = parked_twice(site, trail, user := f"twice-{verb}")
    ids = {"ids": [open_letter(site, user)]}
    again = [("failed", "1 dead letter failed again: ValueError: no such luck")]
    assert said(api.post("/api/dead-letters/retry", json=ids)) == again
    failure = last_action(api, user_id=user, outcome="failed")
    assert (failure["subject"], failure["cause"][:23]) == (f"user:{user}, trail", "it still fails in trail")

    if verb == "retry":
        (trail.faults / first["event_id"]).unlink()
    assert said(api.post(f"/api/dead-letters/{verb}", json=ids)) == [
        ("done", f"1 dead letter {fate}"),
        ("failed", f"the next event fails too (see dead letter {open_letter(site, user)}): ValueError: no such luck"),
    ]
    recorded = {"discard": None, "retry": "the dead letter is resolved, but the next event fails too"}
    assert last_action(api, user_id=user)["cause"] == recorded[verb]
    assert said(api.post(f"/api/dead-letters/{verb}", json=ids))[0] == (
        "unchanged",
        f"1 dead letter had already been {fate}",
    )
    assert site.cli("dlq", "discard", "--user", user).output.endswith("\n1 dead letter discarded\n")
    assert second["event_id"] not in trail.applied()[user]
    assert said(api.post(f"/api/dead-letters/{verb}", json={"user_id": user}))[0][0] == "unchanged"


def test_a_retry_that_no_worker_took_is_not_said_to_have_failed_again(site, trail, api):
    parked_twice(site, trail, "untried")
    with mock.patch.object(Broker, "submit", side_effect=Problem("no worker serves the queue trail")):
        parts = said(api.post("/api/dead-letters/retry", json={"user_id": "untried"}))
    assert parts == [("failed", "1 dead letter not retried: no worker serves the queue trail")]
    trail.fix()
    site.cli("dlq", "retry", "--user", "untried")


def test_resuming_a_projector_at_its_cap_says_that_it_will_pause_again(site, trail, api):
    for one in (events := [recalled(f"capped-{number}") for number in range(CAP + 1)]):
        trail.break_on(one)
    site.append(events)
    site.project()
    done, (kind, words) = said(api.post("/api/projectors/trail/resume"))
    assert (done, kind) == (("done", "trail is no longer paused"), "warning") and "will pause again" in words
    site.project()
    assert site.value("SELECT paused FROM projection_engine.projectors WHERE name = 'trail'") == "cap"
    assert words.replace("3", "4") in site.cli("resume", "trail").output
    trail.fix()
    site.cli("dlq", "retry", "--all")
    assert said(api.post("/api/projectors/trail/resume")) == [done]


def test_a_flush_while_bigquery_hangs_gives_the_rows_in_flight_the_next_attempt_and_the_oldest_wait(
    site, api, bigquery
):
    assert answer(api.post("/api/bq-sync/flush"))["outcome"]["ok"]
    site.append([created("hanging")])
    bigquery.fail("hang")
    for _ in range(20):  # A slow machine may not have claimed the row by the first answer.
        if "1 row in flight" in str(parts := said(api.post("/api/bq-sync/flush", params={"timeout": 0.5}))):
            break
    bigquery.heal()
    assert [kind for kind, _ in parts] == ["unchanged", "failed", "pending"]
    assert parts[2][1].startswith("1 row in flight and 0 pending; the oldest has waited ")
    assert "the next attempt follows" in parts[2][1]
    site.cli("bq", "flush")

    site.append([created("refused")])
    bigquery.fail("unavailable")
    assert "1 pending; " in (words := site.cli("bq", "flush", status=1).output) and "the next attempt is at 20" in words
    bigquery.heal()
    assert last_action(api, action="bq flush")["cause"].startswith("some tables cannot be sent to")


def test_a_field_is_redacted_only_with_the_scope_erase_and_only_from_what_the_dry_run_saw(site, api):
    site.append([recalled("red", note="secret"), event("Odd", user_id="red", item_id="k")])
    asked = {"user_id": "red", "fields": ["note"]}
    assert "scope erase" in refusal(api.post("/api/events/redact", json=asked, headers=bearing("operate")), 403)
    assert "one user" in refusal(api.post("/api/events/redact", json=asked, headers=bearing("erase", sub="red")), 403)
    foreseen = answer(api.post("/api/events/redact", json=asked | {"dry_run": True}))
    required = said(api.post("/api/events/redact", json=asked | {"fields": ["item_id"], "dry_run": True}))
    assert [(kind, words[:21]) for kind, words in required] == [("warning", "not redacted: 1 event")]
    site.append([recalled("red", note="later")])
    parts = said(api.post("/api/events/redact", json=asked | {"to_position": foreseen["to_position"]}))
    assert (foreseen["events"], parts[0]) == (1, ("done", "removed 'note' from 1 event"))
    kept = json.dumps(answer(api.get("/api/users/red/export"))["events"])
    assert "secret" not in kept and "later" in kept


def test_actions_are_searched_and_name_their_subject_count_and_cause_but_no_error_or_other_id(site, api):
    site.append([*(recalled("sam") for _ in range(2)), recalled("sid"), merged("sid", "third party")])
    api.post("/api/events/void", json={"user_id": "sam", "reason": "Ticket 41"})
    assert "third party" in refusal(api.post("/api/users/sid/merge", json={"into_user_id": "sam"}), 409)
    merge, void = answer(api.get("/api/actions", params={"user_id": "sam"}))["items"]
    assert (void["subject"], void["counts"], void["cause"]) == ("user:sam", {"events": 2}, None)
    assert (merge["subject"], merge["outcome"]) == ("user:sid, user:sam", "failed")
    assert "because they are already merged" in merge["cause"] and "third" not in merge["cause"]
    assert answer(api.get("/api/actions", params={"text": "ticket 41"})) | {"items": [void]} == {
        "items": [void],
        "total": 1,
        "more": False,
        "next_offset": None,
    }
    assert [one["id"] for one in site.json("actions", "--user", "sam", "--outcome", "failed")] == [merge["id"]]
    site.cli("events", "void", "--since", "2031-01-01", "--yes")
    assert last_action(api)["subject"] == "since 2031-01-01"
    assert answer(api.get("/api/actions", params={"text": "%"}))["total"] == 0


def standing(api, user, **more):
    return answer(api.get("/api/users/-/standing", params={"user_id": user}, **more))


def test_an_id_is_known_merged_erased_or_unknown_with_its_near_matches(site, api):
    site.append([recalled("usr_10"), merged("old_10", "usr_10"), recalled("sloppy", quality=9), recalled("gone")])
    site.append([voided(recalled("padded "))])
    states = {"usr_10": "known", "old_10": "merged", "sloppy": "waiting", "usr_11": "unknown"}
    assert {user: standing(api, user)["state"] for user in states} == states
    assert (standing(api, "usr_10")["merged_user_ids"], standing(api, "old_10")["into_user_id"]) == (
        ["old_10"],
        "usr_10",
    )
    for pasted in ("usr_10 ", "\tUSR_10", "user:usr_10", '"usr_10",', "usr_10\N{ZERO WIDTH SPACE}"):
        assert standing(api, pasted)["near"] == ["usr_10"], pasted
    assert standing(api, "padded")["near"] == ["padded "]
    assert standing(api, "USR_10", headers=bearing("read", sub="USR_10"))["near"] == []

    site.project()
    assert said(api.post("/api/users/gone/erase"), 202)[0][0] == "pending"
    assert standing(api, "gone", headers=bearing("erase"))["state"] == "erasing"
    assert last_action(api, action="erase")["cause"] and last_action(api, action="erase")["counts"]["events"] == 1


def test_rejected_messages_are_chosen_by_key_and_none_that_came_later_is_acted_on(site, api):
    site.append([created("odd", title=None), recalled("odd", quality=9)])
    [seen] = answer(api.get("/api/rejected", params={"ordering_key": "item:odd"}))["items"]
    site.append([created("odd", title=None)])
    chosen = {"ordering_key": "item:odd", "to_id": seen["id"]}
    assert said(api.post("/api/rejected/retry", json=chosen)) == [("failed", "1 message rejected again")]
    retry = last_action(api)
    assert (retry["subject"], retry["outcome"], retry["counts"]["rejected"]) == ("item:odd", "failed", 1)
    assert said(api.post("/api/rejected/dismiss", json=chosen)) == [("done", "1 message dismissed")]
    assert len(site.json("rejected", "list", "--key", "item:odd")) == 1
