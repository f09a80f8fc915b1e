"""Voids, amendments and merges give the tables of the corrected events, in every kind of projector."""

import json
from random import Random

import pytest
from msgspec.structs import asdict

from models import RetryPolicy
from models.testing import check_any_order, given
from tasks.projection import from_scratch, lanes
from tests.doubles.bigquery_fixtures import bigquery as bigquery
from tests.doubles.bigquery_fixtures import flush, switch_on
from tests.events import amended, created, event, merged, recalled, scheduled, studied, voided
from tests.site import ROOT
from tests.trail import trails

EXAMPLES = [ROOT / f"examples/{name}.py" for name in ("trouble", "inventory", "handles")]
TRIALS = """
from models import ItemRecalled, Projector, Refused, Row

trials = Projector("trials", inline=True)

class Trial(Row):
    table = "trial"
    user_id: str
    used: bool = False

@trials.on
def recalled(event: ItemRecalled, trial: Trial) -> None:
    if trial.used:
        raise Refused("only one each")
    trial.used = True
"""
INTO = {"a": "b", "b": "c", "d": "e"}


def mixture(chance):
    """What is sent, and the events that it amounts to, worked out with none of the service's code."""

    def time(month):
        return f"2024-0{month}-0{chance.randint(1, 5)}T0{chance.randint(0, 9)}:00:00Z"

    def final(user):
        return final(INTO[user]) if user in INTO else user

    sent, meant = [merged(*pair) for pair in INTO.items()], []
    for _ in range(60):
        user, item = chance.choice("abcdef"), chance.choice("xyz")
        makers = (
            recalled(user, item, chance.randint(0, 5)),
            studied(user, item),
            scheduled(user, item),
            created(item, user),
        )
        original = chance.choice(makers) | {"occurred_at": time(3)}
        versions = [("", "", original)]
        for _ in range(chance.choice((0, 0, 1, 1, 3))):
            other = recalled(user, item, 0) if "user_id" in original else created(item, "other")
            replacement = other | {"event_id": original["event_id"], "occurred_at": time(3)}
            one = chance.choice((voided(original, time(4)), amended(replacement, time(4))))
            versions.append((one["occurred_at"], one["event_id"], one.get("event")))
            sent.append(one)
        sent += [voided(original, time(5), user_id="stranger")] * (chance.random() < 0.1)
        if chance.random() < 0.9:
            sent.append(original)
            meant += filter(None, max(versions)[2:])
    return sent, [one | {"user_id": final(one["user_id"])} if "user_id" in one else one for one in meant]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_any_mixture_in_any_order_and_batching_gives_the_tables_of_the_corrected_events(site, seed):
    site.load(EXAMPLES[0])
    sent, meant = mixture(chance := Random(seed))
    left = chance.sample(sent * 2, 2 * len(sent))
    projectors = site.service.registry.with_rows()
    while left:
        size = chance.choice((1, 3, 10, 40))
        assert site.append(left[:size]).rejections == []
        left = left[size:]
        lanes.project(
            site.connect(BATCH_SIZE=str(chance.choice((2, 1000)))), chance.choice(projectors), chance.randrange(2)
        )
    site.cli("verify")
    site.project()

    for projector in projectors:
        for table in projector.tables:
            expected = given(projector, meant).rows(table.row)
            assert site.rows(table.name) == list(map(asdict, expected))
            assert given(projector, sent).rows(table.row) == expected
    before = site.tables()
    site.cli("verify", "--repair")
    assert site.tables() == before and site.rows("projection_engine.dead_letters") == []


def test_the_order_check_takes_corrections(site):
    first = recalled("guest")
    check_any_order(
        site.service.registry.projector("progress"), [first, recalled(), voided(first), merged("guest", "ann")]
    )


def test_many_corrections_of_one_key_in_a_batch_cost_one_refold(site, trail, monkeypatch):
    site.append(events := [recalled() for _ in range(20)])
    site.project()
    folded, fold = [], from_scratch.Refold.fold
    monkeypatch.setattr(from_scratch.Refold, "fold", lambda self, tx, keys: folded.append(keys) or fold(self, tx, keys))
    site.append(map(voided, events[:10]))
    for lane in range(trail.projector.lanes):
        lanes.project(site.service, trail.projector, lane)
    assert (folded, trail.applied()) == ([{"user:ann": 30}], trails(events[10:]))


