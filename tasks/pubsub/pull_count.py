"""How many pulls to keep outstanding. Pub/Sub may give as few as ten messages a pull from a full backlog."""

from tasks.pubsub.subscription import Delivery

MOST_PULLS = 32
_BUSY_MESSAGES = 10


def adapted(pulls: int, delivery: Delivery, most_messages: int, most_bytes: int) -> int:
    """Add a pull after a busy delivery, and otherwise drop one. All pulls together must fit the two limits."""
    pulls += 1 if len(delivery.messages) >= _BUSY_MESSAGES else -1
    fitting = min(most_messages // max(len(delivery.messages), 1), most_bytes // max(delivery.size, 1))
    return max(1, min(pulls, fitting, MOST_PULLS))
