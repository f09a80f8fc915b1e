"""A site whose sync is on and set up, against the double."""

import pytest

from tasks.bigquery import admin, flushing, operations
from tasks.deploy.migrate import migrate
from tasks.deploy.registration import register
from tasks.outbox import loop
from tests.doubles.bigquery import BigQueryDouble
from tests.site import ROOT

CAMERA = ROOT / "examples" / "camera"


def sync_variables(double):
    return {"BQ_SYNC_ENABLED": "true", "BQ_SYNC_PROJECT_ID": "test", "BQ_SYNC_API_ENDPOINT": double.url}


def switch_on(site, double, **variables):
    site.configure(**sync_variables(double) | variables)
    if site.service.settings.projector_modules:
        migrate(site.service)
    else:  # The template's schema has all that is needed.
        register(site.service)
    assert all(finding.fine for finding in list(admin.set_up(site.service)))
    return site


def flush(site):
    return operations.flush(site.service)["flushedCount"]


def one_pass(service):
    """As a worker makes it: no backoff is ended."""
    return loop.one_pass(service, flushing.destination(service))


def queue(site, **where):
    return site.rows("projection_engine.bq_sync_queue", **where)


def stats(site):
    """The totals that are not zero."""
    return {state: count for state, count in operations.status(site.service)["queueStats"].items() if count}


@pytest.fixture
def bigquery():
    with BigQueryDouble() as double:
        yield double


@pytest.fixture
def synced(site, bigquery):
    return switch_on(site, bigquery)


@pytest.fixture
def camera(site, bigquery):
    site.sql((CAMERA / "schema.sql").read_text())
    return switch_on(site, bigquery, PROJECTOR_MODULES=CAMERA / "camera_exports.py")
