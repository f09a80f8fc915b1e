"""Waiting until the tables show a write. Between polls, a request holds no thread and no connection."""

import asyncio
from contextlib import AsyncExitStack
from time import monotonic

from fastapi import Request

from tasks.db.errors import Problem
from tasks.queries import read_your_writes
from tasks.queries.read_your_writes import Write
from workers.http.context import ServerContext
from workers.http.visibility import Viewer, seen

WAIT_SECONDS = 5


async def wait_for_write(context: ServerContext, request: Request, write: Write, timeout: float) -> int:
    """Only a request that has to wait counts against the quota."""
    started, access, share = monotonic(), request.scope["access"], None
    async with AsyncExitStack() as cleanup:
        while True:
            late = (waited := monotonic() - started) >= timeout
            position, holdups = await context.poll(read_your_writes.look, context.service, write, explain=late)
            if position is not None and not holdups:
                return position
            if late or any(one.stuck for one in holdups) or await request.is_disconnected():
                viewer = Viewer.of(access)
                reasons = "; ".join(
                    seen(viewer, "cause", one.reason) if one.projector else one.reason for one in holdups
                )
                raise Problem(f"the wait ran out after {timeout:g} s: " * late + reasons)
            if share is None:
                share = await cleanup.enter_async_context(context.admitted(access, context.quotas.waits))
            await asyncio.sleep(min(0.01 + waited / 5, 0.5, timeout - waited))