def test_voiding_the_events_that_park_a_key_releases_it(site, trail):
    trail.deploy(retry=RetryPolicy(0))
    site.append(events := [recalled() for _ in range(4)])
    for bad in events[1:3]:
        trail.break_on(bad)
    for bad in events[1:3]:
        site.project()
        assert [letter["event_id"] for letter in trail.letters()] == [bad["event_id"]]
        site.cli("verify")
        site.append([voided(bad)])
    site.project()
    assert (trail.parked(), trail.applied()) == ({}, trails(events[::3]))


def test_a_merge_carries_a_discard_along_and_releases_the_old_key(site, trail):
    trail.deploy(retry=RetryPolicy(0))
    site.append(events := [recalled("guest") for _ in range(3)])
    site.sql("INSERT INTO projection_engine.discards VALUES ('trail', 'user:guest', 1)")
    trail.break_on(events[1])
    site.project()
    trail.fix()
    site.append([merged("guest", "ann")])
    site.project()
    assert (trail.parked(), trail.applied()) == ({}, {"ann": trails(events[1:])["guest"]})


def test_an_inline_rule_rejects_the_correction_that_it_refuses_and_applies_the_others_at_once(site):
    site.load(*EXAMPLES)
    first = [
        event(f"com.acme.stock.{name}", sku="tea", quantity=count) for name, count in (("received", 5), ("reserved", 3))
    ]
    sent = [*first, amended(first[1], quantity=6), voided(first[0]), amended(first[1], quantity=4)]
    site.append(sent[:2])

    assert [one.message.line for one in site.append(sent[2:]).rejections] == [1, 2]
    assert site.value("SELECT available FROM stock") == 1
    projected = given(inventory := site.service.registry.projector("inventory"), sent)
    projected.expect(inventory.tables[0].row("tea", 1), refused=["only 5", "only 0"])


def stock(name, quantity, sku="tea"):
    return event(f"com.acme.stock.{name}", sku=sku, quantity=quantity)


def append_in_batches(site, events, size):
    for start in range(0, len(events), size):
        site.append(events[start : start + size])
    return [json.loads(bytes(row["data"])) for row in site.rows("projection_engine.rejected")]


in_any_batches = pytest.mark.parametrize("size", [1, 100])


@in_any_batches
def test_a_refused_amendment_that_came_first_is_rejected_and_its_target_stands(site, size):
    site.load(*EXAMPLES)
    reserved = stock("reserved", 3)
    sent = [stock("received", 5), amended(reserved, quantity=6), reserved]
    assert (append_in_batches(site, sent, size), site.value("SELECT available FROM stock")) == (sent[1:2], 2)
    assert len(site.append(sent).rejections) == 1
    site.cli("verify")


@in_any_batches
def test_an_inline_rule_checks_each_correction_of_a_key_in_turn(site, size):
    site.load(*EXAMPLES)
    sent = [stock("received", 5), stock("reserved", 3)]
    sent += map(voided, sent[:])
    assert (append_in_batches(site, sent, size), site.value("SELECT available FROM stock")) == (sent[2:3], 5)


@in_any_batches
def test_a_later_merge_changes_no_verdict_on_the_events_before_it(site, size):
    (module := site.folder / f"trials_{size}.py").write_text(TRIALS)
    site.load(module)
    sent = [recalled("guest"), recalled("ann"), merged("guest", "ann"), recalled("bob"), recalled("bob")]
    assert append_in_batches(site, sent, size) == sent[4:]
    assert site.sql("SELECT ordering_key FROM projection_engine.parked") == [("user:ann",)]


def test_a_publisher_cannot_mark_an_event_as_discarded(site):
    site.load(*EXAMPLES)
    assert site.append(
        [{"data": stock("reserved", 9), "attributes": {"projections_discarded_by": "inventory"}}]
    ).rejections


