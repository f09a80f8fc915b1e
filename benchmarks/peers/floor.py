"""The baseline ("floor"): COPY the events into an indexed table, and compute the tables once with set-based SQL."""

from contextlib import closing
from pathlib import Path

from benchmarks.checking import Fingerprint, fingerprint
from benchmarks.figures import timed
from benchmarks.ground import Ground
from tasks.runtime.service import Service

# Indexed as any journal must be: by position, by event_id, and by user.
_EVENTS = """
    CREATE TABLE events (position bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, document jsonb NOT NULL);
    CREATE UNIQUE INDEX ON events ((document ->> 'event_id'));
    CREATE INDEX ON events ((document ->> 'user_id'), position)
"""


def run(ground: Ground, file: Path) -> tuple[float, Fingerprint]:
    with ground.empty() as service:
        service.database.run(_EVENTS)
        return timed(lambda: _compute(service, file)), fingerprint(service)


def _compute(service: Service, file: Path) -> None:
    with closing(service.database.connect()) as connection, connection, file.open("rb") as lines:
        cursor = connection.cursor()
        cursor.copy_expert("COPY events (document) FROM STDIN", lines, size=2**18)
        cursor.execute(Path(__file__).with_suffix(".sql").read_text())
