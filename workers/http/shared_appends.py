"""Group commit: messages that arrive while an append is under way share the next one."""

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
        self._turn = asyncio.Lock()
        self._oversized = asyncio.Lock()  # Storing such a message takes over ten times its size in memory.
        self._open: _Group | None = None

    async def append(self, message: Message) -> str | None:
        """Returns None once the message is committed, or else why it must wait. Raises what its append raised."""
        if len(message.data) > SMALL_BYTES:  # It may hold many events, which would hold up every later group.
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
        async with self._turn:
            self._open = None
            return await self._append(group.messages)
