"""Group commit: messages that arrive while an append is under way share the next one."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from models.events.message import Message


@dataclass
class _Group:
    messages: list[Message] = field(default_factory=list)
    appended: asyncio.Task[None] = field(init=False)


class SharedAppends:
    def __init__(self, append: Callable[[list[Message]], Awaitable[object]]) -> None:
        self._append = append
        self._turn = asyncio.Lock()
        self._open: _Group | None = None

    async def append(self, message: Message) -> None:
        """Returns once the message is committed, and raises whatever its group's append raised."""
        if (group := self._open) is None:
            group = self._open = _Group()
            group.appended = asyncio.create_task(self._run(group))
        group.messages.append(message)
        await asyncio.shield(group.appended)

    async def _run(self, group: _Group) -> None:
        async with self._turn:
            self._open = None
            await self._append(group.messages)
