"""Group commit for Pub/Sub pushes: messages that arrive during an append share the next append."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

from models.events.documents import MAX_MESSAGE_BYTES
from models.events.message import Message, Receipt
from workers.http.uploads import SMALL_BYTES


@dataclass
class _Group:
    messages: list[Message] = field(default_factory=list)
    appended: asyncio.Task[Receipt] = field(init=False)


class SharedAppends:
    def __init__(self, append: Callable[[list[Message]], Awaitable[Receipt]]) -> None:
        self._append = append
        self._append_lock = asyncio.Lock()
        self._oversized = asyncio.Lock()  # One at a time, since storing one takes over ten times its size in memory.
        self._open: _Group | None = None

    async def append(self, message: Message) -> str | None:
        """Return None once the message is committed, or the reason why it must wait. Errors of the append propagate."""
        if len(message.data) > SMALL_BYTES:  # A large message may hold many events, and would delay a shared append.
            async with self._oversized if len(message.data) > MAX_MESSAGE_BYTES else nullcontext():
                receipt = await self._append([message])
        else:
            if (group := self._open) is None:
                group = self._open = _Group()
                group.appended = asyncio.create_task(self._run(group))
            message.index = len(group.messages)
            group.messages.append(message)
            receipt = await asyncio.shield(group.appended)
        return next((one.reason for one in receipt.waiting if one.message.index == message.index), None)

    async def _run(self, group: _Group) -> Receipt:
        async with self._append_lock:
            self._open = None
            return await self._append(group.messages)
