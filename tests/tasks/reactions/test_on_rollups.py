"""Reactions on rollups: they see no passing state, and history stays history wherever a batch ends."""

import random
import sys
from datetime import UTC, datetime

import pytest

from models import ItemRecalled, LearningSession, Message, Mirror, Notify, Projector, Refused, Rollup, Row, derived
from models.events.keys import lane_of
from tasks.projection import batch, lanes, rollups
from tasks.reactions import planning
from tasks.refold import replay
from tests import alarms
from tests.alarms import outside
from tests.events import amended, event, merged, recalled, started, voided
from tests.readings import reasons
from tests.site import ROOT, until
from tests.tasks.reactions.test_history import OLD, ago, happen, new, now, old

ANN = "ann"
GUEST = next(user for user in "abcdefgh" if lane_of(f"user:{user}", 2) != lane_of(f"user:{ANN}", 2))


class Grade(Row):
    table = "grades"
    user_id: str
    item_id: str
    recall_quality: int
    recalls: int = 0


def declared(**options):
    grading = Projector("grading", **options)

    @grading.on
    def count(event: ItemRecalled, row: Grade) -> None:
        outside.broken(event)
        row.recalls += 1

    return grading


SUM = {"sums": {"recalls": "recalls"}}
items = Rollup("items", Grade, by=["item_id"], **SUM)
users = Rollup("users", Grade, by=["item_id", "user_id"], **SUM)
whole = Rollup("whole", users, **SUM)
least = Rollup("least", users, minima={"recalls": "recalls"})


def notify(rollup, calls=lambda row: range(1, (row.recalls or 0) + 1), **options):
    """By default it calls for one message for each recall, named by its number."""

    def messages(row):
        return [Message(str(name), **options) for name in calls(row)]

    return Notify(f"of_{rollup.name}", rollup, messages, lambda delivery: outside.sent.append(delivery.name))


def deploy(site, *reactions, **options):
    alarms.reset()
    module = site.folder / f"{site.folder.name}_{len(list(site.folder.glob('*.py')))}.py"
    declarations = {
        "grading": declared(**options),
        **{one.name: one for one in (items, users, whole, least, *reactions)},
    }
    module.write_text(f"from {__name__} import DECLARED\nglobals().update(DECLARED)")
    sys.modules[__name__].DECLARED = {f"the_{name}": one for name, one in declarations.items()}
    site.load(module)
    site.react()


@pytest.mark.parametrize("options", [{"batch_size": 1}, {}, {"inline": True}, {"time_order": True}], ids=str)
@pytest.mark.parametrize("rollup", [items, whole], ids=["rollup", "of a rollup"])
def test_what_a_shared_row_sends_does_not_depend_on_where_a_batch_ends(site, rollup, options, monkeypatch):
    monkeypatch.setattr(batch, "MOST_WRITES", 4)
    deploy(site, notify(rollup), lanes=1, **options)
    events = [new(), old("bo"), old(), new("cy"), old(), new("bo"), new(), old("cy")]
    assert happen(site, *events) == ["1", "4", "6", "7"]


def test_a_users_own_group_tells_history_from_news_within_one_write(site):
    deploy(site, notify(users))
    assert happen(site, old(), new(), old() | {"recall_quality": 1}, old("bo")) == ["2"]
    assert [one["state"] for one in site.json("reactions", "show", ANN)].count("passed") == 2
    site.cli("erase", ANN, "--yes")
    assert not site.rows("projection_engine.settled", ordering_key=f"user:{ANN}")


def refuse(_):
    raise Refused("not yet")


@pytest.mark.parametrize(("rollup", "sent"), [(items, ["3"]), (whole, ["3"]), (least, ["2"])], ids=list("abc"))
def test_a_parked_keys_retry_tells_its_history_from_its_news(site, rollup, sent):
    deploy(site, notify(rollup), lanes=1)
    happen(site, old("bo"))
    if rollup is least:
        happen(site, old(), old("bo"), old("bo"))
    outside.broken = refuse
    assert happen(site, *[old()] * (rollup is not least), new(), old(), old()) == []
    outside.broken = lambda _: None
    assert replay.replay(site.service, key=f"user:{ANN}")["ok"]
    assert happen(site) == sent


