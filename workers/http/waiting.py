"""A request's wait for a write. Between looks, it holds no thread and no connection."""

import asyncio
from contextlib import AsyncExitStack

from anyio import move_on_after
from fastapi import Request

from tasks.db.errors import Problem
from tasks.queries.read_your_writes import Look, Wait, Write
from workers.http.context import ServerContext
from workers.http.visibility import Viewer, seen

WAIT_SECONDS = 5


async def wait_for_write(context: ServerContext, request: Request, write: Write, timeout: float) -> Look:
    """Only a request that has to wait counts against the quota."""
    wait, access, share = Wait(context.service, write, timeout), request.scope["access"], None
    async with AsyncExitStack() as cleanup:
        advanced = context.advanced.next
        while (found := await context.poll(wait.outcome)) is None:
            if await request.is_disconnected():
                raise Problem("the client has left")
            if share is None:
                share = await cleanup.enter_async_context(context.admitted(access, context.quotas.waits))
                cleanup.enter_context(context.advanced.needed())
            await asyncio.sleep(wait.rest)
            with move_on_after(wait.poll):
                await advanced.wait()
            advanced = context.advanced.next
    if not found.holdups:
        return found
    reasons = (seen(Viewer.of(access), "cause", one.reason) if one.projector else one.reason for one in found.holdups)
    raise Problem((f"the wait ran out after {timeout:g} s: " if wait.is_late else "") + "; ".join(reasons))
