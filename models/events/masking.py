"""Masking values in a text, such as an error message, even if the text has escaped or truncated them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import groupby
from typing import Any

import msgspec

MASK = "(personal)"

_RUN = 12  # A run of this many characters that also occurs in a value counts as a quotation of it.
_FEW_RUNS = 200  # Below this many runs, searching for each run is faster than scanning the values once.
_LONGEST_NAME = 100  # The words of a longer value are not masked singly, since many would match by chance.
_ESCAPE = re.compile(r"(?:(?:\\++x|%)[0-9a-fA-F]{2})+|(?:\\++u[0-9a-fA-F]{4})+|\\++U000[0-9a-f]{5}|\\++[nrtNRT]?")
_PIECE = re.compile(rf"{re.escape(MASK)}|{_ESCAPE.pattern}|.", re.DOTALL)
_QUOTED = re.compile(r"""(?<=(?<![0-9ac-z])['"])[^'"]+?(?=['"]|\.\.\.|\Z)""")
_CUT = re.compile(r"\.\.\.|…|['\"]?\Z")
_WORD = re.compile(r"[^\W_]{3,}")


def masked(text: str, values: Iterable[Any]) -> str:
    """Mask the values in any letter case. Parts are masked too, such as a list's item or an email's host."""
    if not (texts := {one for part in parts_in(values) for one in _written(part) if one.strip()}):
        return text
    pieces = _PIECE.findall(text)
    plain = ["\0" if piece == MASK else _plain(piece) for piece in pieces]
    piece_at = [at for at, piece in enumerate(plain) for _ in piece]
    hidden = {
        at for start, end in _spans("".join(plain), texts) for at in range(piece_at[start], piece_at[end - 1] + 1)
    }
    runs = groupby(enumerate(pieces), lambda pair: pair[0] in hidden)
    return "".join(MASK if is_hidden else "".join(piece for _, piece in run) for is_hidden, run in runs)


def parts_in(values: Iterable[Any], *, keys: bool = True) -> Iterator[Any]:
    """The scalars nested anywhere in these values, with or without the keys of dicts."""
    waiting, seen = list(values), set[int]()
    while waiting:
        if (value := waiting.pop()) is None or id(value) in seen:  # A list can contain itself.
            continue
        if isinstance(value, Mapping):
            waiting += [*value.values(), *(value if keys else ())]
        elif isinstance(value, list | tuple | set | frozenset):
            waiting += value
        elif isinstance(value, msgspec.Struct):
            waiting += msgspec.structs.astuple(value)
        elif is_dataclass(value):
            waiting += (getattr(value, field.name, None) for field in fields(value))
        else:
            yield value
            continue
        seen.add(id(value))


def _written(value: Any) -> Iterator[str]:
    """The ways in which Python or JSON might print the value."""
    with suppress(Exception):  # The value's own `__str__` may raise.
        if isinstance(value, Enum):
            yield value.name
            value = value.value
        if isinstance(value, bytes | bytearray | msgspec.Raw):
            value = _decoded(bytes(value))
        yield str(value)
        if isinstance(value, date | time | timedelta):
            yield from (repr(value).partition("(")[2].partition(", tzinfo")[0].rstrip(")"), msgspec.to_builtins(value))
        elif type(value) in (int, float, Decimal):
            yield from (f"{value:,}", str(float(value)), str(float(value)).removesuffix(".0"))
        elif not isinstance(value, str):
            yield repr(value)


def _spans(plain: str, texts: set[str]) -> Iterator[tuple[int, int]]:
    """The ranges of `plain` that quote one of the texts: long runs, quoted or truncated parts, and words."""
    whole = set(map(_plain, texts))
    joined = "\0" + "\0".join(whole)
    runs = {plain[at : at + _RUN] for at in range(len(plain) - _RUN + 1)}
    if len(runs) < _FEW_RUNS:
        common = {run for run in runs if run in joined}
    else:
        common = runs.intersection(joined[at : at + _RUN] for at in range(len(joined)))
    yield from ((at, at + _RUN) for at in range(len(plain)) if plain[at : at + _RUN] in common)
    yield from (one.span() for one in _QUOTED.finditer(plain) if any(map(str.isalnum, one[0])) and one[0] in joined)
    for cut in {found.start() for found in _CUT.finditer(plain)}:
        yield from ((at, cut) for at in range(max(0, cut - _RUN), cut - 3) if f"\0{plain[at:cut]}" in joined)
    words = (word.casefold() for text in texts if len(text) <= _LONGEST_NAME for word in _words(text))
    for short in {one for one in (*map(str.strip, whole), *words) if 0 < len(one) < _RUN and one in plain}:
        alone = rf"(?<![0-9a-z]){re.escape(short)}(?![0-9a-z])" if len(short) < 6 and short.isascii() else None
        yield from (found.span() for found in re.finditer(alone or re.escape(short), plain))


def _words(text: str) -> Iterator[str]:
    """The words to mask singly: all in a text without spaces, and otherwise those that are not in lower case."""
    return (word for word in _WORD.findall(text) if " " not in text or not word.islower())


def _plain(text: str) -> str:
    """Undo escapes and fold case. All backslashes go, so the result is the same however often it was escaped."""
    return (_ESCAPE.sub(_unescaped, text) if "\\" in text or "%" in text else text).casefold()


def _unescaped(escape: re.Match[str]) -> str:
    match (code := escape[0].replace("\\", ""))[:1]:
        case "x" | "%":
            return _decoded(bytes.fromhex(re.sub("[x%]", "", code)))
        case "u":
            return bytes.fromhex(code.replace("u", "")).decode("utf-16-be", "surrogatepass")
        case "U":
            return chr(int(code[1:], 16))
    return {"n": "\n", "r": "\r", "t": "\t"}.get(code.lower(), "")


def _decoded(data: bytes) -> str:
    """Decode UTF-8. An invalid byte becomes the character that `ascii` would print with the same escape."""
    return re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) - 0xDC00), data.decode(errors="surrogateescape"))
