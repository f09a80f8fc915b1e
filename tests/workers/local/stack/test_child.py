import json
import os
import signal
import subprocess
import sys
from itertools import accumulate

import psutil
import pytest

from tasks.db.errors import Problem
from tests.waiting import until
from workers.local.stack.child import Child
from workers.local.stack.processes import identify, is_alive
from workers.local.stack.supervisor import next_delay, supervising

POOL = ["/bin/sh", "-c", "sleep 600 & sleep 600 & wait"]
PARENT = f"""
import pathlib, sys
from tests.waiting import until
from workers.local.stack.child import Child
child = Child("pool", pathlib.Path(sys.argv[1]), {POOL!r})
child.start()
print(child.pid, flush=True)
sys.stdin.read()
"""


def family_of(pid):
    process = psutil.Process(pid)
    until(lambda: len(process.children()) == 2)
    return [process, *process.children()]


def all_die(processes):
    return until(lambda: not any(map(is_alive, processes)))


@pytest.fixture
def pool(tmp_path):
    child = Child("pool", tmp_path, POOL)
    yield child
    child.kill()


@pytest.fixture
def other_parent(tmp_path):
    """Another process that runs the same child in the same folder, and that child's family."""
    with subprocess.Popen([sys.executable, "-c", PARENT, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as p:
        yield p, family_of(int(p.stdout.readline()))


def test_children_die_with_a_parent_that_is_killed(other_parent):
    parent, family = other_parent
    parent.kill()
    assert all_die(family)


def test_an_orphan_whose_guard_was_killed_too_goes_at_the_next_start(other_parent, pool):
    parent, family = other_parent
    os.kill(os.getpgid(family[0].pid), signal.SIGKILL)
    parent.kill()
    parent.wait()
    assert all(map(is_alive, family))
    pool.start()
    assert not any(map(is_alive, family))


def test_the_child_of_a_living_parent_is_no_orphan(other_parent, pool):
    pool.start()
    assert all(map(is_alive, other_parent[1]))


def test_a_stranger_with_a_recorded_pid_is_spared(pool, tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        pid, started_at = identify(stranger.pid)
        (tmp_path / "pool.process").write_text(json.dumps([[pid, started_at - 60]] * 2))
        pool.start()
        assert stranger.poll() is None


def test_a_child_that_will_not_stop_is_killed(tmp_path):
    child = Child("deaf", tmp_path, ["/bin/sh", "-c", f"trap '' TERM; {POOL[2]}"])
    child.start()
    family = family_of(child.pid)
    child.stop(timeout=0.1)
    assert not any(map(is_alive, family))


def test_a_frozen_child_is_thawed_to_stop_in_order(pool):
    pool.start()
    pool.signal_group(signal.SIGSTOP)
    pool.stop()
    assert pool.status == -signal.SIGTERM


def test_a_failure_to_start_quotes_the_log(tmp_path):
    child = Child("broken", tmp_path, ["/bin/sh", "-c", "echo no such setting; exit 3"])
    child.ready = lambda: False
    with pytest.raises(Problem, match=r"broken exited with status 3; .*\n  no such setting"):
        child.start()


def test_a_killed_child_is_restarted_and_its_pool_removed(pool):
    pool.start()
    family = family_of(pool.pid)
    with supervising([pool]):
        family[0].kill()
        until(lambda: pool.pid != family[0].pid and pool.running)
    assert all_die(family)


def test_a_held_child_stays_down_while_others_are_restarted(pool, tmp_path):
    other = Child("other", tmp_path, POOL)
    pool.start()
    other.start()
    with supervising([pool, other]):
        with pool.lock:
            pool.kill()
            other.kill()
            until(lambda: other.running)
            assert not pool.running
        until(lambda: pool.running)
    other.kill()


def test_restarts_back_off_until_a_run_lasts():
    assert list(accumulate([1] * 6, next_delay, initial=0)) == [0, 0.5, 1, 2, 4, 8, 8]
    assert next_delay(8, 60) == 0
