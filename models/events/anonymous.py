"""Anonymising events for a test environment: ids are replaced consistently, and free text is dropped."""

import hmac
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from msgspec import inspect

from models.events.codec import upcaster_of
from models.events.corrections import AMENDED
from models.events.envelope import RESERVED
from models.events.keys import key_fields
from models.events.names import Fields, Types, folded
from models.events.nested import Record
from models.events.spelling import extra_of, member_for
from models.events.values import bare

_REDACTED = "redacted"  # In the place of free text that is required.
_DROPPED = object()


class Anonymiser:
    """Whoever lacks the secret cannot tell which id a pseudonym stands for."""

    def __init__(self, types: Types, secret: bytes) -> None:
        self._types, self._secret = types, secret
        self._ids = {
            "user_id",
            "item_id",
            *(field.encode_name for one in types.classes.values() for field in key_fields(one)),
        }

    def event(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        declared = self._types.fields(event_type := sent["event_type"])
        event_class = self._types.classes.get(event_type)
        # Without the numbers of an old version, its upcaster would fail.
        numbers = sent.keys() - declared.kinds.keys() if event_class and upcaster_of(event_class) else ()
        kept = {name: sent[name] for name in numbers if isinstance(sent[name], int | Decimal)}
        kept |= {name: sent[name] for name in ("event_type", declared.envelope["timezone"]) if name in sent}
        if event_type.startswith(RESERVED):
            kept |= {name: self.pseudonym(sent[name]) for name in self._ids & sent.keys()}
            kind, _, key_id = (sent.get("ordering_key") or "").partition(":")
            kept |= {"ordering_key": f"{kind}:{self.pseudonym(key_id)}"} if kind else {}
            kept |= {"event": self.event(sent["event"])} if event_type == AMENDED else {}
        return self._record(declared, sent) | kept

    def pseudonym(self, sent: Any) -> str | None:
        return None if sent is None else hmac.digest(self._secret, ascii(str(sent)).encode(), "sha256")[:16].hex()

    def _record(self, declared: Fields, sent: Mapping[str, Any]) -> dict[str, Any]:
        values = {
            name: self.pseudonym(sent[name]) if name in self._ids else self._value(kind, sent[name])
            for name, kind in declared.kinds.items()
            if name in sent
        }
        kept = {name: value for name, value in values.items() if value is not _DROPPED or name in declared.required}
        return {name: _REDACTED if value is _DROPPED else value for name, value in kept.items()}

    def _value(self, declared: inspect.Type, value: Any) -> Any:
        kind = member_for(declared, value)
        match (inner := bare(kind)), value:
            case _, None:
                return None
            case inspect.StrType(), _ if "id" in extra_of(kind):
                return self.pseudonym(value)
            case inspect.UUIDType(), _:
                return self.pseudonym(value)
            case inspect.StrType(), _:
                return value if folded(str(value)) in map(folded, extra_of(kind).get("names", ())) else _DROPPED
            case inspect.CollectionType(item_type=item), list():
                return [one for one in (self._value(item, one) for one in value) if one is not _DROPPED]
            case inspect.TupleType(item_types=items), list():
                return [_REDACTED if one is _DROPPED else one for one in map(self._value, items, value)]
            case inspect.DictType(key_type=keys, value_type=item), dict():
                is_text = isinstance(bare(keys), inspect.StrType | inspect.AnyType)
                pairs = (
                    (self.pseudonym(key) if is_text else key, self._value(item, one)) for key, one in value.items()
                )
                return {key: one for key, one in pairs if one is not _DROPPED}
            case _, dict() if isinstance(inner, Record):
                return self._record(Fields(inner.fields), value)
        return value if isinstance(inner, _NO_TEXT) else _DROPPED


_NO_TEXT = (
    *(inspect.IntType, inspect.FloatType, inspect.DecimalType, inspect.BoolType, inspect.EnumType, inspect.LiteralType),
    *(inspect.DateTimeType, inspect.DateType, inspect.TimeType, inspect.TimeDeltaType),
)
