"""Anonymising events for a test environment: ids and text get pseudonyms, and personal fields are left out.

One text gets one pseudonym wherever it stands in an export, so joins and groups survive. The empty text stays, and so
does a text that is some field's default. Text marked `NotPersonal` is kept, and so no longer matches the same text in
an unmarked field. Where two events tie on their times, the new ids can break the tie the other way.
"""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from msgspec import NODEFAULT, inspect

from models.errors import Invalid
from models.events import anonymous_upcasts
from models.events.codec import upcaster_of
from models.events.corrections import AMENDED
from models.events.documents import encoded
from models.events.envelope import RESERVED
from models.events.masking import parts_in
from models.events.message import Message
from models.events.names import Fields, folded
from models.events.nested import Record, parts_of, takes
from models.events.parsed import ALREADY_READ, VERBATIM
from models.events.parsing import Parser
from models.events.personal import is_marked_safe, personal_names
from models.events.pseudonyms import Pseudonyms, admits
from models.events.redaction import STAND_IN
from models.events.spelling import member_for
from models.events.values import bare, extra_of
from models.quantities import counted

_DROPPED = object()
_MOST_REPORTED = 20
_ANY = inspect.AnyType()
_NUMBER_OR_TIME = re.compile(r"[+-]?P?T?[0-9.][0-9TZDHMSEtze:.+ -]*")
_NO_TEXT = (
    *(inspect.IntType, inspect.FloatType, inspect.DecimalType, inspect.BoolType),
    *(inspect.DateTimeType, inspect.DateType, inspect.TimeType, inspect.TimeDeltaType),
)


