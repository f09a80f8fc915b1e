"""Notices about events that were accepted but are probably mistakes. They quote names, never a user's values."""

from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from re import sub

from msgspec import Struct

from models.events.names import Fields, folded
from models.events.values import LOWER_CASE_UUID, shown

_SUFFIX = r"(?<=.)(event)?(v?[0-9]+)?$"
_UUID_LENGTH = 36


class Notice(Struct, frozen=True):
    kind: str
    text: str


AHEAD = Notice("time_ahead", "occurred_at is over an hour ahead; a device's clock or offset may be wrong")
PLACEHOLDER = Notice("placeholder_user", "user_id is a placeholder such as 'undefined', which several people may share")
SHARED_ID = Notice("shared_id", "an event of another key or source has the same event_id; both are kept")

MERGED_BEFORE = Notice("merged_before", "the merge has no effect, because an earlier one has merged its user_id")
MERGE_OVERTAKES = Notice("merge_overtakes", "a stored merge of the same user has no effect, as this one occurred first")
MERGE_CIRCLE = Notice("merge_circle", "the merge has no effect, because it would close a circle")

# Why a void or an amendment has no effect.
TARGET_MISSING = Notice("target_missing", "the correction has no effect, because the event it names has not arrived")
TARGET_ELSEWHERE = Notice(
    "target_elsewhere", "the correction has no effect, because the event it names has another ordering key"
)
TARGET_UNCORRECTABLE = Notice(
    "target_uncorrectable",
    "the correction has no effect, because it names a correction; only a merge can be voided, under its own user_id",
)
TARGET_CLOSED = Notice(
    "target_closed", "the correction has no effect, because a user's token sent it, and may not send its target's type"
)
NO_KEY = Notice("no_key", "the void has no effect, because it lacks its target's ordering key, such as user_id")


def of_unhandled_type(event_type: str, declared: Collection[str]) -> Iterator[Notice]:
    by_spelling = {folded(name): name for name in declared}
    for at in range(1, len(event_type)):
        if event_type[at] not in "_-" and (name := by_spelling.get(folded(event_type[at:]))):
            advice = f"add {shown(event_type[:at])} to EVENT_TYPE_PREFIXES, and run `projections events reread`"
            yield Notice("unhandled_type", f"nothing handles this type; if it means {name}, {advice}")
            return
    by_letters, stem = {_letters(name): name for name in declared}, sub(_SUFFIX, "", _letters(event_type))
    endings = sorted(filter(stem.endswith, by_letters), key=len)
    for close in endings[-1:] or get_close_matches(stem, by_letters, 1, 0.9):
        yield Notice("unhandled_type", f"nothing handles this type, but it nearly is {by_letters[close]}")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower())) or name


def of_ignored_fields(sent: Collection[str], fields: Fields) -> Iterator[Notice]:
    absent = {spelling: name for spelling, name in fields.by_spelling.items() if name not in sent}
    for name in (name for name in sent if name not in fields.kinds):
        for close in get_close_matches(folded(name), absent, 1, 0.8):
            yield Notice("ignored_field", f"the field {shown(name)} is ignored, but it nearly is {absent[close]}")


def overruled(name: str) -> Notice:
    return Notice(
        "ignored_field", f"{name} was sent twice with different values; a plain name counts first, then the outermost"
    )


def left_out(name: str, what: str) -> Notice:
    return Notice("left_out", f"{name} is {what}, so it counts as not sent")


def number_for_name(name: str, names: Iterable[str]) -> Notice:
    return Notice("number_for_name", f"{name} is a number, so it never means {' or '.join(names)}; send the name")


def in_both_cases(ordering_key: str) -> Notice:
    kind = ordering_key.partition(":")[0]
    return Notice("id_case", f"the same UUID arrives in upper and lower case, which makes it two {kind} ids")


def in_other_case(ordering_key: str) -> str | None:
    """The key with its id in the other letter case, or None if the id is not a UUID."""
    kind, _, sent = ordering_key.partition(":")
    if len(sent) != _UUID_LENGTH or not LOWER_CASE_UUID.fullmatch(lower := sent.lower()) or lower == sent.upper():
        return None
    return f"{kind}:{sent.upper() if sent == lower else lower}"
