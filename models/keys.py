"""Ordering keys, such as `user:42`, and the slots and lanes they fall in."""

from hashlib import blake2b
from zlib import crc32

SLOTS = 1024
# The fields that can key an event, in order of preference, and the prefix that each gives its key.
PREFIXES = {"user_id": "user:", "item_id": "item:", "aggregate_id": "aggregate:", "event_id": "event:"}


def user_key(user_id: str) -> str:
    return PREFIXES["user_id"] + user_id


def user_of(ordering_key: str) -> str | None:
    prefix = PREFIXES["user_id"]
    return ordering_key[len(prefix) :] if ordering_key.startswith(prefix) else None


def digest_of(text: str) -> bytes:
    """Stands for an id where the id itself must not be kept. Digests are stored, so this can never change."""
    return blake2b(text.encode(), digest_size=16).digest()


def slot_of(ordering_key: str) -> int:
    """Slots are stored in the journal, so this hash can never change."""
    return crc32(ordering_key.encode()) % SLOTS


def lane_of(ordering_key: str, lanes: int) -> int:
    return slot_of(ordering_key) % lanes
