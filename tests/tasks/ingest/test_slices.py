"""A heavy batch is appended in slices, others get in between, and its work grows only with its size."""

import json
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from models.events.keys import digest_of
from models.events.message import Message
from models.projection import incremental
from tasks.db import database
from tasks.ingest import admission, intake
from tasks.journal import corrections
from tasks.projection import fold_watchdog, incremental_refold
from tasks.projection.crash_markers import Crash, Marker
from tests.events import amended, event, merged, recalled, voided
from tests.interleaving import WAITING_FOR_A_LOCK
from tests.site import PATIENCE_SECONDS, until
from tests.workers.http.serving import answer, serving
from workers import bootstrap

RULES = """
from models import *

folded, hooks = [], {}
names = Projector("names", inline=True, time_order=TIME_ORDER)

class Named(Event, frozen=True):
    user_id: Id
    name: str = ""
    slot: str = "main"
    spend: int = 0

class Name(Row):
    table, unique = "names", (("name",),)
    user_id: str
    slot: str
    name: str | None = None
    stamp: str = ""

class Purse(Row):
    table = "purses"
    user_id: str
    spent: int = 0

@names.on
def named(event: Named, row: Name, purse: Purse):
    folded.append(event.event_id)
    hooks.get(event.event_id, hooks.get(None, int))()
    purse.spent += event.spend
    if purse.spent > 3:
        raise Refused("too dear")
    if event.name == "nobody":
        return Delete(row)
    if event.stamp > row.stamp:
        row.name, row.stamp = event.name or None, event.stamp
"""


def load(site, time_order=False, **variables):
    (module := site.folder / f"rules_{uuid.uuid4().hex}.py").write_text(RULES.replace("TIME_ORDER", str(time_order)))
    site.load(module, **variables)
    return sys.modules[module.stem]


def named(user="ann", name="", **fields):
    return event("Named", user_id=user, name=name, **fields)


def stored(site):
    return [one for (one,) in site.sql("SELECT event_id FROM projection_engine.journal ORDER BY position")]


@pytest.fixture
def clock(monkeypatch):
    """The append's time passes only when a test adds to this list."""
    start, passed = time.monotonic(), []
    for module in (database, admission, fold_watchdog):
        monkeypatch.setattr(module, "monotonic", lambda: start + sum(passed))
    return passed


def test_voids_of_other_types_cost_a_rule_nothing(site):
    rules = load(site)
    site.append([named(name="neko"), *(recalls := [recalled() for _ in range(50)])])
    assert (site.append(map(voided, recalls)).accepted, len(rules.folded)) == (50, 1)


def test_linking_voids_to_their_targets_compares_no_void_with_every_other(site):
    site.append(recalls := [recalled() for _ in range(200)])
    site.append(map(voided, recalls))
    links = {"positions": [*range(201, 401)], "numbers": [0] * 200, "targets": [*range(1, 201)]}
    with site.service.database.transaction() as tx:
        plan = tx.values(f"EXPLAIN ANALYZE {corrections._RELINK.split(';')[1]}", links)
    assert "Removed by Join Filter" not in "\n".join(plan)


@pytest.mark.parametrize(("users", "order"), [(1, list), (1, reversed), (3, list), (24, list)])
def test_voids_of_its_own_events_cost_a_few_folds_each(site, users, order):
    rules = load(site)
    site.append(claims := [named(f"user {number % users}") for number in range(48)])
    rules.folded.clear()
    assert site.append(map(voided, order(claims))).accepted == 48
    assert len(rules.folded) <= 5 * 48
    assert site.rows("names") == site.rows("purses") == []


def test_that_holds_across_slices_and_for_refused_amendments(site):
    rules = load(site)
    site.append(claims := [named() for _ in range(30)])
    site.configure(TIMING__APPEND_SLICE=0)
    rules.folded.clear()
    assert len(site.append(amended(claim, spend=9) for claim in reversed(claims)).rejections) == 30
    assert len(rules.folded) <= 6 * 30


