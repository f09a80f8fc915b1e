"""A rejected message stops counting when it is sent correctly or dismissed, and a notice can be dismissed."""

import json

import pytest

from models.events.claims import Claim, claim_of
from models.events.message import Message
from tasks.ingest import resent
from tasks.operations import sweep
from tests.events import PARSER, event, from_source, merged, recalled, voided
from tests.readings import notes
from tests.searching import holding
from tests.tasks.journal.test_damage import flip
from tests.tasks.operations.test_inactivity import ago, ingest, search
from tests.workers.http.serving import answer, serving

STATES = ("open", "resent", "dismissed")
SENT = recalled(event_id="e", aggregate_id="a", aggregate_version=2)
WHOLE = Claim("user:ann", "e", "a", 2)


def broken(sent):
    return sent | {"recall_quality": "superb"}


def states(site):
    """Of each message, the oldest first."""
    found = [one for state in STATES for one in site.json("rejected", "list", "--state", state)]
    return [one["state"] for one in sorted(found, key=lambda one: one["id"])]


def archive(site):
    site.project()
    site.cli("archive", "--days", 0)
    assert site.value("SELECT count(*) FROM projection_engine.segments")


@pytest.mark.parametrize(
    ("sent", "claim"),
    [
        (SENT, WHOLE),
        (broken(SENT), WHOLE),
        (SENT | {"event_type": None}, WHOLE),
        (SENT | {"user_id": None}, WHOLE._replace(ordering_key=None)),
        (SENT | {"event_id": "\0", "aggregate_version": 2**40}, Claim("user:ann", None, "a", None)),
        (
            {"type": "ItemRecalled", "id": 7, "data": {"userId": 8, "aggregateVersion": "2"}},
            Claim("user:8", "7", None, 2),
        ),
        (voided(SENT, event_id="v", aggregate_id="a", aggregate_version=2, at="never"), Claim("user:ann", "v")),
        ([SENT], Claim()),
    ],
)
def test_what_a_message_claims_is_read_as_far_as_it_can_be(sent, claim):
    assert claim_of(PARSER, Message(json.dumps(sent).encode())) == claim


@pytest.mark.parametrize("archived", [False, True])
def test_only_a_later_event_with_its_id_and_key_makes_up_for_a_message(site, archived):
    mended, of_another, earlier, together = (recalled() for _ in range(4))
    site.append([earlier])
    site.append([*map(broken, (mended, of_another, earlier)), together, broken(together), b"{"])
    site.append([mended, of_another | {"user_id": "bob"}, earlier])
    if archived:
        archive(site)
    assert states(site) == ["resent", "open", "open", "open", "open"]
    site.append([broken(mended)])
    assert (
        site.json("rejected", "retry", "--all", status=1)["rejected"] == site.json("status")["totals"]["rejected"] == 4
    )


def test_it_follows_merges_and_their_undoing(site):
    own, uploaded, counted = recalled("guest"), recalled("guest"), recalled("guest")
    site.append([counted | {"user_id": "ann", "item_id": "another"}])
    site.append(map(broken, (own, uploaded, counted)))
    site.append([uploaded | {"user_id": "ann"}])
    assert states(site) == ["open"] * 3
    site.append([merged("guest", "ann"), own])
    assert states(site) == ["resent", "resent", "open"]
    site.append([counted, voided(own)])
    assert states(site) == ["resent"] * 3
    site.cli("unmerge", "guest", "--yes")
    assert states(site) == ["resent", "open", "resent"]


def test_another_event_that_happens_to_have_its_id_does_not_make_up_for_a_message(site):
    first, second, third = sent = [recalled(user) for user in ("ann", "bob", "cy")]
    site.append([from_source("phone", broken(first)), broken(second), broken(third)])
    guests = third | {"user_id": "guest", "occurred_at": "2024-02-02T00:00:00Z"}
    site.append([from_source("web", first), second | {"event_type": "ItemStudied"}, guests, merged("guest", "cy")])
    assert states(site) == ["open"] * len(sent)
    site.append([from_source("phone", first | {"recall_quality": 1}), third])
    assert states(site) == ["resent", "open", "resent"]


def test_a_damaged_segment_delays_only_its_own_messages(site):
    site.append(map(broken, sent := [recalled("ann"), recalled("bob")]))
    site.append(sent)
    archive(site)
    flip(site)
    assert states(site) == ["open", "resent"]
    flip(site)
    assert states(site) == ["resent", "resent"]


