"""Storing changed rows together with each extension's record of what must follow from them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from models.projection.changes import Change
from tasks.db import rows
from tasks.db.database import Transaction
from tasks.runtime.service import Service
from tasks.runtime.wakeups import rows_changed


@contextmanager
def as_history(tx: Transaction, is_history: bool = True) -> Iterator[None]:
    """What is written meanwhile is no news, as in a rebuild. The triggers of reactions read this setting."""
    if is_history:
        tx.run("SET LOCAL projections.history = 'on'")
    yield
    if is_history:
        tx.run("SET LOCAL projections.history = 'off'")


def store(service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
    rows.write(tx, changes, service.settings.max_row_bytes)
    if not changes:
        return
    for extension in service.registry.extensions:
        extension.on_change(service, tx, changes)
    keys = defaultdict(list)
    for change in changes:
        keys[change.table.name].append(change.key)
    service.wake_after(tx, rows_changed(msgspec.json.encode(keys).decode()))
