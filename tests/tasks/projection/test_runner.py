"""Several projectors in one transaction: in the runner at each append, and in a task for a backlog."""

import time
from dataclasses import replace

import psutil
import pytest

from models.events.codec import Codec
from models.events.keys import lane_of
from tasks.broker.names import queue_key
from tasks.journal import entries
from tasks.operations import control
from tasks.projection import checkpoints, lanes, shared_step
from tasks.projection import runner as running
from tasks.projection.runner import Runner
from tasks.runtime.service import Worker
from tasks.runtime.wakeups import runner_lease, sweep
from tests.events import recalled, voided
from tests.interleaving import locking
from tests.site import until
from tests.trail import FAULTS, trails

OWN_LANE = lane_of("user:ann", 2)
OTHER = next(user for user in "bcdefgh" if lane_of(f"user:{user}", 2) != OWN_LANE)
LEASE = runner_lease("trail")
SERVED = ("progress", "trail", "stats")


@pytest.fixture
def redis(site):
    return site.service.broker


def in_worker(site, names=SERVED, processes=1, **variables):
    service = site.connect(**{"TIMING__RUNNER_STEP": "20", "TIMING__RUNNER_LEASE": "90"} | variables)
    return replace(service, worker=Worker([*map(service.registry.projector, names)], processes))


def started(site, name="worker@here", **named):
    (runner := Runner(in_worker(site, **named), name)).renew()
    return runner


def members(runner):
    return {one.name for one in runner.members}


def settle(runner):
    while runner.step():
        pass


def positions(site, name):
    return checkpoints.of_lanes(site.service.database, site.service.registry.projector(name))


def at_the_head(site):
    return {name for name in SERVED if set(positions(site, name)) == {entries.head(site.service.database)}}


@pytest.fixture
def decodes(monkeypatch):
    decoded, decode = [], Codec.decode
    monkeypatch.setattr(Codec, "decode", lambda *arguments: decoded.append(arguments[2]) or decode(*arguments))
    return decoded


def test_one_transaction_and_one_decode_serve_all_lanes_and_appends_send_no_task(site, trail, redis, decodes):
    runner = started(site)
    site.append(events := [recalled(), recalled(OTHER), recalled()])
    assert not redis.exists(*map(queue_key, SERVED)) and redis.llen(queue_key("sessions"))
    decodes.clear()

    assert not runner.step()

    assert (trail.applied(), at_the_head(site), len(decodes)) == (trails(events), set(SERVED), 3)
    writers = "SELECT count(DISTINCT xmin::text) FROM projection_engine.checkpoints WHERE projector = ANY(%s)"
    assert site.value(writers, [list(SERVED)]) == 1
    site.append([voided(events[0])])
    runner.step()
    assert (trail.applied(), members(runner)) == (trails(events[1:]), set(SERVED))


CHANGING = """
from models import Event, Id, Projector, Row

class Listed(Event, frozen=True):
    keyed_by = "user_id"
    user_id: Id
    words: list[str]

class Popped(Row):
    table = "popped"
    user_id: str
    word: str = ""

class Counted(Row):
    table = "counted"
    user_id: str
    words: int = 0

first, second = Projector("first"), Projector("second")

@first.on
def pop(event: Listed, row: Popped) -> None:
    row.word = event.words.pop()

@second.on
def count(event: Listed, row: Counted) -> None:
    row.words = len(event.words)
"""


NOT_FROZEN = (
    CHANGING.replace("frozen=True", "frozen=False")
    .replace("list[str]", "tuple[str, ...]")
    .replace("row.word = event.words.pop()", "event.words = ()")
)


@pytest.mark.parametrize(
    ("name", "source"), [("changing", CHANGING), ("not_frozen", NOT_FROZEN)], ids=["list", "field"]
)
def test_a_fold_that_changes_its_event_does_not_change_another_projector_s(site, name, source):
    (module := site.folder / f"{name}.py").write_text(source)
    site.load(module)
    runner = started(site, names=["first", "second"])
    site.append([recalled() | {"event_type": "Listed", "words": ["a", "b"]}])
    runner.step()
    assert site.rows("counted") == [{"user_id": "ann", "words": 2}]


@pytest.mark.parametrize("fault", ["raise", "unwritable", "hang", "slow"])
def test_a_failing_projector_drops_out_to_its_tasks_and_parks_nobody(site, trail, redis, monkeypatch, fault):
    monkeypatch.setitem(FAULTS, "slow", lambda _: time.sleep(0.2))
    runner = started(site, names=["trail"], TIMING__RUNNER_STEP="0.3")
    site.append(events := [recalled(), recalled()])
    for event in events:
        trail.break_on(event, fault)

    settle(runner)

    assert (members(runner), trail.applied(), trail.parked()) == (set(), {}, {})
    assert (redis.exists(LEASE), redis.llen(queue_key("trail"))) == (0, 2)


