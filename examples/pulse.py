"""Live: how the last hundred recalls went, over all users, sent to subscribers after each one."""

from collections import deque
from datetime import datetime

from models import ItemRecalled, Live

pulse = Live("pulse", state=lambda: deque[bool](maxlen=100))


@pulse.on
def recalled(event: ItemRecalled, recent: deque[bool], now: datetime) -> dict[str, float]:
    recent.append(event.successful)
    return {"recalls": len(recent), "recall_rate": sum(recent) / len(recent)}