def test_a_half_applied_merge_sends_nothing_and_status_says_why(site):
    site.configure(TIMING__LAG_DEGRADED=0.001)
    deploy(site, notify(items), lanes=2)
    assert happen(site, new(), new(GUEST)) == ["1", "2"]
    site.append([now(merged(GUEST, ANN))])
    lanes.project(site.service, site.service.registry.projector("grading"), lane_of(f"user:{ANN}", 2))
    site.react()
    assert site.value("SELECT recalls FROM items") == 3
    assert reasons(site.service, "of_items holds back 1 message for a merge that grading has yet to apply")
    assert happen(site) == ["1", "2"]
    assert happen(site, new()) == ["1", "2", "3"]


@pytest.mark.parametrize("first", [ANN, GUEST])
@pytest.mark.parametrize("count", [1, 2])
def test_an_imported_merge_counts_each_event_once(site, first, count):
    deploy(site, notify(items), lanes=count)
    happen(site, old(), old(GUEST))
    site.append([merged(GUEST, ANN)])
    lanes.project(site.service, site.service.registry.projector("grading"), lane_of(f"user:{first}", count))
    assert happen(site) == []
    assert happen(site, new()) == ["3"]


def test_history_that_a_merge_moves_before_it_is_applied_is_still_history(site):
    deploy(site, notify(items), lanes=1)
    assert happen(site, old(GUEST), old(), now(merged(GUEST, ANN)), new()) == ["3"]


def test_no_state_between_the_parts_of_a_write_is_passed_and_no_emptied_group_is_seen(site, monkeypatch):
    monkeypatch.setattr(planning, "STATES_AT_A_TIME", 2)
    seen = []
    deploy(site, notify(items, lambda row: seen.append(row.recalls) or [row.recalls]))
    happen(site, moved := old(), dog := recalled(item="dog", at=OLD))
    assert happen(site, amended(moved, recall_quality=1), voided(dog)) == []
    assert happen(site, new()) == ["2"] and 0 not in seen


def test_filling_and_mending_are_history_and_a_rollup_that_is_not_filled_sends_nothing(site, monkeypatch):
    site.configure(TIMING__LAG_DEGRADED=0.001)
    deploy(site)
    happen(site, new("bo"), new("bo"))
    site.sql("DROP TABLE items")
    with monkeypatch.context() as patch:
        patch.setattr(rollups, "mend", lambda *_: None)
        deploy(site, notify(items))
    assert happen(site, new()) == []
    site.cli("migrate")
    assert happen(site, new()) == ["4"]
    site.sql("UPDATE projection_engine.rollups SET filled = false")
    assert happen(site, new()) == ["4"] and reasons(site.service, "holds back 1 message for the rollup items")
    site.cli("migrate")
    assert happen(site) == ["4", "5"]


def test_a_timer_on_a_shared_row_waits_for_any_keys_events(site):
    deploy(site, notify(items, at=datetime(2999, 1, 1, tzinfo=UTC)))
    happen(site, only := new())
    site.cli("pause", "grading")
    site.append([now(voided(only))])
    site.sql("UPDATE projection_engine.planned SET at = now(), due_at = now()")
    site.react()
    assert site.json("reactions")[0]["held"] == {"events that grading has yet to apply; see `projections status`": 1}
    site.cli("resume", "grading")
    assert happen(site) == []


@pytest.mark.parametrize("trigger", ["ENABLE", "DISABLE"])
def test_a_mirror_follows_a_rollup_of_a_rollup_even_while_its_trigger_is_off(site, trigger):
    copy = {}
    sizes = Rollup("sizes", items, by=["recalls"], maxima={"last": "item_id"})

    def keep(changes):
        copy.update({one.key[0]: one.row and (one.row.count, one.row.last) for one in changes})

    deploy(site, sizes, Mirror("copy", sizes, keep))
    site.sql(f"ALTER TABLE sizes {trigger} TRIGGER USER")
    happen(site, new(), new("bo"), recalled("bo", "dog"), recalled(item="eel"))
    assert {size: row for size, row in copy.items() if row} == {1: (2, "eel"), 2: (1, "cat")}
    site.cli("erase", ANN, "--yes")
    site.react()
    assert copy == {1: (2, "dog"), 2: None}


