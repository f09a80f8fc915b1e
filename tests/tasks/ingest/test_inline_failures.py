"""An inline projector's failure holds up no append for long, and no other key."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from models.events.message import Message
from tasks.ingest import intake
from tests.events import created, recalled
from tests.interleaving import locking
from tests.site import PATIENCE_SECONDS
from tests.timing import SOON_AFTER_THE_TIME_LIMIT
from tests.trail import trails

INGEST_IN_A_THREAD = "import threading as t, workers.cli as c; (one := t.Thread(target=c.main)).start(); one.join()"


@pytest.fixture
def inline(trail):
    trail.deploy(inline=True, strict=False, time_limit=1).site.take_over()
    trail.site.configure(**SOON_AFTER_THE_TIME_LIMIT)
    return trail


@pytest.mark.parametrize("fault", ["kill", "hang"])
@pytest.mark.slow
def test_a_deadly_event_costs_two_processes_and_one_key_while_other_events_arrive(site, inline, fault):
    pull, between = [recalled(f"user {number}") for number in range(50)], []
    inline.break_on(pull[25], fault)
    lines, program = "\n".join(map(json.dumps, pull)), (sys.executable, "-c", INGEST_IN_A_THREAD)

    succeeded = []
    for _ in range(3):
        succeeded.append(site.run("ingest", "-", program=program, input=lines, status=None).returncode == 0)
        between.append(recalled("other"))
        site.append(between[-1:])

    assert succeeded == [False, False, True]
    assert list(inline.parked()) == ["user:user 25"]
    assert inline.applied() == trails(pull[:25] + pull[26:] + between)


def test_a_fold_that_loops_in_a_server_s_thread_parks_its_key_and_ends_no_process(site, inline):
    inline.break_on((events := [recalled("ann"), recalled("bob")])[0], "loop")
    with ThreadPoolExecutor() as pool:
        assert pool.submit(site.append, events).result(PATIENCE_SECONDS).accepted == 2
    assert (list(inline.parked()), inline.applied()) == (["user:ann"], trails(events[1:]))
    assert "time limit" in inline.letters("retrying")[0]["error"]


@pytest.mark.parametrize(
    "lock",
    [
        "LOCK item_mapping IN SHARE MODE",
        "SELECT FROM projection_engine.checkpoints WHERE projector = 'catalog' FOR UPDATE",
    ],
)
def test_a_lock_on_an_inline_projector_leaves_its_events_to_the_workers(site, lock):
    site.configure(TIMING__INLINE_LOCK_WAIT=0.05)
    with locking(site, lock):
        assert site.append([recalled()]).accepted == 1
        assert site.append([created("cat"), recalled()]).accepted == 2
        assert site.append([created("dog")]).accepted == 1
        assert site.rows("item_mapping") == []

    site.project()
    site.append([created("eel")])
    assert [row["item_id"] for row in site.rows("item_mapping")] == ["cat", "dog", "eel"]


def test_an_append_does_not_wait_for_what_follows_another_s_commit(site):
    def append_meanwhile():
        with ThreadPoolExecutor() as pool:
            positions.append(pool.submit(site.append, [recalled()]).result(PATIENCE_SECONDS).position)

    positions = []
    intake.append(site.service, [Message(json.dumps(recalled()).encode())], append_meanwhile)
    assert positions == [2]
