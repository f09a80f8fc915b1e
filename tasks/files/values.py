"""Split a JSON array, or objects that are not one to a line, into messages that keep their exact bytes.

The standard library's decoder finds where each valid element ends. An element that is broken or too large ends where
the next object seems to start, so the elements after it are still read.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from json import JSONDecodeError, JSONDecoder

from models.events.message import Message
from tasks.db.errors import Problem

# A longer message is truncated to this size, which is still so large that the append rejects it.
MAX_KEPT_BYTES = 10_000_000

_decode = JSONDecoder(parse_int=len).raw_decode  # The values are not used, and `int` refuses very long numbers.
_BLANKS = " \t\r\n"
_SEPARATOR = re.compile(r"(?:[\s,]++|\xef\xbb\xbf)++", re.ASCII)  # A BOM is where files were joined end to end.
_SCALAR_END = re.compile(r"\s*+[,\]]", re.ASCII)
_OBJECT_START = re.compile(r'\{\s*+(")[^"\n]*+"\s*+:', re.ASCII)
_OBJECT_LINE = re.compile(r'\n\{"[^\n]*\}\s*+\Z', re.ASCII)
_NEXT_ARRAY = re.compile(r"\]\s*+\[\s*+\Z", re.ASCII)
_CONTEXT = 128  # How much text on each side of a brace is used to decide whether an element starts there.


def split_values(chunks: Iterable[bytes], line: int, *, arrays: bool = True) -> Iterator[list[Message]]:
    """For each chunk, the array elements or free-standing values that it completes, numbered from `line`.

    Without `arrays`, an array is one value.
    """
    text, in_array, discarding, last_line = "", False, False, line
    for chunk in chain(chunks, [None]):
        text += (chunk or b"").decode("latin-1")  # One character for each byte, whether or not the text is UTF-8.
        found, at = [], 0
        while at < len(text):
            if discarding:
                end = _end_of_broken(text, at, at + _CONTEXT, in_array, final=chunk is None)
                discarding = end is None
            elif separator := _SEPARATOR.match(text, at):
                end = separator.end()
            elif arrays and text[at] == ("]" if in_array else "["):
                in_array, end = not in_array, at + 1
            else:
                end, last_line = _end_of_value(text, at, in_array, final=chunk is None), line
                if (end or len(text)) - at > MAX_KEPT_BYTES:
                    found.append(Message(text[at : at + MAX_KEPT_BYTES].encode("latin-1"), None, None, line))
                    discarding = end is None
                elif end:  # A broken element runs up to the next one, so it ends with their separator.
                    found.append(Message(text[at:end].rstrip("," + _BLANKS).encode("latin-1"), None, None, line))
            done = end or (max(at, len(text) - 2 * _CONTEXT) if discarding else at)
            line, at = line + text.count("\n", at, done), done
            if end is None:
                break
        text = text[at:]
        yield found
    if in_array:
        raise Problem(f"the array has no closing ]; it may have been cut short, or line {last_line} leaves a list open")


def after_object(text: bytes) -> bytes | None:
    """What follows the valid object that the text starts with. None if it does not start with one."""
    try:
        return text[_decode(text.decode("latin-1"))[1] :] if text.startswith(b"{") else None
    except (JSONDecodeError, RecursionError):
        return None


def _end_of_value(text: str, start: int, in_array: bool, *, final: bool) -> int | None:
    """Where the value ends, or None if more text is needed. `final` means that no more will come."""
    try:
        end = _decode(text, start)[1]
    except JSONDecodeError as error:
        end = len(text) if error.msg.startswith("Unterminated string") else error.pos
    except RecursionError:
        end = start
    else:
        if text[start] in "{[" or _SCALAR_END.match(text, end):  # A number may continue in the next chunk.
            return end
    return _end_of_broken(text, start, end, in_array, final=final)


def _end_of_broken(text: str, start: int, error: int, in_array: bool, *, final: bool) -> int | None:
    """Where a broken value ends: at the next object that is not a field's value or a nested list's first item."""
    # A line that was cut where a value should follow makes the decoder take the next line for that value.
    if (error < len(text) or final) and (taken := _OBJECT_LINE.search(text, start, error)):
        return taken.start()
    # After a lost quote, the decoder fails just past the next object's first quote, so the search starts before that.
    first_brace = text.rfind("{", start, text.find('"', max(start, error - 1)))
    for match in _OBJECT_START.finditer(text, max(start + 1, first_brace)):
        context = max(start + 1, match.start() - _CONTEXT)
        if next_array := _NEXT_ARRAY.search(text, max(context, error), match.start()):
            return next_array.start()
        nested = text[context - 1 : match.start()].rstrip(_BLANKS).endswith((":", "["))
        if match.end(1) >= error and (not nested or text.startswith('\n{"', match.start() - 1)):
            return match.start()
    if not final:
        return None
    last = len(text.rstrip(_BLANKS)) - 1
    return last if in_array and last >= max(error, start + 1) and text[last] == "]" else len(text)