class Anonymiser:
    def __init__(self, parser: Parser, secret: bytes) -> None:
        self._parser, classes = parser, parser.codec.classes.values()
        self._ids = {"user_id", "item_id", *parser.codec.key_names}
        kinds = [part for one in classes for part in parts_of(inspect.type_info(one))]
        self._pseudonyms = Pseudonyms(secret, (kind for kind in kinds if isinstance(kind, inspect.StrType)))
        # A default gets no pseudonym, so that stating it still means the same as omitting the field.
        fields = [field for kind in kinds if isinstance(kind, Record) for field in kind.fields]
        defaults = (one.default if one.default_factory is NODEFAULT else one.default_factory() for one in fields)
        self._defaults = {"", *(text for text in parts_in(defaults) if type(text) is str)}
        self._event_faults = set[str]()
        self._faults = Counter[tuple[str, str]]()  # Counted by event type and fault.

    def event(self, sent: dict[str, Any]) -> dict[str, Any]:
        self._event_faults = set()
        made = self._event(sent)
        if (refusal := self._refusal(made)) and not self._refusal(sent):
            self._event_faults = {f"rejected by `ingest`, since {refusal}"}
        self._faults.update((sent["event_type"], fault) for fault in self._event_faults)
        return made

    def report(self) -> list[str]:
        """Lines that tell the user what the anonymised copy lacks or gets wrong."""
        listed = self._faults.most_common(_MOST_REPORTED)
        lines = [f"{counted(count, 'event')} of the type {name!r}: {fault}" for (name, fault), count in listed]
        lines += [f"and {more:,} more faults"] if (more := self._faults.total() - sum(dict(listed).values())) else []
        return lines and [*lines, "if a field's text is safe to copy, mark it NotPersonal and export again"]

    def pseudonym(self, sent: Any) -> Any:
        if sent is None:
            return None
        text = encoded(sent).decode() if not isinstance(sent, str) else sent
        return text if text in self._defaults else self._pseudonyms.of(text)

    def _refusal(self, fields: dict[str, Any]) -> str | None:
        try:
            self._parser.parse(Message(encoded(fields), {ALREADY_READ: VERBATIM}, imported=True))
        except Invalid as invalid:
            return re.sub(r"\b[0-9a-f]{32}\b", "...", str(invalid))  # Without the pseudonyms, equal reasons add up.
        return None

    def _event(self, sent: dict[str, Any]) -> dict[str, Any]:
        event_class = self._parser.codec.classes.get(sent["event_type"])
        if event_class and upcaster_of(event_class):
            with suppress(Invalid):
                made, is_right = anonymous_upcasts.anonymised(
                    self._parser.codec, sent, self._declared_part, self.pseudonym
                )
                if not is_right:
                    self._event_faults.add("`upcast` cannot read the anonymised fields as it reads the real ones")
                return made
        return self._declared_part(sent)

    def _declared_part(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        declared = self._parser.types.fields(event_type := sent["event_type"])
        event_class = self._parser.codec.classes.get(event_type)
        kept = {name: sent[name] for name in ("event_type", declared.envelope["timezone"]) if name in sent}
        if event_type.startswith(RESERVED):
            kept |= {name: self.pseudonym(sent[name]) for name in self._ids & sent.keys()}
            kind, _, key_id = (sent.get("ordering_key") or "").partition(":")
            kept |= {"ordering_key": f"{kind}:{self.pseudonym(key_id)}"} if kind else {}
            kept |= {"event": self._event(sent["event"])} if event_type == AMENDED else {}
        others = sent.keys() - kept.keys() - (personal_names(event_class).keys() if event_class else set())
        return self._record(declared, {name: sent[name] for name in others}, False) | kept

    def _record(self, declared: Fields, sent: Mapping[str, Any], safe: bool) -> dict[str, Any]:
        made = {}
        for name in (name for name in declared.kinds if name in sent):
            kind = bare(member := member_for(declared.kinds[name], sent[name]))
            is_id = name in self._ids or "id" in extra_of(member)
            if not is_id or isinstance(kind, inspect.UUIDType) or sent[name] is None:
                value = self._value(member, sent[name], safe)
            elif isinstance(kind, inspect.IntType):
                value = self._pseudonyms.of_number(sent[name], kind)
            else:
                value = self.pseudonym(sent[name])
            is_misfit = isinstance(kind, inspect.StrType) and isinstance(value, str) and not admits(kind, value)
            if is_misfit and name not in declared.required:
                self._event_faults.add(f"{name} is left out, because no pseudonym fits its constraints")
            elif value is not _DROPPED or name in declared.required:
                made[name] = STAND_IN if value is _DROPPED else value
        return made

    def _value(self, declared: inspect.Type, value: Any, safe: bool) -> Any:
        kind = member_for(declared, value)
        safe = (safe or is_marked_safe(kind)) and "id" not in extra_of(kind)
        part = partial(self._value, safe=safe)
        match (inner := bare(kind)), value:
            case _, None:
                return None
            case inspect.UUIDType(), _:
                with suppress(ValueError):
                    value = str(UUID(str(value)))
                return self.pseudonym(value)
            case inspect.EnumType() | inspect.LiteralType(), _:
                return value if takes(inner, value) else _DROPPED
            case _, str() if folded(value) in map(folded, extra_of(kind).get("names", ())):
                return value
            case (inspect.StrType(), _) | (inspect.AnyType() | inspect.RawType(), str()):
                return value if safe else self.pseudonym(value)
            case _, dict() if isinstance(inner, Record):
                tag = {inner.tag_field: inner.tag} if isinstance(inner, inspect.StructType) and inner.tag_field else {}
                return tag | self._record(Fields(inner.fields), value, safe)
            case _, list() if isinstance(inner, Record | inspect.TupleType):
                return [STAND_IN if one is _DROPPED else one for one in map(part, _by_position(inner), value)]
            case inspect.CollectionType() | inspect.AnyType() | inspect.RawType(), list():
                items = (part(getattr(inner, "item_type", _ANY), one) for one in value)
                return [one for one in items if one is not _DROPPED]
            case inspect.DictType() | inspect.AnyType() | inspect.RawType(), dict():
                keys, item = (inner.key_type, inner.value_type) if isinstance(inner, inspect.DictType) else (_ANY, _ANY)
                pairs = ((self._key(keys, key, safe), part(item, one)) for key, one in value.items())
                return {key: one for key, one in pairs if _DROPPED not in (key, one)}
            case _, str() if isinstance(inner, _NO_TEXT):  # An old event may hold any text in such a field.
                return value if _NUMBER_OR_TIME.fullmatch(value) else _DROPPED
            case _, dict() | list():
                return _DROPPED
        return value if safe or isinstance(inner, _NO_TEXT) or isinstance(value, bool) else _DROPPED

    def _key(self, kind: inspect.Type, key: str, safe: bool) -> Any:
        """Anonymise a dict's key. JSON writes a numeric enum key as text, which is kept."""
        is_choice = isinstance(bare(kind), inspect.EnumType | inspect.LiteralType)
        return key if is_choice and _NUMBER_OR_TIME.fullmatch(key) else self._value(kind, key, safe)


def _by_position(kind: Record | inspect.TupleType) -> list[inspect.Type]:
    if isinstance(kind, inspect.TupleType):
        return list(kind.item_types)
    tag = [inspect.LiteralType((kind.tag,))] if isinstance(kind, inspect.StructType) and kind.tag is not None else []
    return [*tag, *(field.type for field in kind.fields)]
