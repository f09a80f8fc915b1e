"""Detect from its first bytes whether a text is CSV, JSON Lines, an array, or objects laid out in some other way."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Mapping
from io import IncrementalNewlineDecoder
from itertools import chain

from models.events.message import Message
from tasks.db.errors import Problem
from tasks.files.lines import LONGEST_LINE, is_joined, split_lines
from tasks.files.rows import split_rows
from tasks.files.values import after_object, split_values

_WIDE_TEXT = re.compile(rb"(?:\xff\xfe|\xfe\xff)\0{0,3}[ -~]\0|(?:\xff\xfe|\xfe\xff)?\0{0,3}[{\[\s]\0")
_LINE_END = re.compile(rb"\n|\r[^\r\n]|\r\r\r")  # CRLF that was converted twice has two CRs.
_ARRAY_OF_OBJECTS = re.compile(rb"\[\s*(?=\{)")
_JSON_START = re.compile(rb'\s*+(?:\{|\[\s*+(?:[{\]]|\Z)|"\{)')
_HEADER = re.compile(rb'\s*+(?:sep=.|(?:[\w ".\x80-\xff-]*+[,;\t]){2,}+[\w ".\x80-\xff-]*+)(?:[\r\n]|\Z)')
_FIRST_LINE = re.compile(rb"\s*+(?:[{\[]\s*+\S|[^\r\n]++[\r\n])")  # Or enough of it to see that it is JSON.

_Splitter = Callable[[Iterable[bytes], int], Iterator[list[Message]]]


def split_file(chunks: Iterator[bytes], name: str, added: Mapping[str, str]) -> Iterator[list[Message]]:
    """Split a file. Unless it looks like JSON, a `.csv` or `.tsv` name, a header or `--set` makes it CSV."""
    head = _opening(chunks)
    while not _FIRST_LINE.match(head) and len(head) <= LONGEST_LINE and (chunk := next(chunks, b"")):
        head += chunk
    chunks, named_lines = chain([head], chunks), name.endswith((".jsonl", ".ndjson"))
    is_json = named_lines or name.endswith(".json") or _JSON_START.match(head)
    if not is_json and (name.endswith((".csv", ".tsv")) or added or _HEADER.match(head)):
        yield from split_rows(chunks, added)
    elif added:
        raise Problem("--set is for the rows of a CSV file, and this is JSON; add the field with jq or a reader")
    else:
        yield from split(chunks, named_lines=named_lines)


def split(chunks: Iterator[bytes], *, named_lines: bool = False) -> Iterator[list[Message]]:
    """The messages that each chunk completes. With `named_lines`, a lone line such as `[1, 2]` is one message."""
    head, line, splitter = b"", 1, None
    chunks = _with_line_feeds(chain([_opening(chunks)], chunks))
    for chunk in chunks:
        text = head + chunk
        head = text.lstrip()
        line += text.count(b"\n", 0, len(text) - len(head))
        if (splitter := _recognise(head)) or len(head) > LONGEST_LINE:
            break
    else:
        splitter = _recognise(head, final=True)
    if splitter is None:
        array = _ARRAY_OF_OBJECTS.match(head) or (head.startswith(b"[") and not named_lines)
        splitter = split_values if array else split_lines
    yield from splitter(chain([head], chunks), line)


def _opening(chunks: Iterator[bytes]) -> bytes:
    opening = b""
    while len(opening) < 6 and (chunk := next(chunks, b"")):
        opening += chunk
    if _WIDE_TEXT.match(opening):
        raise Problem("the text is UTF-16 or UTF-32; save it as UTF-8")
    return opening.removeprefix(BOM_UTF8)


def _with_line_feeds(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """If the first line ends in a lone CR, convert every line end to LF. Otherwise a CR is just white space."""
    held = b""
    for chunk in chunks:
        if line_end := _LINE_END.search(text := held + chunk):
            rest = chain([text], chunks)
            decode = IncrementalNewlineDecoder(None, translate=True).decode
            yield from (
                rest if line_end[0] == b"\n" else (decode(one.decode("latin-1")).encode("latin-1") for one in rest)
            )
            return
        yield (ready := text.rstrip(b"\r"))
        held = text[len(ready) :]


def _recognise(head: bytes, *, final: bool = False) -> _Splitter | None:
    """Choose a splitter, or None if more text is needed. A broken first line must not hide JSON Lines."""
    first, newline, rest = head.partition(b"\n")
    first, following = first.rstrip(), rest.lstrip()[:1]
    array = _ARRAY_OF_OBJECTS.match(head)
    if array and after_object(first[array.end() :]) is not None:
        return split_lines if first.endswith(b"]") and following == b"{" else split_values
    if not newline:
        return split_values if is_joined(first) and (after_object(first) or b"").lstrip().startswith(b"{") else None
    if first.startswith(b"["):
        continues = bool(array) or first.endswith((b"[", b"{", b",")) or following in (b",", b"]")
    elif first.startswith(b"{") and not first.endswith(b"}"):
        continues = following in (b'"', b",", b"}")
    else:
        return split_lines
    if not following:
        return None
    return _by_second_line(rest, final=final) if continues else split_lines


def _by_second_line(rest: bytes, *, final: bool) -> _Splitter | None:
    """In one large value, a comma or bracket follows each object. Otherwise the text is JSON Lines."""
    second, newline, later = rest.lstrip(b"\r\n").partition(b"\n")
    if (after := after_object(second)) is None:
        return None if second.startswith(b"{") and not newline and not final else split_values
    if not (following := (after + later).lstrip()[:1]) and not final:
        return None
    return split_values if following in (b",", b"]", b"}") else split_lines
