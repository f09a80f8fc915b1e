"""Waiting for a write, or for a change of a group's members. Between polls, a request holds no thread or connection."""

import asyncio
from collections.abc import Collection
from contextlib import AsyncExitStack
from time import monotonic

from anyio import move_on_after
from fastapi import Request

from tasks.db.errors import Problem
from tasks.queries.groups import People, Roll
from tasks.queries.read_your_writes import Look, Write
from tasks.queries.waits import Wait
from tasks.runtime.service import Service
from workers.http.context import ServerContext
from workers.http.visibility import Viewer, seen

WAIT_SECONDS = 5


async def wait_for_write(context: ServerContext, request: Request, write: Write, timeout: float) -> Look:
    """Wait until the write is applied, or raise the cause. Only a request that has to wait counts against the quota."""
    wait, access, usage = Wait(context.service, write, timeout), request.scope["access"], None
    async with AsyncExitStack() as cleanup:
        advanced = context.advanced.next
        while (found := await context.poll(wait.outcome)) is None:
            if await request.is_disconnected():
                raise Problem("the client has left")
            if usage is None:
                usage = await cleanup.enter_async_context(context.admitted(access, context.quotas.waits))
                cleanup.enter_context(context.advanced.needed())
            await asyncio.sleep(wait.rest)
            with move_on_after(wait.poll):
                await advanced.wait()
            advanced = context.advanced.next
    if not found.holdups:
        return found
    reasons = (seen(Viewer.of(access), "cause", one.reason) if one.projector else one.reason for one in found.holdups)
    raise Problem((f"the wait ran out after {timeout:g} s: " if wait.is_late else "") + "; ".join(reasons))


async def wait_for_people(
    context: ServerContext, request: Request, people: People, named: Collection[str], position: int, timeout: float
) -> Look:
    """Wait for a position on behalf of a limited token. No user is refused here, as the write may make them a member.

    Waiting for a single key reveals something about that user, so it is done only if the token may already read them.
    """
    if people.own and not people.claims and not named:
        return await wait_for_write(context, request, Write(position, people.own), timeout)
    roll = await context.read(_roll, context.service, people, named)
    keys, wanted = people.keys(roll), set(map(roll.merged.resolved, named))
    key = next(iter(named)) if len(wanted) == 1 and wanted <= keys else None
    among = frozenset(people.awaited(roll) | (wanted & keys))
    return await wait_for_write(context, request, Write(position, key, among=among), timeout)


async def checked_roll(
    context: ServerContext,
    request: Request,
    people: People,
    named: Collection[str],
    position: int | None,
    timeout: float,
) -> Roll:
    """Wait for the position, if any, and then refuse unless the named users are among `people`."""
    if position is not None:
        if not people.claims:
            people.check(await settled_roll(context, people, named), named)
        await wait_for_people(context, request, people, named, position, timeout)
    people.check(roll := await settled_roll(context, people, named), named)
    return roll


async def settled_roll(context: ServerContext, people: People, named: Collection[str]) -> Roll:
    """Read the groups' members. Wait briefly for pending changes first, so that members are rarely withheld."""
    started = monotonic()
    while (roll := await context.read(_roll, context.service, people, named)).is_settling:
        if (waited := monotonic() - started) >= context.service.timing.membership_wait:
            break
        await asyncio.sleep(min(0.005 + waited / 2, 0.25))
    return roll


def _roll(service: Service, people: People, named: Collection[str]) -> Roll:
    if not people.claims:
        return people.roll(service, service.database, named)
    with service.database.transaction(snapshot=True) as tx:
        return people.roll(service, tx, named)
