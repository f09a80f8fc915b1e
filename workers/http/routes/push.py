"""Pub/Sub's push deliveries. They carry Google's token instead of the API's, so the route is outside /api."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

from fastapi import APIRouter, HTTPException, Request, Response

from models.events.message import Message
from tasks.broker import troubles
from tasks.db.errors import Outage
from tasks.pubsub.push import Unauthenticated, WrongCaller, message_of
from tasks.pubsub.settings import PubSubSettings
from workers.http.context import Context, ServerContext
from workers.http.guard import bearer_of
from workers.http.responses import REFUSED, status_and_cause
from workers.http.uploads import PUSH_PATH
from workers.http.visibility import Viewer

log = logging.getLogger(__name__)

_SHOWN_SECONDS = 300

router = APIRouter()


@router.post(PUSH_PATH, include_in_schema=False)
async def push(request: Request, context: Context) -> Response:
    """204 acks the message, so it is sent only once the message is journaled, a duplicate, or stored as rejected."""
    try:
        await _authenticate(request, context)
        await _append(context, message_of(await request.body(), dict(request.headers)))
    except Exception as error:
        status, cause = 500, type(error).__name__
        if isinstance(error, REFUSED):
            status, cause = status_and_cause(error, Viewer(operates=True))
        await _report_refusal(context, status, cause)
        raise
    return Response(status_code=204)


async def _authenticate(request: Request, context: ServerContext) -> None:
    settings = context.service.settings_as(PubSubSettings)
    if not (settings.pubsub_push_audience and settings.pubsub_push_service_account):
        raise HTTPException(404, "push is off; set PUBSUB_PUSH_AUDIENCE and PUBSUB_PUSH_SERVICE_ACCOUNT")
    if not (token := bearer_of(request.headers)):
        raise HTTPException(401, "send an OIDC token; turn on authentication for the push subscription")
    try:
        await context.tokens(context.push_tokens.check, token.decode("latin-1"))
    except (Unauthenticated, WrongCaller) as refusal:
        raise HTTPException(403 if isinstance(refusal, WrongCaller) else 401, str(refusal)) from None


async def _append(context: ServerContext, message: Message) -> None:
    timing = context.service.timing
    ends = monotonic() + timing.push_hold  # A refusal uses up a delivery attempt, so retry here for a while first.
    while reason := await context.pushes.append(message):
        if monotonic() + timing.waiting_retry > ends:
            raise Outage(f"the message must wait, because {reason}")
        await asyncio.sleep(timing.waiting_retry)


async def _report_refusal(context: ServerContext, status: int, cause: str) -> None:
    """Report a refused push in `status` and health, because Pub/Sub does not read the answer.

    Each HTTP status is recorded separately, so that a stranger's 401 cannot hide a real failure.
    """
    log.warning("a push was refused with %d: %r", status, cause)
    task = troubles.UNAUTHENTICATED if status in (401, 404) else "push"
    trouble, broker = troubles.Trouble(task, None, cause), context.service.broker
    with suppress(Outage):
        await context.push_refusals(troubles.record, broker, f"push {status}", trouble, _SHOWN_SECONDS)
