"""What docs/how-to/vm.md and the systemd units say, with the names and addresses of a test's own servers."""

import re
import shlex
import uuid
from contextlib import closing, contextmanager

import psycopg2

from tests.databases import administer, copy_of
from tests.deploy.roles import Role
from tests.site import ROOT

PAGE = (ROOT / "docs/how-to/vm.md").read_text()
SET_UP, LET_THE_APP_IN = re.findall(r"```sql\n(.*?)```", PAGE, re.DOTALL)
_INBOX = (ROOT / "docs/how-to/inbox.md").read_text()
LET_THE_APP_RECORD = re.search(r"```sql\n(GRANT.*?)```", _INBOX, re.DOTALL)[1].replace("TO app;", "TO app_user;")
SETTINGS = dict(line.split("=", 1) for line in re.search(r"```ini\n(.*?)```", PAGE, re.DOTALL)[1].splitlines())


def units():
    """Only the API has a port to probe."""
    found = {}
    for path in sorted((ROOT / "deploy/systemd").glob("projections-*.service")):
        [line] = re.findall("^ExecStart=/opt/projections/venv/bin/(.*)", path.read_text(), re.MULTILINE)
        name = path.stem.removeprefix("projections-")
        found[name] = Role(shlex.split(line), SETTINGS, [{"port": 9092, "path": "/livez"}] if name == "api" else [])
    return found


class Database:
    """An app's database, whose owner is no superuser, and in which other roles have no privilege by default."""

    def __init__(self, url):
        self._address, self._name, self._suffix = url.partition("@")[2], url.rpartition("/")[2], uuid.uuid4().hex

    def url(self, role):
        return f"postgresql://{self.named(role)}:PASSWORD@{self._address}"

    def named(self, sql):
        """Roles are shared by all the databases of a server."""
        sql = re.sub(r"\b(projection_service|app_user|app_owner)\b", rf"\1_{self._suffix}", sql)
        return re.sub(r"\bDATABASE app\b", f"DATABASE {self._name}", sql)

    def run(self, role, sql):
        with closing(psycopg2.connect(self.url(role))) as connection, connection, connection.cursor() as cursor:
            cursor.execute(self.named(sql))
            return cursor.description and cursor.fetchall()


@contextmanager
def existing_database(server, as_superuser="SELECT"):
    with copy_of(server, "template0") as url:
        database = Database(url)
        administer(server, database.named("CREATE ROLE app_owner LOGIN CREATEROLE PASSWORD 'PASSWORD'"))
        with closing(psycopg2.connect(url)) as provider, provider:
            provider.cursor().execute(
                database.named(f"""
                    CREATE ROLE app_user LOGIN PASSWORD 'PASSWORD'; ALTER DATABASE app OWNER TO app_owner;
                    REVOKE ALL ON DATABASE app FROM PUBLIC; REVOKE ALL ON SCHEMA public FROM PUBLIC;
                    GRANT CONNECT ON DATABASE app TO app_user; {as_superuser}
                """)
            )
        database.run("app_owner", SET_UP)
        yield database
