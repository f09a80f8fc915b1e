"""A PostgreSQL that is tuned for tests, which connect often and keep nothing."""

import hashlib
import hmac
from base64 import b64encode
from contextlib import closing
from pathlib import Path

import psycopg2

from workers.local.stack.servers import Postgres

# Without fsync, a commit still survives `kill -9` of the server, though not a crash of the machine.
_SETTINGS = {
    "fsync": "off",
    "full_page_writes": "off",
    "shared_buffers": "32MB",  # Making and dropping a database each scan all of them.
    "max_wal_size": "128MB",
}


class QuickPostgres(Postgres):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, **_SETTINGS)

    def start(self) -> None:
        super().start()
        with closing(psycopg2.connect(self.url)) as connection, connection:
            connection.cursor().execute("ALTER ROLE CURRENT_USER PASSWORD %s", [_quick_verifier(self.password)])


def _quick_verifier(password: str) -> str:
    """The password as SCRAM stores it (RFC 5802), with one round of hashing. The usual 4,096 double a login's cost."""
    salt = b"salt"
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 1)
    client_key, server_key = (hmac.digest(salted, name, "sha256") for name in (b"Client Key", b"Server Key"))
    parts = (b64encode(part).decode() for part in (salt, hashlib.sha256(client_key).digest(), server_key))
    return "SCRAM-SHA-256$1:{}${}:{}".format(*parts)
