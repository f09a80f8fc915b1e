"""A device that is offline for most operations, and must hold exactly the server's rows whenever it has synced."""

from collections import Counter
from zlib import crc32

import msgspec

from tasks.queries import relations, sync
from tasks.queries.row_watches import Watch

_OF_A_USER = ["tallies", "item_progress_view", "user_progress_view", "review_calendar_view", "labels", "title_recalls"]
_WHOLE = ["item_mapping", "item_tallies"]
_ONE_IN = 8
_encode = msgspec.json.Encoder(decimal_format="number").encode


class Device:
    def __init__(self):
        self.user, self.cursor, self.tables = None, None, {name: {} for name in _OF_A_USER + _WHOLE}

    def differences(self, live, model, operation):
        """It is the first sender's. The operation alone decides whether it syncs, so shrinking changes nothing."""
        self.user = self.user or getattr(operation, "user", None)
        is_online = crc32(repr(operation).encode()) % _ONE_IN == 0 or type(operation).__name__ == "CatchUp"
        if not (self.user and is_online) or live.batch:
            return
        service, owner = live.site.service, model.journal.owner(self.user)
        watches = [
            Watch(relations.named(service, one), f"user:{self.user}" * (one in _OF_A_USER)) for one in self.tables
        ]
        synced = sync.since(service, watches, self.cursor)
        self.cursor = synced.cursor
        for name, rows in self.tables.items():
            stored = live.site.rows(name, **{"user_id": owner} if name in _OF_A_USER else {})
            yield from differing(f"the device of {self.user}", name, rows, synced.tables[name], stored)


def differing(device, name, rows, changes, stored):
    """Applies the changes to the rows that a device holds."""
    rows.update(changes.rows)
    for row_id in changes.deleted:
        del rows[row_id]
    if (held := _counted(rows.values())) != (expected := _counted(stored)):
        yield f"{device} has {[*held - expected]} in {name}, and lacks {[*expected - held]}"


def _counted(rows):
    return Counter(msgspec.json.encode(msgspec.json.decode(_encode(row)), order="sorted") for row in rows)
