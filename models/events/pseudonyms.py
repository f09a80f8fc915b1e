"""Pseudonyms for text. One text has one pseudonym in every field, so groups and joins survive.

A pseudonym must therefore meet the constraints of every declared field that the text itself meets.
"""

import hmac
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from random import Random
from string import ascii_lowercase, ascii_uppercase, digits
from uuid import UUID

from msgspec.inspect import IntType, StrType

from models.events.values import LOWER_CASE_UUID

_NO_LITERAL = re.compile(r"\\.|\[(?:\\.|[^\]])*\]|\(\?[^:)>]*")
_RUNS = re.compile(r"[A-Za-z]+|.", re.DOTALL)
_IDEOGRAPHS = "".join(map(chr, range(0x4E00, 0xA000)))  # For when the short pseudonyms in ASCII are used up.
_DRAWS = 300


def admits(kind: StrType, text: str) -> bool:
    fits = (kind.min_length or 0) <= len(text) and (kind.max_length is None or len(text) <= kind.max_length)
    return fits and (kind.pattern is None or re.search(kind.pattern, text) is not None)


class Pseudonyms:
    """Whoever lacks the secret cannot tell which text a pseudonym stands for. No two texts share one."""

    def __init__(self, secret: bytes, kinds: Iterable[StrType]) -> None:
        self._secret = secret
        self._kinds = list({repr(kind): kind for kind in kinds if kind != StrType()}.values())
        self._given: dict[str, str] = {}  # Only the pseudonyms drawn to fit a constraint, since those could collide.
        self._taken = set[str]()
        self.of = lru_cache(maxsize=2**16)(self._of)

    def _of(self, text: str) -> str:
        digest = hmac.digest(self._secret, ascii(text).encode(), "sha256")[:16]
        usual = str(UUID(bytes=digest, version=4)) if LOWER_CASE_UUID.fullmatch(text) else digest.hex()
        kinds = [kind for kind in self._kinds if admits(kind, text)]
        if all(admits(kind, usual) for kind in kinds):
            return usual
        if text not in self._given:
            free = (one for one in _candidates(text, kinds, Random(digest)) if one not in self._taken)
            self._given[text] = next(free, usual)
            self._taken.add(self._given[text])
        return self._given[text]

    def of_number(self, number: object, kind: IntType) -> int:
        """The pseudonym of an id that is declared as an integer. Two may collide if the range is small."""
        least, most = kind.ge or 0, min(2**53, kind.le or 2**53)
        return Random(hmac.digest(self._secret, ascii(number).encode(), "sha256")).randint(least, max(least, most))


def _candidates(text: str, kinds: list[StrType], random: Random) -> Iterator[str]:
    """Possible pseudonyms: first those that match the fields' patterns, then those that only fit their lengths."""
    longest = min([32, *(kind.max_length for kind in kinds if kind.max_length is not None)])
    length = max([longest, *(kind.min_length or 0 for kind in kinds)])

    def drawn(alphabet: str, count: int, times: int) -> Iterator[str]:
        return ("".join(random.choices(alphabet, k=count)) for _ in range(times))

    if patterns := [_NO_LITERAL.sub(" ", kind.pattern) for kind in kinds if kind.pattern]:
        literals = set(_RUNS.findall(" ".join(patterns))).difference(digits)
        runs = _RUNS.findall(text)
        shaped = ("".join(run if run in literals else _like(run, random) for run in runs) for _ in range(_DRAWS))
        for tries in (drawn("0123456789abcdef", length, 3), drawn("0123456789abcdef", len(text), 3), shaped):
            yield from (one for one in tries if all(admits(kind, one) for kind in kinds))
    yield from drawn(ascii_lowercase + digits, length, 10)
    yield from drawn(_IDEOGRAPHS, length, _DRAWS)


def _like(run: str, random: Random) -> str:
    """Random letters and digits in the same shape as `run`. Punctuation is kept."""
    alphabets = (digits if one.isdigit() else ascii_uppercase if one.isupper() else ascii_lowercase for one in run)
    return run if run.isascii() and not run.isalnum() else "".join(map(random.choice, alphabets))