def test_a_group_with_a_long_key_has_its_message_and_its_dead_letter(site):
    def send(delivery):
        outside.sent.append(delivery.ordering_key)

    def messages(row):
        return [Message(random.Random(2).randbytes(100).hex())] if row.count == 1 else 1 / 0

    kinds = Rollup("kinds", LearningSession, by=["session_type"])
    deploy(site, kinds, Notify("of_kinds", kinds, messages, send))
    long = '"'.join(map(chr, random.Random(1).sample(range(0x4E00, 0x9FFF), 599)))
    assert len(set(happen(site, *(started(user, session_type=long + user, at=ago()) for user in "ab")))) == 2
    happen(site, started("c", session_type=long + "a", at=ago()))
    [letter] = site.rows("projection_engine.dead_letters")
    assert letter["ordering_key"] in outside.sent and letter["ordering_key"].startswith('kinds/["')
    assert "ZeroDivisionError" in site.cli("dlq", "list", "--projector", "of_kinds").output
    assert site.json("reactions", "show", "--key", letter["ordering_key"])
    site.cli("erase", "c", "--yes")
    site.react()
    assert not site.json("reactions")[0]["dead_letters"]


class OwnCopy(Row):
    table = "own_copies"
    item_id: str
    user_id: str
    recalls: int = 0


class SharedCopy(Row):
    table = "shared_copies"
    item_id: str
    recalls: int = 0


@derived
def own_copies(row: users.Row) -> OwnCopy:
    return OwnCopy(row.item_id, row.user_id, row.recalls)


@derived
def shared_copies(row: items.Row) -> SharedCopy:
    return SharedCopy(row.item_id, row.recalls)


@pytest.mark.parametrize(
    ("source", "sent"),
    [(own_copies, ["user:ann 2", "user:bo 1"]), (shared_copies, [f'shared_copies/["cat"] {n}' for n in (2, 4)])],
    ids=["owner second", "no owner"],
)
def test_a_table_that_is_derived_from_a_rollup_sends_its_news_under_its_ordering_key(site, source, sent):
    def send(delivery):
        outside.sent.append(f"{delivery.ordering_key} {delivery.name}")

    deploy(site, source, Notify("told", source, notify(source).messages, send), lanes=1)
    site.append([old(), new(), old(), new("bo")])
    site.project()
    site.derive()
    assert happen(site) == sent
    site.cli("erase", ANN, "--yes")
    assert not site.rows("projection_engine.settled", ordering_key=f"user:{ANN}")


class GradeCopy(Grade):
    table = "copies"


@derived
def copies(row: Grade) -> GradeCopy:
    return GradeCopy(row.user_id, row.item_id, row.recall_quality, row.recalls)


@pytest.mark.parametrize("behind", ["grading", "copies"])
@pytest.mark.parametrize(("merged_ago", "sent"), [("1 hour", []), ("0", ["1", "2"])], ids=["before", "long after"])
def test_merges_that_keep_coming_do_not_hold_a_shared_rows_message_for_ever(site, behind, merged_ago, sent):
    of_copies = Rollup("copied", copies, by=["item_id"], **SUM)
    deploy(site, copies, of_copies, notify(of_copies), lanes=1)
    site.cli("pause", "of_copied")
    happen(site, new(), new(GUEST))
    site.derive()
    site.react()
    site.sql("UPDATE projection_engine.planned SET due_at = now() - interval '1 minute'")
    site.cli("pause", behind)
    happen(site, now(merged(GUEST, ANN)))
    site.sql(f"UPDATE projection_engine.journal SET received_at = received_at - interval '{merged_ago}'")
    site.cli("resume", "of_copied")
    assert happen(site) == sent


def test_a_worker_is_woken_to_send_a_classs_goal(site, receiver):
    site.load(ROOT / "examples/classes.py")
    site.react()
    site.worker("classes", "goal", concurrency=1)
    joined = [event("ClassJoined", user_id=user, class_id="red") for user in (ANN, GUEST)]
    at = ago()
    site.append([*joined, *(recalled(user, quality=5, at=at) for user in (ANN, GUEST) * 10)])
    [body] = until(lambda: receiver.bodies)
    assert (body["class_id"], body["learners"], body["points"]) == ("red", 2, 100)


def test_a_half_derived_unmerge_sends_nothing(site):
    of_copies = Rollup("copied", copies, by=["item_id"], **SUM)
    deploy(site, copies, of_copies, notify(of_copies), lanes=2)
    happen(site, new(), new(GUEST), merge := now(merged(GUEST, ANN)))
    site.derive()
    site.append([now(voided(merge))])
    lanes.project(site.service, site.service.registry.projector("grading"), lane_of(f"user:{GUEST}", 2))
    site.derive()
    assert happen(site) == []
    site.derive()
    assert happen(site) == ["1", "2"]
