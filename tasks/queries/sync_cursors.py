"""A sync cursor says which rows a client holds: the id of each row, and a digest of its content.

The cursor has the ids themselves, because an answer must name the rows that are gone. Its text is a series of parts
joined by dots, and each part amends the earlier parts. So a stream keeps a client's cursor current by sending only a
part to append. A cursor needs no signature, because a client that forges it learns nothing and misleads only itself.
"""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from binascii import hexlify, unhexlify
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Annotated

import msgspec
import zstandard

from tasks.db.errors import BadRequest, Problem

DIGEST_BYTES = 8
UNKNOWN = bytes(DIGEST_BYTES)  # The digest of a row that must be sent again, whatever its content.
MAX_ROWS = 200_000
MAX_LENGTH = 8 * 2**20  # A cursor must fit in a request.
_MAX_UNPACKED = 16 * 2**20
_SHORT = 4096  # A cursor below this length is not worth replacing.
_MAX_TABLES = 1000
_MARK = b"\x01"  # The 16 bytes of a UUID follow it. An id is JSON, and so has no control character.
_UUID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MARKED_UUID = re.compile(_MARK + rb"(.{4})(.{2})(.{2})(.{2})(.{6})", re.DOTALL)

Digests = dict[str, bytes]  # By the row's id.


class _Table(msgspec.Struct, array_like=True):
    ids: bytes  # One id on each line. A UUID is packed into 16 bytes, since compression would leave it at 24.
    digests: bytes
    deleted: str


class _Part(msgspec.Struct, array_like=True, tag=1):  # The tag is the version of the format.
    at: int  # The cursor's length before this part, which reveals a part that was skipped or appended twice.
    tables: Annotated[dict[str, _Table], msgspec.Meta(max_length=_MAX_TABLES)]


def digest(row: bytes) -> bytes:
    return blake2b(row, digest_size=DIGEST_BYTES).digest()


@dataclass
class Cursor:
    tables: dict[str, Digests] = field(default_factory=dict)
    length: int = 0  # The length of the text that the client holds.
    first_part: int = 0  # The length of that text's first part.

    def whole(self) -> str:
        """The text that replaces the client's cursor. It may use only half of each limit, to leave room for parts."""
        plain = _plain(0, {name: _table(rows) for name, rows in self.tables.items() if rows})
        text, rows = _packed(plain), sum(map(len, self.tables.values()))
        if 2 * max(rows / MAX_ROWS, _unpacked_size(plain) / _MAX_UNPACKED, len(text) / MAX_LENGTH) > 1:
            raise Problem(f"{rows:,} rows are too many for one cursor; keep a cursor for each table")
        self.length = self.first_part = len(text)
        return text

    def after(self, name: str, changed: Digests, deleted: list[str]) -> str:
        """Encode a change that is already in `tables`: as a part to append, or whole once the parts are long."""
        text = "." + _packed(_plain(self.length, {name: _table(changed, deleted)}))
        if not self.length or self.length + len(text) > max(2 * self.first_part, _SHORT):
            return self.whole()
        self.length += len(text)
        return text


def _table(rows: Mapping[str, bytes], deleted: Iterable[str] = ()) -> _Table:
    ids = sorted(rows)  # Sorted ids compress better.
    lines = _UUID.sub(lambda found: _MARK + unhexlify(found[0].replace(b"-", b"")), "\n".join(ids).encode())
    return _Table(lines, b"".join(map(rows.__getitem__, ids)), "\n".join(deleted))


def _plain(at: int, tables: dict[str, _Table]) -> bytes:
    return msgspec.msgpack.encode(_Part(at, tables))


def _unpacked_size(plain: bytes) -> int:
    return len(plain) + 19 * plain.count(_MARK)


def _packed(plain: bytes) -> str:
    return urlsafe_b64encode(zstandard.ZstdCompressor(6, write_checksum=True).compress(plain)).decode().rstrip("=")


def read(text: str | None) -> Cursor:
    try:
        return _read(text) if text else Cursor()
    except (ValueError, zstandard.ZstdError, msgspec.DecodeError):
        raise BadRequest(
            "the cursor is damaged or incomplete; forget the rows that it stands for, and start again without it"
        ) from None


def _read(text: str) -> Cursor:
    cursor, unpack = Cursor(first_part=len(text.partition(".")[0])), zstandard.ZstdDecompressor().decompress
    bytes_left, rows_left = _MAX_UNPACKED, MAX_ROWS
    for piece in text.split(".", MAX_ROWS):
        packed = urlsafe_b64decode(piece + "==")
        if not 0 < zstandard.frame_content_size(packed) <= bytes_left:
            raise ValueError
        part = msgspec.msgpack.decode(plain := unpack(packed, allow_extra_data=False), type=_Part)
        bytes_left -= _unpacked_size(plain)
        rows_left -= sum(len(one.digests) // DIGEST_BYTES or 1 for one in part.tables.values())
        if part.at != cursor.length or min(rows_left, bytes_left) < 0:
            raise ValueError
        for name, table in part.tables.items():
            _apply(table, cursor.tables.setdefault(name, {}))
        cursor.length += len(piece) + bool(cursor.length)
    return cursor


def _apply(table: _Table, rows: Digests) -> None:
    digests = [table.digests[at : at + DIGEST_BYTES] for at in range(0, len(table.digests), DIGEST_BYTES)]
    lines = _MARKED_UUID.sub(lambda found: b"-".join(map(hexlify, found.groups())), table.ids).decode()
    rows.update(zip(lines.split("\n", len(digests)) if lines else (), digests, strict=True))
    for row_id in table.deleted.split("\n", len(rows)):
        rows.pop(row_id, None)
