"""Storing changed rows together with each extension's record of what must follow from them."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from models.projection.changes import Change
from tasks.db import rows
from tasks.db.database import Transaction
from tasks.runtime.extension import extensions_of
from tasks.runtime.service import Service
from tasks.runtime.wakeups import rows_changed

HISTORY = 0  # The cause of a change that is not news, as in a rebuild.


def rank(bounds: Sequence[int], cause: int) -> int:
    """The number of notifies to which a cause is news. `bounds` are the positions at which they were deployed."""
    return bisect_left(bounds, cause)


def caused_by(tx: Transaction, position: int) -> None:
    """Declare the cause before each write of rows. Reactions' triggers record it with each row's state."""
    history = "on" if position == HISTORY else "off"
    tx.queue(f"SET LOCAL projections.history = '{history}'; SET LOCAL projections.position = {position:d}")


def store(service: Service, tx: Transaction, changes: Sequence[Change], later: list[Change] | None = None) -> None:
    """Write rows and tell the extensions. If `later` is given, the caller must `follow_up` on it before committing."""
    rows.write(tx, changes, service.settings.max_row_bytes)
    for extension in extensions_of(service) if changes else ():
        extension.on_write(service, tx, changes)
    if later is None:
        follow_up(service, tx, changes)
    else:
        later += changes


def follow_up(service: Service, tx: Transaction, changes: Sequence[Change]) -> None:
    if not changes:
        return
    for extension in extensions_of(service):
        extension.on_change(service, tx, changes)
    keys = defaultdict(list)
    for change in changes:
        keys[change.table.name].append(change.key)
    service.wake_after(tx, rows_changed(msgspec.json.encode(keys).decode()))
