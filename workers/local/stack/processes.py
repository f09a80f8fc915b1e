"""Identify and kill processes by pid and start time, so that a reused pid is never mistaken for ours."""

import time
from collections.abc import Callable
from contextlib import suppress

import psutil

POLL_SECONDS = 0.02
# Start times are derived from the boot time, which moves a little when the clock is adjusted.
START_TOLERANCE_SECONDS = 2

Identity = tuple[int, float]


def identify(pid: int) -> Identity:
    return pid, psutil.Process(pid).create_time()


def find(pid: int, started_at: float) -> psutil.Process | None:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if abs(process.create_time() - started_at) < START_TOLERANCE_SECONDS and is_alive(process):
            return process
    return None


def is_alive(process: psutil.Process) -> bool:
    """A zombie is dead: in a container there may be no init to collect it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_tree(root: psutil.Process) -> None:
    """kill -9 a process and its descendants, also those that left its process group, as PostgreSQL's all do."""
    tree = [root]
    with suppress(psutil.NoSuchProcess):
        root.suspend()  # So that it forks nothing between the listing and the killing.
        tree += root.children(recursive=True)
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: not any(map(is_alive, tree)), timeout=10)


def eventually(condition: Callable[[], object], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True
