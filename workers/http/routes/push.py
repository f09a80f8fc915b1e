"""Pub/Sub's push deliveries. They carry Google's token in place of API_TOKEN, so the route is outside /api."""

import asyncio
import logging
from time import monotonic

from fastapi import APIRouter, HTTPException, Request, Response

from tasks.db.errors import Outage
from tasks.pubsub.push import Unauthenticated, WrongCaller, message_of
from tasks.pubsub.settings import PubSubSettings
from tasks.runtime import troubles
from workers.http.context import Context, ServerContext

log = logging.getLogger(__name__)

_SHOWN_SECONDS = 300

router = APIRouter()


@router.post("/pubsub/push", include_in_schema=False)
async def push(request: Request, context: Context) -> Response:
    """204 acks the message, and is sent only once it is in the journal, is a duplicate, or is kept as rejected."""
    settings = context.service.settings_as(PubSubSettings)
    if not (settings.pubsub_push_audience and settings.pubsub_push_service_account):
        raise HTTPException(404, "push is off; set PUBSUB_PUSH_AUDIENCE and PUBSUB_PUSH_SERVICE_ACCOUNT")
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise HTTPException(401, "send an OIDC token; turn on authentication for the push subscription")
    await context.tokens(_authenticate, context, token.strip())
    message, timing = message_of(await request.body(), dict(request.headers)), context.service.timing
    ends = monotonic() + timing.push_hold  # A refusal uses up a delivery attempt, so a brief trouble is waited out.
    while reason := await context.pushes.append(message):
        if monotonic() + timing.waiting_retry > ends:
            raise Outage(f"the message must wait, because {reason}")
        await asyncio.sleep(timing.waiting_retry)
    return Response(status_code=204)


def _authenticate(context: ServerContext, token: str) -> None:
    """Pub/Sub reads no answer, so a refusal that suggests a wrong setting also shows in `status` and health."""
    try:
        context.push_tokens.check(token)
    except Unauthenticated as refusal:
        raise HTTPException(401, str(refusal)) from None
    except (WrongCaller, Outage) as refusal:
        log.warning("a push was refused: %s", refusal)
        trouble = troubles.Trouble("push", None, str(refusal))
        troubles.record(context.service.heartbeats.broker, "push", trouble, _SHOWN_SECONDS)
        raise refusal if isinstance(refusal, Outage) else HTTPException(403, str(refusal)) from None
