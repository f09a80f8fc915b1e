"""The stack's private files and its locks."""

import fcntl
import os
from pathlib import Path


def write_private(path: Path, text: str) -> None:
    """Write atomically, with permissions that let only this user read the file."""
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600, exist_ok=False)
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def try_lock(descriptor: int) -> bool:
    """Take the lock if it is free. It ends when every process with the descriptor closes it or dies."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
