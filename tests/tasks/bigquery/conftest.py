from tests.doubles.bigquery_fixtures import bigquery, camera, synced  # noqa: F401
