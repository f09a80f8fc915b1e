"""What /health shows without an operate token. Text is withheld unless its field is listed here."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import datetime
from typing import Any

WITHHELD = "(needs an operate token)"
# These texts, and the keys of these mappings, hold only fixed wording and names that are declared in code.
_PUBLIC_TEXTS = {"status", "reasons", "notes", "name", "kind", "state", "source", "projector", "last_sync_at"}
_PUBLIC_TEXTS |= {"shut_out", "rebuild_owed", "unfilled"}
_PUBLIC_MAPPINGS = {"projectors", "rebuilds", "lag_by_type", "reactions", "derived", "totals", "held"}


def only_own_words(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replace every other text with `WITHHELD`. No field is removed, so one schema describes both answers."""
    return {name: _shown(name, value) for name, value in fields.items()}


def _shown(name: str, value: Any) -> Any:
    if is_dataclass(value):
        return only_own_words(vars(value))
    if isinstance(value, Mapping):
        return only_own_words(value) if name in _PUBLIC_MAPPINGS else {}
    if isinstance(value, list):
        return [_shown(name, one) for one in value]
    return value if name in _PUBLIC_TEXTS or isinstance(value, int | float | datetime | None) else WITHHELD
