"""An app's connections to the service's database, on which it records events."""

from contextlib import closing, contextmanager

import psycopg2

from projections_client import record
from tasks.inbox.moving import Mover

LEFT = "SELECT count(*) FROM projection_engine.inbox"


@contextmanager
def transaction(site):
    """It commits at its end, unless something was raised."""
    with closing(psycopg2.connect(site.variables["DATABASE_URL"])) as connection, connection:
        yield connection


def commit(site, *events):
    with transaction(site) as app:
        return [record(app, event) for event in events]


def move(site):
    (mover := Mover(site.service)).move_all()
    return mover


def journal(site):
    return [event_id for (event_id,) in site.sql("SELECT event_id FROM projection_engine.journal ORDER BY position")]
