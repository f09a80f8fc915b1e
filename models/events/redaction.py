"""Removing fields from an event's plain form. A name matches in any spelling.

A declared field is removed at the top level, and also from inside undeclared fields. Any other name is removed at any
depth. An amendment's inner event is redacted in the same way.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from models.errors import Invalid
from models.events.codec import Codec, todays_form, upcaster_of
from models.events.corrections import AMENDED, CORRECTIONS
from models.events.documents import Document, as_object, encoded, exact_value_of, value_in_string
from models.events.keys import key_fields
from models.events.masking import parts_in
from models.events.names import fields_of_class, folded
from models.events.personal import personal_names

REDACTED = "projections_redacted"  # Lists a stored event's redacted fields, so that a redelivery is still a duplicate.
STAND_IN = "redacted"  # Replaces the value of a required field.

Path = tuple[str, ...]  # The names that lead to a value in nested objects.


class IdentifyingField(Invalid):
    """The field is in the event's envelope or ordering key, so it cannot be redacted."""


class Redacted(NamedTuple):
    fields: dict[str, Any]
    values: list[Any]  # What was removed.

    @property
    def text(self) -> str:
        return encoded(self.fields).decode()


def without(codec: Codec, event_type: str, text: str, names: Collection[str]) -> Redacted:
    """Remove the named fields from an event, or raise `Invalid` if that is impossible."""
    fields, values = as_object(exact_value_of(text)), list[Any]()
    return Redacted(_event(codec, event_type, fields, set(map(folded, names)), values), values)


def without_personal(codec: Codec, event_type: str, text: str) -> str:
    """Remove the event's personal fields, or raise `Invalid` if one of them cannot be removed."""
    event_class = codec.classes.get(amended_type(event_type, text) or event_type)
    if not (event_class and (names := personal_names(event_class))):
        return text
    return redacted.text if (redacted := without(codec, event_type, text, names)).values else text


def amended_type(event_type: str, text: str) -> str | None:
    if event_type != AMENDED:
        return None
    return str(as_object(as_object(exact_value_of(text)).get("event")).get("event_type"))


def as_folded(event_type: str, text: str) -> tuple[str, str]:
    """The type and text that a fold receives: the event's own, or those of an amendment's inner event."""
    inner = amended_type(event_type, text)
    return (event_type, text) if inner is None else (inner, encoded(exact_value_of(text)["event"]).decode())


