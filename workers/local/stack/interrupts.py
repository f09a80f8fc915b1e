"""Ctrl-C, SIGTERM and a closed terminal all stop the stack in the same orderly way, at any moment."""

import signal
from collections.abc import Callable
from multiprocessing.pool import ThreadPool
from typing import TypeVar

T = TypeVar("T")


def interrupt_on_signals() -> None:
    """Make SIGINT, SIGTERM and SIGHUP raise KeyboardInterrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def interruptibly(work: Callable[[], T]) -> T:
    """Python handles no signal while its main thread waits inside libpq, so such work runs in another thread."""
    with ThreadPool(1) as pool:  # Unlike ThreadPoolExecutor's, its threads do not delay the exit.
        return pool.apply(work)
