"""Events as JSON Lines, which can be joined with `+`."""

import json


def event(kind, event_id, user=None, **fields):
    envelope = {"event_type": kind, "event_id": event_id, "occurred_at": "2025-02-20T09:00:00Z"}
    return json.dumps(envelope | ({"user_id": user} if user else {}) | fields) + "\n"


def recall(event_id, user, quality=4, item="owl", **fields):
    return event("ItemRecalled", event_id, user, item_id=item, progress_id="p", recall_quality=quality, **fields)


def void(target, user):
    return event("projections.Voided", f"void-{target}", user, voided_event_id=target)