def marked(event_type: str, fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Record the redacted names in the event. An amendment records them in its inner event, which folds receive."""
    if event_type == AMENDED:
        return fields | {"event": marked("", fields["event"], names)}
    return fields | {REDACTED: sorted({*_mark_in(fields), *names})}


def redacted_from(event_type: str, text: str) -> list[str]:
    """The names that the event lists as redacted. A sender can write that list too."""
    with suppress(Invalid):
        if REDACTED in text:
            fields = as_object(exact_value_of(text))
            return _mark_in(as_object(fields.get("event")) if event_type == AMENDED else fields)
    return []


def _mark_in(fields: dict[str, Any]) -> list[str]:
    names = fields.get(REDACTED)
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def as_compared(codec: Codec, event_type: str, text: str, names: Collection[str]) -> str:
    """The event's text without these fields, for comparing it with a copy from which they were redacted."""
    with suppress(Invalid):
        return without(codec, event_type, text, [*names, REDACTED]).text
    return text


def pruned(value: Any, spellings: Collection[str], removed: list[Any]) -> Any:
    """Remove the folded names at any depth, even from JSON in a string. Their values are added to `removed`."""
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
    """The scalars in a JSON value, other than null and empty text."""
    return (part for part in parts_in([value], keys=False) if part != "")


def _event(
    codec: Codec, event_type: str, sent: dict[str, Any], spellings: set[str], removed: list[Any]
) -> dict[str, Any]:
    declared = fields_of_class(event_class := codec.classes.get(event_type))
    if fixed := sorted(name for name in identifying(codec, event_type, sent) if folded(name) in spellings):
        raise IdentifyingField(f"{fixed[0]} identifies the event or is in its envelope, so it cannot be redacted")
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
        elif value not in (None, ""):
            removed.append(value)
    kept = {name: kept[name] for name in sent if name in kept}
    if event_class and upcaster_of(event_class):
        for name in own:
            kept = _UpcastRedaction(codec, event_type, name).without(kept, removed)
    return kept


def identifying(codec: Codec, event_type: str | None, sent: Collection[str]) -> set[str]:
    """The envelope and key fields. A void holds its target's key; an amendment's key is in its inner event."""
    declared = fields_of_class(event_class := codec.classes.get(event_type or ""))
    if event_class is None:
        return set(declared.kinds)
    if event_type == AMENDED:
        keys = set[str]()
    elif event_class in CORRECTIONS:
        of_targets = set(map(folded, codec.key_names))
        keys = {name for name in sent if name in declared.kinds or folded(name) in of_targets} - {"reason"}
    else:
        keys = {field.encode_name for field in key_fields(event_class)}
    return keys | set(declared.envelope.values())


class _UpcastRedaction:
    """Redacts one field of a class with an upcaster. Only running the upcaster shows which old fields feed it."""

    def __init__(self, codec: Codec, event_type: str, name: str) -> None:
        self._codec, self._type, self._name = codec, event_type, name
        self._declared = fields_of_class(codec.classes[event_type])

    def without(self, sent: Document, removed: list[Any]) -> Document:
        """Drop the field's sources, or else blank them, or else store the upcast form. No other field may change."""
        if self._read(sent) is None:
            sent = sent | {self._name: ""}
        value, others = self._read_or_raise(sent)
        texts = [str(one).casefold() for one in leaves(value)]
        undeclared = {name: one for name, one in sent.items() if name not in self._declared.kinds}
        sources = [path for path, one in _paths(undeclared) if self._is_source(sent, path, one, texts)]
        if value == STAND_IN or not (sources or any(map(str.isalnum, "".join(texts)))):
            return sent
        for changed in (_changed(sent, sources, None), _changed(sent, sources, "")) if sources else ():
            if (after := self._read(changed)) and after[1] == others and after[0] != value:
                removed.append(value)
                return self.without(changed, removed)  # The rest of the value may have another source.
        today = others | {name: sent[name] for name in ("event_type", REDACTED) if name in sent}
        today |= {self._name: STAND_IN} if self._name in self._declared.required else {}
        if not (after := self._read(today)) or after[1] != others:
            cause = f"makes {self._name} from other fields, and cannot read the event without them"
            raise Invalid(f"{self._type}.upcast {cause}")
        if after[0] == value:  # The value is only the field's default.
            return sent
        removed.append(value)
        return today

    def _is_source(self, sent: Document, path: Path, own: Any, texts: list[str]) -> bool:
        """Whether `own` is a copy of the value, or a part of it that the upcaster really reads."""
        parts = [str(one).strip().casefold() for one in leaves(own)]
        is_part = any(isinstance(one, str) for one in leaves(own)) and any(one in "\0".join(texts) for one in parts)
        is_copy = not set(parts).isdisjoint(texts)
        return is_copy or (is_part and self._read(_changed(sent, [path], None)) != self._read(sent))

    def _read_or_raise(self, sent: Document) -> tuple[Any, Document]:
        """The field's value, and the other fields, as a fold gets them."""
        event = todays_form(self._codec.decode_fields(self._type, sent))
        return event.pop(self._name, None), event

    def _read(self, sent: Document) -> tuple[Any, Document] | None:
        with suppress(Invalid):
            return self._read_or_raise(sent)
        return None


def _paths(fields: Document, above: Path = ()) -> Iterator[tuple[Path, Any]]:
    for name, value in fields.items():
        yield from _paths(value, (*above, name)) if isinstance(value, dict) else [((*above, name), value)]


def _changed(fields: Document, paths: Collection[Path], blank: str | None, above: Path = ()) -> Document:
    """A copy with `blank` at the given paths, or without those paths if `blank` is None."""
    own = ((name, (*above, name), value) for name, value in fields.items())
    return {
        name: blank if path in paths else _changed(value, paths, blank, path) if isinstance(value, dict) else value
        for name, path, value in own
        if blank is not None or path not in paths
    }