def test_beat_finds_those_that_a_list_does_not_look_at(site):
    site.append(map(broken, sent := [recalled() for _ in range(resent.NEWEST + 3)]))
    site.append(sent)
    assert site.json("status")["totals"]["rejected"] == 3
    sweep.maintain(site.service)
    assert site.json("status")["totals"]["rejected"] == 0


def test_a_list_waits_for_no_locked_message(site):
    site.append([broken(sent := recalled())])
    site.append([sent])
    with site.connect().database.transaction() as tx:
        tx.run("SELECT FROM projection_engine.rejected FOR UPDATE")
        assert states(site) == ["open"]
    assert states(site) == ["resent"]


def test_a_dismissed_message_is_kept_and_counts_again_when_it_is_rejected_again(site):
    site.append([first := broken(recalled()), broken(recalled("bob"))])
    assert "say which" in site.cli("rejected", "dismiss", status=1).output
    assert site.cli("rejected", "dismiss", "--user", "ann").stdout == "1 message dismissed\n"
    action = site.json("actions")[0]
    assert (action["action"], action["details"]["user_id"]) == ("dismiss rejected", "ann")
    assert site.cli("rejected", "retry", "--all", status=1).stdout == "1 message rejected again\n"
    assert states(site) == ["dismissed", "open"]
    assert site.json("rejected", "dismiss", 1, 2) == {"dismissed": 1, "closed": 1, "waiting": 0}
    site.append([first])
    assert states(site) == ["open", "dismissed"]
    site.cli("rejected", "retry", 2, status=1)
    assert states(site) == ["open", "open"]


def test_a_message_that_is_held_for_an_erasure_cannot_be_dismissed(site):
    ingest(site, recalled())
    site.project()
    search(site).leave_tombstones(["user:ann"])
    site.append([recalled(at=ago(0))])
    assert "1 message not dismissed" in site.cli("rejected", "dismiss", 1, status=1).stdout
    assert [(one["state"], one["waits"]) for one in site.json("rejected", "list")] == [("open", True)]


def test_an_erasure_leaves_nothing_of_what_was_claimed_and_an_export_shows_none_of_it(site):
    site.append([broken(recalled("secret", event_id="secret-1", aggregate_id="secret-2", aggregate_version=1))])
    site.append([recalled("secret"), merged("secret", "bob") | {"occurred_at": "never"}])
    site.cli("rejected", "dismiss", "--user", "secret")
    assert [one["ordering_key"] for one in site.json("rejected", "list", "--state", "dismissed")] == ["user:secret"] * 2
    site.append([recalled("bob")])
    site.project()
    assert "secret" not in site.cli("export", "bob").stdout
    site.cli("erase", "secret", "--yes", status=None)
    site.clear_the_cache()
    sweep.maintain(site.service)
    assert holding(site, "secret") == []


def test_a_dismissed_notice_comes_back_with_a_new_event_and_every_count_agrees(site):
    def totals():
        listed = {name: answer(api.get(f"/api/{name}"))["total"] for name in ("rejected", "gaps", "notices")}
        assert listed == site.json("status")["totals"]
        assert len(notes(site.service, "of the type")) == listed["notices"]
        return list(listed.values())

    def outcome(path, **choice):
        found = answer(api.post(f"/api/{path}/dismiss", json=choice))["outcome"]
        return found["ok"], *(part["text"] for part in found["parts"])

    site.append([event("ItemRecaled"), event("ItemStudid"), broken(SENT | {"aggregate_version": 1}), SENT, b"{"])
    with serving(site) as api:
        assert totals() == [2, 1, 2]
        assert "2 rejected messages; see `projections rejected list`\n1 gap;" in site.cli("status").stdout
        [seen] = [one for one in site.json("notices", "list") if one["event_type"] == "ItemRecaled"]
        site.append([event("ItemRecaled")])
        choice = {name: seen[name] for name in ("event_type", "kind", "position")}
        assert outcome("notices", **choice) == (False, "1 notice not dismissed")
        assert outcome("notices", event_type="ItemRecaled") == (True, "1 notice dismissed, until new events give cause")
        assert outcome("rejected", error="JSON") == (True, "1 message dismissed")
        assert totals() == [1, 1, 1]
        assert site.json("notices", "dismiss", "--all") == {"dismissed": 1, "renewed": 0}
        assert outcome("notices", all=True) == (True, "no notice matches")
        site.append([event("ItemRecaled")])
        assert [one["count"] for one in site.json("notices", "list")] == [1]
        assert api.post("/api/notices/dismiss", json={}).status_code == 422
    assert "say which" in site.cli("notices", "dismiss", status=1).output