def test_the_others_go_on_without_it_and_it_joins_again_once_level_and_rested(site, trail, monkeypatch):
    runner = started(site, TIMING__DATABASE__BRIEF_LOCK_WAIT="0.05")
    site.append(events := [recalled()])
    with locking(site, "LOCK trail"):
        settle(runner)
    assert members(runner) == at_the_head(site) == {"progress", "stats"}

    monkeypatch.setattr(shared_step, "monotonic", lambda: 0)
    site.project()
    runner.renew()
    assert "trail" not in members(runner)
    monkeypatch.undo()
    until(lambda: runner.renew() and "trail" in members(runner))
    site.append(later := [recalled()])
    runner.step()
    assert trail.applied() == trails(events + later)


def test_the_log_of_a_drop_out_has_the_cause_of_an_outage_but_not_the_text_of_a_folds_error(site, trail, caplog):
    caplog.set_level("INFO", shared_step.__name__)
    locked, failing = (started(site, names=["trail"], TIMING__DATABASE__BRIEF_LOCK_WAIT="0.05") for _ in "ab")
    site.append([event := recalled()])
    with locking(site, "LOCK trail"):
        settle(locked)
    trail.break_on(event, "raise")
    failing.renew()
    settle(failing)

    outage, error = (line for line in caplog.messages if "tasks of its own" in line)
    assert "lock" in outage
    assert "no such luck" not in error


def test_a_lane_that_someone_holds_is_passed_over_and_then_brought_level(site, trail):
    runner = started(site)
    site.append(events := [recalled(), recalled(OTHER)])
    with locking(site, f"SELECT FROM projection_engine.checkpoints WHERE lane = {OWN_LANE} FOR UPDATE"):
        settle(runner)
    assert trail.applied() == trails(events[1:])
    site.append(later := [recalled(OTHER), recalled()])
    settle(runner)
    assert (trail.applied(), at_the_head(site)) == (trails(events + later), set(SERVED))


def test_a_new_runner_leaves_the_events_that_its_predecessor_met_to_tasks(site, trail, redis):
    started(site)
    site.append([recalled()])

    runner = started(site)

    assert (members(runner), redis.exists(LEASE), redis.llen(queue_key("trail"))) == (set(), 0, 2)
    site.project()
    site.append([recalled()])
    runner.renew()
    assert members(runner) == set(SERVED)


def test_a_projector_has_one_runner_and_another_takes_over_when_its_lease_ends(site, trail, redis):
    first, second = started(site), started(site, "worker@there")
    assert members(second) == set() and len(second.renew()) == len(SERVED)
    redis.delete(LEASE)
    second.renew()
    first.renew()
    assert (members(first), members(second)) == ({"progress", "stats"}, {"trail"})
    site.service.wake([sweep("trail"), sweep("sessions")])
    assert (redis.llen(queue_key("trail")), redis.llen(queue_key("sessions"))) == (0, 1)


def test_a_runner_that_takes_over_leaves_the_events_that_the_other_met_to_tasks(site, trail, redis):
    site.append([recalled()])
    late = started(site, "worker@there")
    site.project()
    started(site)
    late.renew()
    site.append([recalled()])
    redis.delete(LEASE)

    late.renew()

    assert members(late) == set()


@pytest.mark.parametrize(
    "change", ["paused = 'operator'", "version = 2", "wanted_lanes = 3, barrier = 0"], ids=["pause", "fence", "barrier"]
)
def test_a_projector_that_may_not_go_to_the_head_is_left_alone(site, trail, change):
    runner = started(site)
    site.sql(f"UPDATE projection_engine.projectors SET {change} WHERE name = 'trail'")
    site.append([recalled()])
    settle(runner)
    assert members(runner) == at_the_head(site) == {"progress", "stats"}


@pytest.fixture
def backlog(site, trail, monkeypatch):
    for module in (running, shared_step):
        monkeypatch.setattr(module, "BACKLOG", 2)
    return [recalled() for _ in range(6)]


def test_a_backlog_goes_to_tasks_that_share_their_read(site, trail, redis, backlog, decodes):
    runner = started(site)
    site.append(backlog)
    settle(runner)
    assert (members(runner), trail.applied(), redis.llen(queue_key("trail"))) == (set(), {}, 2)
    decodes.clear()

    service = in_worker(site, processes=2)
    for lane in range(2):
        lanes.project(service, service.registry.projector("stats"), lane)

    assert (trail.applied(), at_the_head(site), len(decodes)) == (trails(backlog), set(SERVED), 6)


def test_a_task_takes_along_lanes_that_have_fallen_a_little_behind(site, trail, backlog):
    service = in_worker(site)
    stats = service.registry.projector("stats")
    site.append(backlog[:3])
    lanes.step(service, stats, OWN_LANE)
    site.append(backlog[3:])
    lanes.project(service, stats, OWN_LANE)
    assert ([positions(site, name)[OWN_LANE] for name in SERVED], trail.applied()) == ([6, 6, 6], trails(backlog))


