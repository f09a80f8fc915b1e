"""What processes cost: CPU time, and memory at its peak."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from threading import Event, Thread

import psutil

MB = 2**20


def family(pid: int) -> list[psutil.Process]:
    return [parent := psutil.Process(pid), *parent.children(recursive=True)]


def cpu_seconds(pids: Mapping[str, int]) -> Counter[str]:
    """The CPU seconds of each process and its children, including children that have exited."""
    used = Counter[str]()
    for name, pid in pids.items():
        for process in family(pid):
            with suppress(psutil.NoSuchProcess):
                used[name] += sum(process.cpu_times()[:4])  # type: ignore[assignment]
    return used


def shared_out_mb(pids: Iterable[int]) -> float:
    """Proportional set size: a page that several processes share counts once in all."""
    return sum(process.memory_full_info().pss for pid in pids for process in family(pid)) / MB


def resident_mb(pids: Iterable[int]) -> float:
    return sum(process.memory_info().rss for pid in pids for process in family(pid)) / MB


def listener_and_all(port: int) -> tuple[float, float]:
    """The CPU seconds of this process's child that listens on the port, and of the whole machine."""
    children = psutil.Process().children()
    listener = next(one for one in children if any(each.laddr.port == port for each in one.net_connections("tcp")))
    machine = psutil.cpu_times()
    return sum(listener.cpu_times()[:2]), machine.user + machine.system


@contextmanager
def largest_process() -> Iterator[list[float]]:
    """The greatest resident size, in MB, of any Python process below this one."""
    peak, stop = [0.0], Event()

    def watch() -> None:
        while not stop.wait(0.5):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    if "python" in process.exe():
                        peak[0] = max(peak[0], process.memory_info().rss / MB)

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        stop.set()
        watcher.join()