def mixture(chance):
    claims, sent = [], []
    for _ in range(45):
        at, name = f"2024-03-0{chance.randint(1, 9)}T00:00:00Z", chance.choice(["a", "b", "c", "", "nobody"])
        fields = {"name": name, "spend": chance.randint(-2, 3), "slot": chance.choice(["main", "main", "spare"])}
        if not claims or chance.random() < 0.45:
            claims.append(named(chance.choice(["ann", "bo"]), at=at, **fields))
            sent += [amended(claims[-1], at, spend=chance.choice([0, 9]))] * (chance.random() < 0.1) + claims[-1:]
        else:
            target = chance.choice(claims)
            sent.append(chance.choice([voided(target, at), amended(target, at, **fields), target]))
    return [*sent[:30], merged("cy", "ann"), *sent[30:]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_verdicts_and_rows_are_those_of_plain_refolds_one_event_at_a_time(new_site, seed, monkeypatch):
    def outcome(site, batches):
        load(site, time_order=seed % 3 == 2, TIMING__APPEND_SLICE=0 if seed % 3 == 1 else 60)
        for batch in batches:
            site.append(batch)
        assert site.json("verify", "names")["differing"] == 0
        rejected = sorted(bytes(one["data"]) for one in site.rows("projection_engine.rejected"))
        return rejected, [one for one in stored(site) if "Moved" not in one], site.rows("names"), site.rows("purses")

    sent = mixture(Random(seed))
    together = outcome(new_site(), [sent])
    monkeypatch.setattr(incremental_refold, "_PLAIN_REFOLDS", 1000)
    assert together[0] and together == outcome(new_site(), [[one] for one in sent])


def test_a_history_too_large_to_keep_is_refolded_from_empty(site, monkeypatch):
    load(site)
    monkeypatch.setattr(incremental, "MAX_BYTES", 2000)
    site.append(claims := [named(name=f"name {number}") for number in range(10)])
    assert site.append(map(voided, claims[:1:-1])).accepted == 8
    assert site.value("SELECT name FROM names") == "name 1"


@pytest.mark.parametrize("void", [False, True])
def test_a_value_that_is_given_up_later_in_the_batch_is_not_yet_free(site, void):
    load(site)
    site.append([named("bo", "neko"), bo := named("bo", "inu"), ann := named("ann", "neko")])
    sent = [voided(bo), voided(ann)] if void else [named("cy", "neko"), named("ann", "tora")]
    assert [one.message.line for one in site.append(sent).rejections] == [1]


def test_a_value_that_a_row_has_only_for_a_while_is_checked_with_no_fold_repeated(site):
    rules = load(site)
    assert site.append([named("bo", "neko"), *(named(name=f"name {n}") for n in range(20))]).accepted == 21
    assert len(rules.folded) == 21
    assert [one.message.line for one in site.append([named(name="neko"), named(name="tora")]).rejections] == [1]


def test_a_refused_event_that_comes_again_in_the_batch_is_judged_again(site):
    load(site)
    receipt = site.append([dear := named(spend=4), named(spend=-1), dear, dear])
    assert (receipt.accepted, receipt.duplicate, [one.message.line for one in receipt.rejections]) == (2, 1, [1])


@pytest.mark.parametrize("seconds", [0, 60])
def test_an_early_amendment_that_is_refused_is_reported_however_the_batch_is_cut(site, seconds):
    load(site, TIMING__APPEND_SLICE=seconds)
    receipt = site.append([amended(claim := named(), spend=9), claim])
    assert (receipt.accepted, [one.message.line for one in receipt.rejections]) == (1, [1])
    assert len(site.rows("projection_engine.rejected")) == 1


def test_a_strict_rule_rejects_a_deadly_event_until_an_operator_retries_it(site):
    rules, deadly = load(site), named()
    digest = digest_of(f"user:ann {deadly['event_id']}")[:8].hex()
    Marker(site.service, "append names", Crash).write(Crash(1, isolating=True, digests=[digest]))
    [rejection] = site.append([deadly, deadly | {"user_id": "bo"}]).rejections
    assert (rejection.message.line, len(rules.folded)) == (1, 1) and "WorkerLost" in rejection.reason
    assert site.json("rejected", "retry", "--all")["accepted"] == 1


def test_slow_folds_are_committed_in_slices(site, clock):
    rules = load(site, TIMING__APPEND_SLICE=10)
    rules.hooks[None] = lambda: clock.append(1)
    assert site.append(sent := [named(f"user {number}") for number in range(40)]).accepted == 40
    sizes = [size for (size,) in site.sql("SELECT count(*) FROM projection_engine.journal GROUP BY xmin::text")]
    assert (stored(site), max(sizes)) == ([one["event_id"] for one in sent], 5)
    assert len(rules.folded) <= 40 + 12


def test_one_very_slow_fold_is_tried_twice_at_most(site, clock):
    rules = load(site, TIMING__APPEND_SLICE=1)
    slow = (sent := [named(f"user {number}") for number in range(40)])[25]["event_id"]
    rules.hooks[slow] = lambda: clock.append(5)
    assert (site.append(sent).accepted, rules.folded.count(slow)) == (40, 2)


def test_a_statement_that_is_slow_for_many_events_is_cancelled_and_the_batch_cut(site):
    site.configure(TIMING__APPEND_SLICE=0.2, TIMING__INLINE_LOCK_WAIT=0.2)
    site.sql("""
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN PERFORM pg_sleep(600) FROM added HAVING count(*) > 3; RETURN NULL; END';
        CREATE TRIGGER dawdle AFTER INSERT ON projection_engine.journal REFERENCING NEW TABLE AS added
        EXECUTE FUNCTION dawdle()
    """)
    assert site.append([recalled() for _ in range(4)]).accepted == 4


@pytest.mark.parametrize("sender", ["thread", "process", "http"])
def test_another_sender_gets_in_after_the_slice_that_it_waited_for(site, sender):
    rules, other, answers = load(site, TIMING__APPEND_SLICE=0), recalled("bo"), []
    sent, onlooker = [named(f"user {number}") for number in range(20)], site.connect()
    with serving(site) as api, ThreadPoolExecutor(1) as pool:
        appends = bootstrap.service().append_queue if sender == "http" else site.service.append_queue

        def send(events):
            return answer(api.post("/api/events", json=events)) if sender == "http" else site.append(events)

        def as_another_process(events):
            return intake.append(onlooker, [Message(json.dumps(one).encode()) for one in events])

        def meanwhile():
            answers.append(pool.submit(as_another_process if sender == "process" else send, [other]))
            until(lambda: len(appends.queue) == 2 or onlooker.database.value(WAITING_FOR_A_LOCK))

        rules.hooks[sent[3]["event_id"]] = meanwhile
        send(sent)
        answers[0].result(PATIENCE_SECONDS)
    # PostgreSQL wakes a waiter, but does not hand it the row's lock.
    assert stored(site).index(other["event_id"]) in (range(4, 20) if sender == "process" else [4])
