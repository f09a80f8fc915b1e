"""Events that came with a user's own token, and so from a device that the user controls.

An attribute marks these events, so the mark follows them into the archive, the quarantine and exports. A correction's
mark lists the types that devices could send when it arrived, so that later declarations do not change its effect.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from models.errors import storable
from models.events.envelope import RESERVED, Event

FROM_DEVICE = "projections_device"


class SentAs(NamedTuple):
    event_type: str
    from_device: bool

    @property
    def is_device_correction(self) -> bool:
        """A device's correction has less effect than a backend's, so the two are never duplicates."""
        return self.from_device and self.event_type.startswith(RESERVED)


def is_open(event_class: type[Event]) -> bool:
    """Whether devices may send this type. `from_devices` is not inherited, so a subclass is closed by default."""
    return vars(event_class).get("from_devices") is True


def open_types(classes: Mapping[str, type[Event]]) -> list[str]:
    return sorted(name for name, event_class in classes.items() if is_open(event_class))


def marked(attributes: Mapping[str, str] | None, correctable: Iterable[str] = ()) -> dict[str, str]:
    return {**(attributes or {}), FROM_DEVICE: "|".join(correctable) or "true"}


def mark_in(attributes: Mapping[str, str] | None) -> str | None:
    return storable(attributes[FROM_DEVICE]) if attributes and attributes.get(FROM_DEVICE) else None


def may_correct(mark: str | None, event_type: str) -> bool:
    return mark is None or event_type in mark.split("|")


def can_repeat(one: SentAs, other: SentAs) -> bool:
    """Whether two events with one key and id can be duplicates or conflict.

    Otherwise a device could keep out an event that it may not send, or a correction that outranks it, by taking its id.
    """
    is_same_plain_type = one.event_type == other.event_type and not one.event_type.startswith(RESERVED)
    return one.from_device == other.from_device or is_same_plain_type
