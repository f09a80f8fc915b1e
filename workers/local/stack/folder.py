"""The data folder, which one stack holds at a time."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tasks.db.errors import Problem
from workers.local.stack.child import Child
from workers.local.stack.files import try_lock


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder, and remove the `env` file and the processes that a killed stack left behind."""
    with ExitStack() as cleanup:
        try:
            _prepare(folder)
            lock = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            cleanup.callback(os.close, lock)
            _take(lock, folder)
            (folder / "env").unlink(missing_ok=True)
        except OSError as error:
            raise Problem(f"cannot use {folder} as PROJECTIONS_DATA_DIR: {error.strerror}") from None
        for record in folder.glob("*/*.process"):  # The previous stack may have run other children.
            Child(record.stem, record.parent).kill_orphan()
        yield


def _prepare(folder: Path) -> None:
    if not folder.exists():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")  # It holds passwords, and often lies in a checkout.
    elif (folder / "env").exists() and not (folder / "lock").exists():
        raise Problem(f"{folder} has an `env` that no stack wrote; set PROJECTIONS_DATA_DIR to a folder of its own")


def _take(lock: int, folder: Path) -> None:
    if not try_lock(lock):
        raise Problem(
            f"a stack is already running in {folder} (pid {os.read(lock, 20).decode()}); "
            "use it, stop it, or set PROJECTIONS_DATA_DIR to another folder"
        )
    os.truncate(lock, 0)
    os.write(lock, str(os.getpid()).encode())
