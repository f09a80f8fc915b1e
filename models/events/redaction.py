"""Removing fields from an event's plain form. A name matches in any spelling.

A field that the class declares goes, with its namesakes in the parts that the class does not declare. Any other name
goes at any depth. An amendment loses them in its event too.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from models.errors import Invalid
from models.events.codec import Codec, upcaster_of
from models.events.corrections import AMENDED, CORRECTIONS
from models.events.documents import as_object, encoded, exact_value_of, value_in_string
from models.events.envelope import Event
from models.events.keys import key_fields
from models.events.names import EventFields, fields_of_class, folded
from models.events.personal import personal_names

REDACTED = "projections_redacted"  # A stored event lists here what it has lost, so a redelivery is still a duplicate.
STAND_IN = "redacted"  # In the place of a field that the class requires.


class Identifying(Invalid):
    """The field is one without which the event would be another, or none."""


class Redacted(NamedTuple):
    fields: dict[str, Any]
    values: list[Any]  # What was removed.

    @property
    def text(self) -> str:
        return encoded(self.fields).decode()


def without(codec: Codec, event_type: str, text: str, names: Collection[str]) -> Redacted:
    """Raises `Invalid` if that cannot be done."""
    fields, values = as_object(exact_value_of(text)), list[Any]()
    return Redacted(_event(codec, event_type, fields, set(map(folded, names)), values), values)


def without_personal(codec: Codec, event_type: str, text: str) -> str:
    """Raises `Invalid` if the event may have a personal field that cannot be removed."""
    event_class = codec.classes.get(amended_type(event_type, text) or event_type)
    if not (event_class and (names := personal_names(event_class))):
        return text
    return redacted.text if (redacted := without(codec, event_type, text, names)).values else text


def amended_type(event_type: str, text: str) -> str | None:
    if event_type != AMENDED:
        return None
    return str(as_object(as_object(exact_value_of(text)).get("event")).get("event_type"))


def as_folded(event_type: str, text: str) -> tuple[str, str]:
    """Its type and text, or those of the event that an amendment holds."""
    inner = amended_type(event_type, text)
    return (event_type, text) if inner is None else (inner, encoded(exact_value_of(text)["event"]).decode())


def marked(event_type: str, fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """An amendment has the mark in its event, which is what a fold is given."""
    if event_type == AMENDED:
        return fields | {"event": marked("", fields["event"], names)}
    return fields | {REDACTED: sorted({*_mark_in(fields), *names})}


def redacted_from(event_type: str, text: str) -> list[str]:
    """The names in its mark, which a sender may have written too."""
    with suppress(Invalid):
        if REDACTED in text:
            fields = as_object(exact_value_of(text))
            return _mark_in(as_object(fields.get("event")) if event_type == AMENDED else fields)
    return []


def _mark_in(fields: dict[str, Any]) -> list[str]:
    names = fields.get(REDACTED)
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def as_compared(codec: Codec, event_type: str, text: str, names: Collection[str]) -> str:
    """The text that an event has in common with a copy from which these fields were redacted."""
    with suppress(Invalid):
        return without(codec, event_type, text, [*names, REDACTED]).text
    return text


def pruned(value: Any, spellings: Collection[str], removed: list[Any]) -> Any:
    """A JSON value without these folded names at any depth, even in a string of JSON. `removed` gains the values."""
    before = len(removed)
    match value:
        case dict():
            removed += [one for name, one in value.items() if folded(name) in spellings and one is not None]
            return {
                name: pruned(one, spellings, removed) for name, one in value.items() if folded(name) not in spellings
            }
        case list():
            return [pruned(one, spellings, removed) for one in value]
        case str() if value.lstrip().startswith(("{", "[", '"')):
            with suppress(Invalid):
                inner = pruned(value_in_string(value), spellings, removed)
                return encoded(inner).decode() if len(removed) > before else value
    return value


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for one in value.values() if isinstance(value, dict) else value:
            yield from leaves(one)
    elif value not in (None, ""):
        yield value


def _event(
    codec: Codec, event_type: str, sent: dict[str, Any], spellings: set[str], removed: list[Any]
) -> dict[str, Any]:
    declared = fields_of_class(event_class := codec.classes.get(event_type))
    if fixed := sorted(name for name in _identifying(event_class, declared) if folded(name) in spellings):
        raise Identifying(f"{fixed[0]} identifies the event or is in its envelope, so it cannot be redacted")
    own = [name for name in declared.kinds if folded(name) in spellings]
    kept: dict[str, Any] = pruned(
        {name: one for name, one in sent.items() if name not in declared.kinds}, spellings, removed
    )
    within = spellings - set(map(folded, own))
    for name, value in ((name, one) for name, one in sent.items() if name in declared.kinds):
        if event_type == AMENDED and name == "event":
            kept[name] = _event(codec, str(as_object(value).get("event_type")), value, spellings, removed)
        elif name not in own:
            kept[name] = pruned(value, within, removed) if within and isinstance(value, dict | list) else value
        elif name in declared.required:
            kept[name] = STAND_IN if value is not None else None
            removed += [value] if value != kept[name] else []
        elif value is not None:
            removed.append(value)
    kept = {name: kept[name] for name in sent if name in kept}
    if event_class and upcaster_of(event_class):
        for name in own:
            kept = _in_an_old_version(codec, event_type, kept, name, removed)
    return kept


def _identifying(event_class: type[Event] | None, declared: EventFields) -> set[str]:
    if event_class is None or event_class in CORRECTIONS:
        return declared.kinds.keys() - {"reason"}
    return {*declared.envelope.values(), *(one.encode_name for one in key_fields(event_class))}


def _in_an_old_version(
    codec: Codec, event_type: str, sent: dict[str, Any], name: str, removed: list[Any]
) -> dict[str, Any]:
    """An upcaster may fill the field from others. The first change that affects nothing else is taken."""

    def read(fields: dict[str, Any]) -> dict[str, Any]:
        return as_object(exact_value_of(encoded(codec.decode(event_type, encoded(fields).decode())).decode()))

    declared = fields_of_class(codec.classes[event_type])
    value = (others := read(sent)).pop(name)
    if not (texts := [str(one).casefold() for one in leaves(value)]) or value == STAND_IN:
        return sent

    def emptied(fields: dict[str, Any], blank: bool) -> dict[str, Any]:
        found = {name: emptied(one, blank) if isinstance(one, dict) else one for name, one in fields.items()}
        feeding = {name for name, one in found.items() if _feeds(one, texts)}
        return {name: "" if name in feeding else one for name, one in found.items() if blank or name not in feeding}

    known, unknown = (
        {key: one for key, one in sent.items() if (key in declared.kinds) is own} for own in (True, False)
    )
    today = others | ({name: STAND_IN} if name in declared.required else {})
    for changed in (known | emptied(unknown, False), known | emptied(unknown, True), today):
        with suppress(Invalid):
            left = (after := read(changed)).pop(name)
            if after == others and left != value:
                removed.append(value)
                return changed
            if after == others and changed is today:  # The value is a default.
                return sent
    raise Invalid(f"{event_type}.upcast makes {name} from other fields, and cannot read the event without them")


def _feeds(sent: Any, texts: list[str]) -> bool:
    parts = [] if isinstance(sent, dict) else list(leaves(sent))
    return any(
        str(one).strip().casefold() in text if isinstance(one, str) else str(one) == text
        for one in parts
        for text in texts
    )
