"""Cut JSON Lines into messages."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from itertools import chain

from models.message import Message

# Of a longer message only this much is kept. It is still far too large for the journal, which rejects it.
MAX_KEPT_BYTES = 10_000_000


def split_lines(chunks: Iterable[bytes], line: int) -> Iterator[list[Message]]:
    """For each chunk, the lines that it completes, numbered from `line`."""
    unfinished = bytearray()
    for chunk in chain(chunks, [b"\n"]):
        *finished, rest = chunk.split(b"\n")
        if finished:
            unfinished += finished[0][: MAX_KEPT_BYTES - len(unfinished)]
            finished[0] = bytes(unfinished)
            unfinished.clear()
        unfinished += rest[: MAX_KEPT_BYTES - len(unfinished)]
        if finished and (BOM_UTF8 in chunk or finished[0].startswith(BOM_UTF8)):  # Files were joined end to end.
            finished = [data.removeprefix(BOM_UTF8) for data in finished]
        yield [
            Message(data.removesuffix(b"\r"), None, None, number)
            for number, data in enumerate(finished, line)
            # A line that was cut short may have more than blanks in the part that is gone.
            if data and (not data.isspace() or len(data) == MAX_KEPT_BYTES)
        ]
        line += len(finished)
