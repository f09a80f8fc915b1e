"""One sender's events that wait for a strict projector. They are only in memory, so the sender must keep them.

A key's later events wait behind its first waiting event, so that each key keeps its order.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from time import monotonic

from models.events.corrections import Merged
from models.events.keys import user_key
from models.events.message import Rejection
from models.events.parsed import Parsed
from models.projection.projector import Projector
from models.quantities import counted
from tasks.journal import aliases
from tasks.runtime.service import Service

MAX_EVENTS = 20_000  # The most waiting events that a sender holds in memory.
MAX_BYTES = 32 * 2**20


@dataclass
class Line:
    waiting: list[tuple[Parsed, str]] = field(default_factory=list)  # In order, each with its reason.
    stopped: dict[Projector, str] = field(default_factory=dict)  # Why each stopped projector cannot check events.
    keys: dict[str, str] = field(default_factory=dict)  # The reason for each key that has a waiting event.
    retry_at: float = 0  # By the monotonic clock.

    @property
    def messages(self) -> list[Rejection]:
        return [parsed.rejected(reason) for parsed, reason in self.waiting]

    @property
    def is_full(self) -> bool:
        return len(self.waiting) >= MAX_EVENTS or sum(len(one.text) for one, _ in self.waiting) >= MAX_BYTES

    def stopping(self, service: Service, projector: Projector, reason: str) -> "Line":
        """A copy of the line in which this projector is stopped."""
        stopped = self.stopped | {projector: f"{projector.name} must check it, and cannot now: {reason}"}
        return replace(self, stopped=stopped, retry_at=max(self.retry_at, monotonic() + service.timing.waiting_retry))

    def claim(self, events: Iterable[Parsed]) -> None:
        """Mark the events of the stopped projectors' types as waiting, without trying them."""
        names = {event_type: one.name for one in self.stopped for event_type in one.event_types or ()}
        for parsed in events if names else ():
            parsed.waits_for = names.get(parsed.event_type, parsed.waits_for)

    def joined_by(self, service: Service, events: list[Parsed]) -> tuple["Line", list[Parsed]]:
        """Returns a copy of the line with the events that must wait added, and the events that need not wait."""
        if not self.stopped:
            return self, events
        line, free = replace(self, waiting=[*self.waiting], keys={**self.keys}), []
        reasons = {projector.name: reason for projector, reason in self.stopped.items()}
        merged = aliases.of_keys(service.database, {key for parsed in events for key in keys_of(parsed)})
        for parsed in events:
            keys = {one for key in keys_of(parsed) for one in (key, merged.resolved(key))}
            if own := reasons.get(parsed.waits_for or ""):
                line.keys |= dict.fromkeys(keys, f"it is behind an event of its key, which waits: {own}")
                line.waiting.append((parsed, own))
            elif behind := next(filter(None, map(line.keys.get, keys)), None):
                line.keys |= dict.fromkeys(keys, behind)
                line.waiting.append((parsed, behind))
            else:
                free.append(parsed)
        return line, free


def described(waiting: list[Rejection]) -> str:
    return f"{counted(len(waiting), 'event')} must wait, the first because {waiting[0].reason}"


def keys_of(parsed: Parsed) -> list[str]:
    return [parsed.named_key, *([user_key(parsed.event.into_user_id)] if isinstance(parsed.event, Merged) else ())]
