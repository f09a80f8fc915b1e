"""Cut a JSON array, or pretty-printed events, into messages without parsing them.

A JSON parser would stop at the first bad element. This only follows brackets and quotes, and finds the next element
after one that lost a brace or a quote. It does so only on signs that valid JSON never shows.
"""

import re
from collections.abc import Generator, Iterable, Iterator
from typing import TypeVar

from models.documents import MAX_DEPTH
from models.message import Message
from tasks.errors import Problem
from tasks.files.lines import MAX_KEPT_BYTES

_STRING = rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+){0,1000}"(?=\s*+[,:}\]])'
_UP_TO_BRACKET = re.compile(rb'[^"{}\[\]]*+(?:%b[^"{}\[\]]*+)*' % _STRING)  # Also stops at a doubtful string.
_FLAT_OBJECT = re.compile(rb"[\s,]*+(\{%b\})" % _UP_TO_BRACKET.pattern)
_IN_STRING = re.compile(rb'[^"\\\n]*+(?:\\.[^"\\\n]*+)*')
_IN_SCALAR = re.compile(rb'[^",{\]\n]*+')
_BETWEEN_VALUES = re.compile(rb"[\s,]*+")
_BLANKS = re.compile(rb"\s*+")
_NOTHING = re.compile(rb"")
# After a lost quote, strings and the gaps between them trade places, so the next element begins inside a "string".
_SWALLOWED_START = re.compile(rb',\s*(\{)\s*"\s*\Z')
_LOOKBACK_BYTES = 256

_T = TypeVar("_T")
# A step that may need more input. Before it reads, it yields the messages found so far.
_Reading = Generator[list[Message], None, _T]


def split_values(chunks: Iterable[bytes], line: int) -> Iterator[list[Message]]:
    """For each chunk, the array elements or free-standing values that it completes."""
    return _Scanner(iter(chunks), line).values()


class _Scanner:
    def __init__(self, chunks: Iterator[bytes], line: int) -> None:
        self._chunks = chunks
        self._text = bytearray()
        self._start = 0  # Where the current value starts, which is on `_line`.
        self._at = 0
        self._line = line
        self._lines_left_out = 0
        self._found: list[Message] = []

    def values(self) -> _Reading[None]:
        in_array = False
        while byte := (yield from self._skip(_BETWEEN_VALUES)):
            self._move_start()
            if byte == (b"]" if in_array else b"["):
                in_array = not in_array
                self._at += 1
                continue
            yield from self._container() if byte in b"{[" else self._scalar()
            data = bytes(self._text[self._start : min(self._at, self._start + MAX_KEPT_BYTES)])
            self._found.append(Message(data if len(data) == MAX_KEPT_BYTES else _trimmed(data), None, None, self._line))
            self._take_flat_objects()
        yield self._found
        if in_array:
            raise Problem(
                f"the array has no closing ]; it may have been cut short, or line {self._line} leaves a list open"
            )

    def _take_flat_objects(self) -> None:
        """A shortcut for what nearly every element is."""
        while flat := _FLAT_OBJECT.match(self._text, self._at):
            self._at = flat.start(1)
            self._move_start()
            self._found.append(Message(bytes(flat[1]), None, None, self._line))
            self._at = flat.end()

    def _container(self) -> _Reading[None]:
        opened, depth, broken = {1: bytes(self._text[self._at : self._at + 1])}, 1, False
        self._at += 1
        while depth and (byte := (yield from self._skip(_UP_TO_BRACKET))):
            if byte == b'"':
                if (yield from self._string()) and (yield from self._skip(_BLANKS)) in b",:}]":
                    continue
                broken = True
                if swallowed := _SWALLOWED_START.search(self._text, self._lookback(), self._at):
                    self._at = swallowed.start(1)
                    return
            elif byte == b"{" and (broken or opened.get(depth) == b"{") and not self._may_nest():
                return
            else:
                depth += 1 if byte in b"{[" else -1
                self._at += 1
                if byte in b"{[" and depth <= MAX_DEPTH:
                    opened[depth] = byte

    def _may_nest(self) -> bool:
        return self._text[self._lookback() : self._at].rstrip()[-1:] in b":["

    def _scalar(self) -> _Reading[None]:
        if self._text.startswith(b"]", self._at):
            self._at += 1
        while (yield from self._skip(_IN_SCALAR)) == b'"':
            yield from self._string()

    def _string(self) -> _Reading[bool]:
        """Move past a string, and tell whether it was closed before its line ended."""
        self._at += 1
        while (byte := (yield from self._skip(_IN_STRING))) == b"\\":
            self._at += 1
            if (yield from self._skip(_NOTHING)) not in b"\n":
                self._at += 1
        if byte == b'"':
            self._at += 1
        return byte == b'"'

    def _skip(self, pattern: re.Pattern[bytes]) -> _Reading[bytes]:
        """Move past what `pattern` matches, over as many chunks as it takes. Gives the next byte; none at the end."""
        while True:
            if match := pattern.match(self._text, self._at):
                self._at = match.end()
            if self._at < len(self._text) or not (yield from self._read()):
                return bytes(self._text[self._at : self._at + 1])

    def _read(self) -> _Reading[bool]:
        yield self._found
        self._found = []
        del self._text[: self._start]
        if len(self._text) > MAX_KEPT_BYTES + _LOOKBACK_BYTES:
            self._lines_left_out += self._text.count(b"\n", MAX_KEPT_BYTES, -_LOOKBACK_BYTES)
            del self._text[MAX_KEPT_BYTES:-_LOOKBACK_BYTES]
        self._start, self._at = 0, len(self._text)
        self._text += next(self._chunks, b"")
        return self._at < len(self._text)

    def _move_start(self) -> None:
        self._line += self._text.count(b"\n", self._start, self._at) + self._lines_left_out
        self._start, self._lines_left_out = self._at, 0

    def _lookback(self) -> int:
        return max(self._start, self._at - _LOOKBACK_BYTES)


def _trimmed(data: bytes) -> bytes:
    """A broken element runs up to the next one, so it ends with their separator."""
    return data.rstrip(b", \t\r\n") or data
