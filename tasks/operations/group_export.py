"""Exporting every member of a group. The output of a killed run can never be mistaken for a complete export."""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from models.events.keys import digest_of, user_of
from tasks.audit import actions
from tasks.db.errors import Problem
from tasks.operations import person_export
from tasks.runtime.service import Service

_OWN_FILE = re.compile(r"[\w-]*-[0-9a-f]{16}\.json|writing")


def document(service: Service, group: str, people: Sequence[str]) -> Iterator[str]:
    """The pieces of one JSON document, with a line for each person. The JSON is valid only with the last piece."""
    actions.record_export(service, group=group, people=len(people))
    yield f'{{"group": {json.dumps(group)}, "people": ['
    for number, key in enumerate(people):
        yield f"{',' if number else ''}\n{_of_person(service, key)}"
    yield "\n]}\n"


def to_folder(service: Service, group: str, people: Sequence[str], folder: Path) -> int:
    """Write a file for each person into `FOLDER.partial`, and then rename that to the folder.

    Returns how many of the files an earlier run had already written.
    """
    partial, files = folder.with_name(f"{folder.name}.partial"), {_file_name(key): key for key in people}
    actions.record_export(service, group=group, people=len(people))
    try:
        partial.mkdir(0o700, parents=True, exist_ok=True)
        with _locked(partial):
            found = {one.name for one in partial.iterdir()}
            if foreign := sorted(name for name in found if not _OWN_FILE.fullmatch(name)):
                raise Problem(f"{partial} holds {foreign[0]}, which is no part of an export; choose another folder")
            for name in found - files.keys():  # They have left the group, or were erased.
                (partial / name).unlink()
            for name in sorted(files.keys() - found):
                with (partial / "writing").open("w", encoding="utf-8") as file:
                    print(_of_person(service, files[name]), file=file, flush=True)
                    os.fsync(file.fileno())
                (partial / "writing").rename(partial / name)
            partial.rename(folder)
    except OSError as error:
        raise Problem(f"the export cannot be written to {folder}: {error.strerror}") from None
    return len(found & files.keys())


@contextmanager
def _locked(partial: Path) -> Iterator[None]:
    """Refuse a second run at once. Both would use the file `writing`, and could give it the wrong person's name."""
    descriptor = os.open(partial, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    except BlockingIOError:
        raise Problem(f"another export is writing to {partial}; wait for it to end") from None
    finally:
        os.close(descriptor)


def _of_person(service: Service, key: str) -> str:
    """A member's export. It is no error if they have no events, as when only a roster under another key names them."""
    return json.dumps(msgspec.to_builtins(person_export.held_on(service, key)))


def _file_name(key: str) -> str:
    """A safe file name. The digest separates ids that differ only in case, or in the characters that are replaced."""
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", str(user_of(key)))[:80]
    return f"{readable}-{digest_of(key).hex()[:16]}.json"