def test_a_task_does_not_wait_for_a_lane_that_is_far_behind(site, trail, backlog):
    service = in_worker(site)
    stats = service.registry.projector("stats")
    site.append([recalled() for _ in range(7)])
    lanes.step(service, stats, OWN_LANE)
    site.append(backlog[:3])
    lanes.project(service, stats, OWN_LANE)
    assert [positions(site, name)[OWN_LANE] for name in SERVED] == [0, 0, 10]


def test_a_task_whose_shared_step_fails_wakes_the_lanes_that_it_held(site, trail, redis, backlog):
    trail.break_on(backlog[2])
    site.append(backlog)
    redis.flushall()
    service = in_worker(site)
    lanes.project(service, service.registry.projector("stats"), OWN_LANE)
    assert [redis.llen(queue_key(name)) for name in ("progress", "trail")] == [1, 1]


@pytest.mark.parametrize(("processes", "stepped"), [(3, 2), (6, 1)])
def test_a_task_leaves_work_for_the_other_processes(site, backlog, processes, stepped):
    site.append(backlog)
    service = in_worker(site, processes=processes)
    lanes.project(service, service.registry.projector("stats"), OWN_LANE)
    assert sum(positions(site, name)[OWN_LANE] == 6 for name in SERVED) == stepped


@pytest.mark.parametrize("change", ["paused = 'operator'", "wanted_lanes = 3, barrier = 6"], ids=["pause", "barrier"])
def test_a_task_does_not_hold_a_lane_that_it_may_not_step_since_that_lane_s_own_task_would_leave(site, backlog, change):
    site.append(backlog)
    site.sql(f"UPDATE projection_engine.projectors SET {change} WHERE name = 'progress'")
    service = in_worker(site)
    lanes.project(service, service.registry.projector("stats"), OWN_LANE)
    assert positions(site, "trail")[OWN_LANE] == 6
    locked = "SELECT count(*) FROM projection_engine.checkpoints WHERE projector = 'progress' AND xmax::text <> '0'"
    assert site.value(locked) == 0


@pytest.mark.parametrize("own", ["stats", "trail"])
def test_a_task_goes_on_alone_when_a_projector_of_its_step_fails(site, trail, backlog, own):
    trail.break_on(backlog[2])
    site.append(backlog)
    service = in_worker(site)
    lanes.project(service, service.registry.projector(own), OWN_LANE)
    assert [name for name in SERVED if positions(site, name)[OWN_LANE]] == [own]
    assert trail.parked() == ({"user:ann": 2} if own == "trail" else {})


@pytest.mark.slow
def test_a_real_runner_goes_through_a_change_of_lanes_and_a_fold_that_kills_it(site, trail, redis):
    """No beat runs, and no sweep is due, so nothing makes up for a lost wake-up."""
    worker = site.worker(*SERVED, FLUSH_INTERVAL_SECONDS=600, TIMING__RUNNER_LEASE=90)
    sent = []

    def append_once_it_is_a_member():
        until(lambda: redis.exists(LEASE))
        site.append(batch := [recalled(f"user {number}") for number in range(50)])
        sent.extend(batch)
        until(lambda: trail.applied() == trails(sent))

    append_once_it_is_a_member()
    control.set_lanes(site.service, "trail", 3)
    append_once_it_is_a_member()
    append_once_it_is_a_member()
    trail.break_on(deadly := recalled(OTHER), "kill")
    site.append([deadly, last := recalled()])
    sent.append(last)
    until(lambda: f"user:{OTHER}" in trail.parked() and trail.applied() == trails(sent))
    append_once_it_is_a_member()
    assert site.rows("learning_stats_daily", user_id=OTHER)
    assert "The runner has ended with status -9" in worker.log.read_text()

    psutil.Process(worker.pid).terminate()
    until(lambda: not worker.running)
    assert not redis.exists(LEASE)


@pytest.mark.slow
def test_a_runner_that_hangs_in_c_code_is_replaced_and_the_other_projectors_go_on(site, trail, redis):
    site.worker(*SERVED, concurrency=4, FLUSH_INTERVAL_SECONDS=600, TIMING__FOLD_GRACE=0.5)
    until(lambda: redis.exists(*map(runner_lease, SERVED)) == len(SERVED))
    trail.break_on(event := recalled(), "hang in C")
    site.append([event])
    until(lambda: site.rows("learning_stats_daily") and site.rows("user_progress_view"))


@pytest.mark.slow
def test_a_fold_that_kills_a_shared_task_parks_only_its_user_in_its_projector(site, trail):
    site.append(events := [recalled(f"user {number % 100}") for number in range(shared_step.BACKLOG + 100)])
    trail.break_on(events[0], "kill")
    site.worker(*SERVED, concurrency=1)
    until(lambda: at_the_head(site) == set(SERVED) and trail.letters())
    assert list(trail.parked()) == ["user:user 0"] and len(trail.letters()) == 1
    assert trail.applied() == trails(one for one in events if one["user_id"] != "user 0")
