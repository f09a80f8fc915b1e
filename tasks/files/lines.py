"""Split JSON Lines into messages."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from itertools import chain

from models.events.message import Message
from tasks.files.values import MAX_KEPT_BYTES, split_values

LONGEST_LINE = 2 * 1024 * 1024  # More than the longest line that can be an event.
_JOINT = re.compile(rb'\}[ \t\r]*+(?:\xef\xbb\xbf)?\{ *+"')  # Two objects with no line end between them.
_SLICE_BYTES = 16 * 1024  # The cost of each decoding error grows with the text before it.


def split_lines(chunks: Iterable[bytes], line: int) -> Iterator[list[Message]]:
    """For each chunk, the messages of the lines that it completes, numbered from `line`."""
    unfinished, chunks = bytearray(), chain(chunks, [b"\n"])
    for chunk in chunks:
        *finished, rest = chunk.split(b"\n")
        if finished:
            unfinished += finished[0][: MAX_KEPT_BYTES - len(unfinished)]
            finished[0] = bytes(unfinished)
            unfinished.clear()
        yield _messages(finished, line, chunk) if finished else []
        line += len(finished)
        too_long = len(unfinished) <= LONGEST_LINE < len(unfinished) + len(rest)
        unfinished += rest[: MAX_KEPT_BYTES - len(unfinished)]
        if too_long and is_joined(unfinished):  # This line may never end, so it is not waited for.
            yield from split_values(chain(_slices(unfinished), chunks), line)


def is_joined(line: bytes | bytearray) -> bool:
    """Whether the line seems to hold several objects. Only decoding it can tell for certain."""
    return bool(_JOINT.search(line)) and line.lstrip().startswith(b"{")


def _messages(lines: list[bytes], first: int, chunk: bytes) -> list[Message]:
    """Turn lines into messages. All but the first are inside `chunk`, so searching it once covers them."""
    if BOM_UTF8 in chunk or lines[0].startswith(BOM_UTF8):  # Files were joined end to end.
        lines = [data.removeprefix(BOM_UTF8) for data in lines]
    messages = [
        Message(data.removesuffix(b"\r"), None, None, number)
        for number, data in enumerate(lines, first)
        # A truncated line that looks blank may have had text in the discarded part.
        if data and (not data.isspace() or len(data) == MAX_KEPT_BYTES)
    ]
    if _JOINT.search(chunk) or _JOINT.search(lines[0]):
        return [part for message in messages for part in _separated(message)]
    return messages


def _separated(line: Message) -> Iterable[Message]:
    # The parts of a truncated line would hide that its end is missing.
    if len(line.data) >= MAX_KEPT_BYTES - len(BOM_UTF8) - 1 or not is_joined(line.data):
        return [line]
    return chain.from_iterable(split_values(_slices(line.data), line.line, arrays=False))


def _slices(text: bytes | bytearray) -> Iterator[bytes]:
    return (bytes(text[at : at + _SLICE_BYTES]) for at in range(0, len(text), _SLICE_BYTES))
