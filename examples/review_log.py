"""A reader for a flashcard app's review log in CSV. The log names no learner, so load it with `--set user_id=ann`."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from models import reader

QUALITY = {"1": 1, "2": 3, "3": 4, "4": 5}  # Again, Hard, Good and Easy.


@reader
def review_log(data: bytes, attributes: Mapping[str, str]) -> dict[str, Any] | None:
    row = {name.lower(): cell for name, cell in json.loads(data).items()} if "projections_csv" in attributes else {}
    if "review_rating" not in row and "review_time" not in row:
        return None
    if row.get("review_rating") not in QUALITY:
        raise ValueError("review_rating must be 1, 2, 3 or 4")
    at, card = datetime.fromisoformat(row["review_time"]), row["card_id"]
    return {
        "event_type": "ItemRecalled",
        "event_id": f"{card}-{at.timestamp():.3f}",  # The same at each load, so a longer log adds only its new rows.
        "occurred_at": at,
        "timezone": row.get("timezone"),
        "user_id": row.get("user_id"),
        "item_id": card,
        "progress_id": f"{row.get('user_id')}-{card}",
        "recall_quality": QUALITY[row["review_rating"]],
        "response_time_ms": row.get("review_duration"),
    }
