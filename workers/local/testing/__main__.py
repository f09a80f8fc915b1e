"""Answers the calls of `projections_pytest`, which are pickles on the standard input, until that closes."""

import os
import pickle
import signal
import sys
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from threading import Thread, main_thread
from traceback import format_exc
from typing import Any

from tasks.db.errors import Problem
from workers.local.stack.interrupts import interrupt_on_signals
from workers.local.testing.host import Host


def _read(calls: SimpleQueue[Any], source: Any) -> None:
    """Queue the calls. When pytest ends in any way, the input closes, and this interrupts the main thread."""
    try:
        with suppress(EOFError):
            while call := pickle.load(source):
                calls.put(call)
    finally:
        signal.pthread_kill(main_thread().ident or 0, signal.SIGINT)


def _answer(host: Host, number: int, method: str, arguments: bytes) -> bytes:
    try:
        return pickle.dumps((number, None, getattr(host, method)(*pickle.loads(arguments))))
    except Exception as error:
        return pickle.dumps((number, str(error) if isinstance(error, Problem) else format_exc(), None))


def main() -> None:
    source, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)  # A module may print.
    interrupt_on_signals()
    calls = SimpleQueue[Any]()
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        Thread(target=_read, args=[calls, source], daemon=True).start()
        host = Host(cleanup, calls.empty)
        try:
            while True:
                answers.write(_answer(host, *calls.get()))
                answers.flush()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # Or the end of the input could interrupt the cleanup.


main()
