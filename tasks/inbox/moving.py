"""Moving inbox entries into the journal. The transaction that accepts or rejects an entry also deletes it.

Any number of processes may move at once. Each reads in order, and the append lock decides which gets an entry.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import monotonic

from models.events.message import Message
from tasks.db.database import Transaction
from tasks.inbox import entries
from tasks.ingest.intake import Appender
from tasks.runtime.service import Service


class EntriesGone(Exception):
    """Some entries that were read are no longer there, as when another process has moved them."""


class Mover:
    """Moves entries. One that waits for a strict projector stays in the inbox, and in the appender's `line`."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.cursor = entries.Cursor()
        self._start_again()

    def _start_again(self) -> None:
        self._appender = Appender(self._service, self._delete_settled)
        self._held: set[int] = set()  # The ids of the entries that it has read and not yet moved.
        self.cursor = entries.Cursor(ever_used=self.cursor.ever_used)

    def rewind(self) -> None:
        self.cursor = replace(self.cursor, seen=None, unread=0)

    @property
    def waiting(self) -> str | None:
        """Why the first waiting event waits, if any does."""
        return next((reason for _, reason in self._appender.line.waiting), None)

    def move(self) -> bool:
        """Move one page. True if there is more to do at once."""
        line, before = self._appender.line, self.cursor
        try:
            most = 0 if line.is_full else entries.PAGE
            found, self.cursor = entries.read(self._service.with_short_lock_timeout().database, before, most=most)
            if before.server_start not in (None, self.cursor.server_start):
                raise EntriesGone  # After a failover, the numbers of entries and of transactions can be used again.
            new = [one for one in found if one.index not in self._held]
            if new or (line.waiting and monotonic() >= line.retry_at):
                self.append(new)
        except Exception as error:
            self._start_again()
            if not isinstance(error, EntriesGone):
                raise
        return self.cursor.unread is not None and not self._appender.line.is_full

    def move_all(self) -> None:
        while self.move():
            pass

    def append(self, messages: Sequence[Message]) -> None:
        self._held.update(one.index for one in messages)
        self._appender.append(messages)

    def _delete_settled(self, tx: Transaction, unsettled: set[int]) -> None:
        if settled := self._held - unsettled:
            if entries.delete(tx, settled) < len(settled):
                raise EntriesGone
            tx.after_commit.insert(0, partial(self._held.difference_update, settled))
