"""Live projectors, a step at a time."""

import json
from datetime import UTC, datetime, timedelta

from models import Event, ItemRecalled, Live
from models.learning.activity import activity
from tasks.journal import entries
from tasks.projection.live_runner import LiveRunner
from tests.events import completed, event, merged, recalled, studied, voided


def counter():
    live = Live("counter", state=list)

    @live.on
    def count(event: ItemRecalled, seen: list, now: datetime) -> list:
        if event.item_id == "bad":
            raise ValueError("no such luck")
        seen.append(event.item_id)
        return seen

    return live


def values(updates):
    return [json.loads(bytes(update.value)) for update in updates]


def test_it_starts_at_the_head_and_sees_its_events_once_and_in_order(site):
    site.append([recalled(item="before")])
    runner = LiveRunner(site.service, counter(), None)
    assert runner.step() == []
    site.append([first := recalled(item="a"), studied(), first, recalled("bob", "b")])
    updates = runner.step()
    assert values(updates) == [["a"], ["a", "b"]]
    assert [(one.position, one.ordering_key) for one in updates] == [(2, "user:ann"), (4, "user:bob")]
    assert runner.step() == []


def test_a_fold_that_raises_costs_only_that_event_and_one_log_line(site, caplog):
    site.append([recalled(item=item) for item in ("a", "bad", "bad", "b")])
    runner = LiveRunner(site.service, counter(), 0)
    assert values(runner.step())[-1] == ["a", "b"]
    assert runner.failures == 2
    [line] = caplog.messages
    assert line.startswith("counter skips position 2; 1 so far: ValueError in count (") and "luck" not in caplog.text


def test_large_events_of_any_type_come_over_several_steps_and_none_is_lost(site):
    live, count = Live("all", state=list), entries.PAGE_BYTES // 900_000 + 1

    @live.on
    def named(event: Event, _: list, now: datetime) -> str:
        return event.event_id

    site.append(events := [event("Unheard", padding="x" * 900_000) for _ in range(count)])
    runner = LiveRunner(site.service, live, 0)
    first, second = values(runner.step()), values(runner.step())
    assert second and first + second == [one["event_id"] for one in events]


def test_activity_starts_from_the_last_minutes_and_names_everyone_with_an_event_in_them(site):
    def ago(minutes):
        return (datetime.now(UTC) - timedelta(minutes=minutes)).isoformat()

    site.append([studied("long gone", at=ago(6)), studied("earlier", at=ago(4)), studied("now", at=ago(0))])
    site.append([completed("done", at=ago(1)), studied("done", at=ago(2)), studied("ahead", at=ago(-50))])
    site.sql("UPDATE projection_engine.journal SET received_at = now() - interval '1 minute' WHERE position = 1")
    [report] = values(LiveRunner(site.service, activity, None).step())
    assert [one["user_id"] for one in report["learners"]] == ["now", "done", "earlier"]
    assert (report["studying_now"], report["events_per_second"]) == (3, 0.5)


def test_a_live_projector_sees_a_type_that_states_its_name(site):
    (module := site.folder / "live_orders.py").write_text(
        "from models import Event, Live\n"
        "class Placed(Event, frozen=True, tag='com.acme.placed'): ...\n"
        "orders = Live('orders', state=list)\n"
        "@orders.on\n"
        "def placed(event: Placed, state: list, now): return 1\n"
    )
    site.load(module)
    site.append([event("com.acme.placed")])
    assert len(LiveRunner(site.service, site.service.registry.live["orders"], 0).step()) == 1


def test_an_erasure_takes_the_person_out_of_the_state_and_no_update_comes_twice(site):
    now = datetime.now(UTC).isoformat()
    site.append([recalled("bob", "earlier")])
    live, summary = LiveRunner(site.service, counter(), None), LiveRunner(site.service, activity, None)
    live.step()
    site.append([recalled("ann", "a", at=now), recalled("bob", "b", at=now)])
    assert values(live.step())[-1] == ["a", "b"]
    assert values(summary.step())[0]["studying_now"] == 2

    site.cli("erase", "ann", "--yes")
    site.append([recalled("bob", "c")])

    assert values(live.step()) == [["b", "c"]]
    assert [one["user_id"] for one in values(summary.step())[0]["learners"]] == ["bob"]


def test_an_unmerge_takes_the_other_person_out_of_a_user_s_state(site):
    items = Live("items", state=dict)

    @items.on
    def seen(event: ItemRecalled, state: dict, now: datetime) -> list:
        state.setdefault(event.user_id, []).append(event.item_id)
        return state[event.user_id]

    live = LiveRunner(site.service, items, 0)
    site.append([merge := merged("guest", "ann"), recalled("ann", "a"), recalled("guest", "b")])
    assert values(live.step())[-1] == ["a", "b"]
    site.append([voided(merge), recalled("guest", "c"), recalled("ann", "d")])
    assert values(live.step() + live.step()) == [["b", "c"], ["a", "d"]]
