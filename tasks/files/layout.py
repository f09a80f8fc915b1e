"""Tell from its beginning whether a text is JSON Lines, or an array or pretty-printed events."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from models.message import Message
from tasks.errors import Problem
from tasks.files.lines import split_lines
from tasks.files.values import split_values

_LOOKAHEAD_BYTES = 2 * 1024 * 1024  # More than the longest line that can be an event.
_WIDE_TEXT = re.compile(rb"(?:\xff\xfe|\xfe\xff)?\0{0,3}[{\[\s]\0")
_ARRAY_OF_OBJECTS = re.compile(rb"\[\s*\{")

_Splitter = Callable[[Iterable[bytes], int], Iterator[list[Message]]]


def split(chunks: Iterator[bytes], *, named_lines: bool = False) -> Iterator[list[Message]]:
    """The messages that each chunk completes. `named_lines` settles what a lone line such as `[1, 2]` is."""
    head, line, splitter = b"", 1, None
    for chunk in chain([_opening(chunks)], chunks):
        text = head + chunk
        head = text.lstrip()
        line += text.count(b"\n", 0, len(text) - len(head))
        if (splitter := _recognise(head)) or len(head) > _LOOKAHEAD_BYTES:
            break
    if splitter is None:
        splitter = split_values if head.startswith(b"[") and not named_lines else split_lines
    yield from splitter(chain([head], chunks), line)


def _opening(chunks: Iterator[bytes]) -> bytes:
    opening = b""
    while len(opening) < 6 and (chunk := next(chunks, b"")):
        opening += chunk
    if _WIDE_TEXT.match(opening):
        raise Problem("the text is UTF-16 or UTF-32; save it as UTF-8")
    return opening.removeprefix(BOM_UTF8)


def _recognise(head: bytes) -> _Splitter | None:
    """None until enough has come to tell. A bad first line must not make JSON Lines pass for something else."""
    first, newline, rest = head.partition(b"\n")
    first, following = first.rstrip(), rest.lstrip()[:1]
    if _ARRAY_OF_OBJECTS.match(head):
        return split_lines if first.endswith(b"]") and following == b"{" else split_values
    if first.startswith(b"["):
        goes_on = first.endswith((b"[", b"{", b",")) or following in (b",", b"]")
    elif first.startswith(b"{") and not first.endswith(b"}"):
        goes_on = following in (b'"', b",", b"}")
    else:
        return split_lines if newline else None
    if not following:
        return None
    return split_values if goes_on else split_lines
