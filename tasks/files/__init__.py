"""Split files and request bodies into batches of messages. The append decides whether a message is a valid event."""

import gzip
import select
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from io import BufferedIOBase, BufferedReader
from os import PathLike, fspath, fstat

from models.events.message import Message
from tasks.db.errors import Problem
from tasks.files.layout import split, split_file

MAX_BATCH_BYTES = 8_000_000
_CHUNK_BYTES = 256 * 1024
_GZIP_MAGIC = b"\x1f\x8b"
# A pipe holds only 64 KB, so even a fast writer needs a moment to fill it again.
_PIPE_GRACE_SECONDS = 0.02


def read_batches(
    path: str | PathLike[str],
    size: int,
    on_progress: Callable[[int, int | None], object] | None = None,
    added: Mapping[str, str] | None = None,
) -> Iterator[list[Message]]:
    """Batches of up to `size` messages from a file, gzipped or not; `-` is standard input.

    If the file cannot be read to its end, the messages before the fault are yielded, and then Problem is raised.
    After each batch, `on_progress` is called with the bytes read and the file's size (None for a pipe).
    Each row of a CSV file gets the `added` fields that it has no value for.
    """
    name = fspath(path)
    try:
        with _open(name) as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            pieces = split_file(_chunks(stream), name.lower().removesuffix(".gz"), added or {})
            for batch in _batches(pieces, size, partial(_has_more, file)):
                yield batch
                if on_progress:
                    on_progress(*_progress(file))
    except OSError as error:
        raise Problem(f"{label(name)}: {error.strerror or error}") from None
    except Problem as problem:
        raise Problem(f"{label(name)}: {problem}") from None


def read_stream(stream: BufferedIOBase, size: int) -> Iterator[list[Message]]:
    """Like `read_batches`, for bytes in memory such as a request's body: one event, an array, or JSON Lines."""
    return _batches(split(_chunks(stream)), size, lambda timeout: True)


def label(path: str) -> str:
    return "standard input" if path == "-" else path


def _open(name: str) -> BufferedReader:
    if name != "-":
        return open(name, "rb")  # noqa: PTH123 - Path("") would mean the current folder
    if sys.stdin is None:
        raise Problem("it is closed")
    return open(sys.stdin.fileno(), "rb", closefd=False)


def _chunks(stream: BufferedIOBase) -> Iterator[bytes]:
    try:
        yield from iter(partial(stream.read1, _CHUNK_BYTES), b"")
    except EOFError:
        raise Problem("the gzip data is cut short; copy the file again") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise Problem(f"the gzip data is damaged ({error}); copy the file again") from None


def _progress(file: BufferedReader) -> tuple[int, int | None]:
    return (file.tell(), fstat(file.fileno()).st_size) if file.seekable() else (0, None)


def _has_more(file: BufferedReader, timeout: float) -> bool:
    return bool(select.select([file], [], [], max(0, timeout))[0])


def _batches(pieces: Iterable[list[Message]], size: int, has_more: Callable[[float], bool]) -> Iterator[list[Message]]:
    """Regroup messages into batches bounded by count and bytes. A batch also ends when the next read would block."""
    batch: list[Message] = []
    room, due = MAX_BATCH_BYTES, 0.0
    try:
        for piece in pieces:
            for message in piece:
                length = len(message.data)
                if batch and (length > room or len(batch) == size):
                    yield batch
                    batch = []
                if not batch:
                    room, due = MAX_BATCH_BYTES, time.monotonic() + _PIPE_GRACE_SECONDS
                batch.append(message)
                room -= length
            if batch and not has_more(due - time.monotonic()):
                yield batch
                batch = []
    except (Problem, OSError):
        if batch:
            yield batch
        raise
    if batch:
        yield batch
