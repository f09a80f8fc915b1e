"""A reader that turns an app's own `ReviewUndone` into a void, so that every projector forgets that review."""

import json
from collections.abc import Mapping
from typing import Any

from models import reader


@reader
def undo(data: bytes, attributes: Mapping[str, str]) -> dict[str, Any] | None:
    if b"undone_event_id" not in data:
        return None
    sent = json.loads(data)
    if attributes.get("event_type", sent.get("event_type")) != "ReviewUndone":
        return None
    return sent | {"event_type": "projections.Voided", "voided_event_id": sent["undone_event_id"]}