def test_a_merge_hands_a_unique_value_over_in_the_append(site):
    site.load(*EXAMPLES)
    site.append([event("HandleClaimed", user_id="guest", handle="neko")])
    receipt = site.append([merged("guest", "ann"), event("HandleClaimed", user_id="ann", handle="Neko")])
    assert (receipt.accepted, site.sql("SELECT user_id, handle FROM user_handles")) == (2, [("ann", "neko")])


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (amended(recalled(), recall_quality=9), "event is invalid: recall_quality is too large"),
        (amended(recalled(), user_id="bob"), "another ordering key"),
        (amended(voided(recalled())), "corrections cannot be corrected"),
        (merged("ann", "ann"), "the same as user_id"),
        (merged("a", " Undefined"), "into_user_id is the placeholder ' Undefined'"),
        (merged("00000000-0000-0000-0000-000000000000", "a"), "user_id is the placeholder"),
        (merged("a", "  "), "placeholder"),
        (merged("a", "projections.erased"), "reserved"),
        (recalled() | {"event_id": "projections.Moved:3"}, "event_id starts with projections., which is reserved"),
        (event("projections.Moved"), "reserved"),
    ],
)
def test_a_correction_that_cannot_apply_is_rejected(site, sent, words):
    site.append([merged("a", "b")])
    [rejection] = site.append([merged("b", "c"), sent, merged("a", "c")]).rejections
    assert words in rejection.reason


def test_a_void_of_a_correction_does_nothing_and_corrections_open_and_close_no_gap(site, trail):
    review = recalled(aggregate_id="s", aggregate_version=2)
    void = voided(review, aggregate_id="s", aggregate_version=1)
    site.append([review, void, voided(void, aggregate_id="t", aggregate_version=5)])
    site.project()
    assert trail.applied() == {}
    assert site.sql("SELECT aggregate_id, missing_from, missing_to FROM event_gaps_view") == [("s", 1, 1)]


@pytest.mark.parametrize("named", ["a", "b", "c"])
def test_erasing_any_id_erases_the_whole_person(site, named):
    review = recalled("a")
    site.append([review, recalled("c"), recalled("b", quality=9), merged("a", "b"), merged("b", "c"), voided(review)])
    site.project()
    site.append([event("projections.Voided", ordering_key="user:a")])
    site.cli("erase", named, "--yes")

    assert site.append([*map(recalled, "abc"), merged("a", "d")]).erased == 4
    for table in ("journal", "corrections", "aliases", "rejected"):
        assert site.rows(f"projection_engine.{table}") == []
    assert not any(site.tables().values())


def test_bigquery_and_the_cache_follow(site, bigquery):
    switch_on(site, bigquery)
    site.append(sent := [recalled("guest", item) for item in "abc"])
    site.project()
    flush(site)
    site.sql("DELETE FROM projection_engine.stale_users")
    site.append([voided(sent[0]), amended(sent[1], recall_quality=1), merged("guest", "ann")])
    site.project()
    flush(site)

    latest = {(row["user_id"], row["event_id"]): row for row in bigquery.view("events_latest")}
    recalls = {
        key: json.loads(row["data"])["recall_quality"]
        for key, row in latest.items()
        if row.get("event_type") == "ItemRecalled"
    }
    assert recalls == {("ann", sent[1]["event_id"]): 1, ("ann", sent[2]["event_id"]): 4}
    assert {user for (users,) in site.sql("SELECT user_ids FROM projection_engine.stale_users") for user in users} == {
        "guest",
        "ann",
    }


def test_a_reread_can_turn_a_stored_event_into_a_void(site):
    wrong, right = recalled(quality=0), recalled(quality=5)
    site.append([wrong, event("ReviewUndone", user_id="ann", undone_event_id=wrong["event_id"]), right])
    site.project()
    site.load(ROOT / "examples/undo.py")
    site.cli("events", "reread", "--yes")
    site.project()
    assert site.sql("SELECT total_reviews, successful_reviews FROM item_progress_view") == [(1, 1)]
