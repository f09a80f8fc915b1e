"""A reader for an app that uploads a learner's answers in batches, under names of its own."""

import json
from collections.abc import Mapping
from typing import Any

from models import reader


@reader
def uploads(data: bytes, attributes: Mapping[str, str]) -> list[dict[str, Any]] | None:
    if b'"upload_version"' not in data:
        return None
    upload = json.loads(data)
    return [
        {
            "event_type": "ItemRecalled",
            "event_id": f"{upload['device']}-{answer['seq']}",
            "occurred_at": answer["ts"],
            "timezone": upload["tz"],
            "user_id": upload["user_id"],
            "item_id": answer["card"],
            "progress_id": f"{upload['user_id']}-{answer['card']}",
            "recall_quality": answer["grade"],
        }
        for answer in upload["answers"]
    ]
