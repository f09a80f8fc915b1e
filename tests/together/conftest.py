"""A new service for each sequence. A run makes hundreds, so each is removed as soon as it has been used."""

from contextlib import closing, contextmanager
from copy import deepcopy

import pytest

from tests.databases import copy_of
from tests.doubles.bigquery import BigQueryDouble
from tests.doubles.bigquery_fixtures import switch_on, sync_variables
from tests.site import Site
from tests.together.live import Live, first_modules


@pytest.fixture(scope="module")
def new_service(postgres_server, redis_server, template, tmp_path_factory):
    """`with new_service() as live`. The tables are made once, in PostgreSQL and in BigQuery, and then copied."""
    folder = tmp_path_factory.mktemp("together")
    modules = first_modules(folder)

    def site_on(url, bigquery):
        variables = {
            "DATABASE_URL": url,
            "REDIS_URL": redis_server.url,
            "PROJECTOR_MODULES": ",".join(map(str, modules)),
        }
        return closing(Site(folder / url.rpartition("/")[2], **variables | sync_variables(bigquery)))

    @contextmanager
    def make():
        with copy_of(postgres_server, prepared.rpartition("/")[2]) as url, BigQueryDouble() as bigquery:
            bigquery.datasets, bigquery.tables = deepcopy((original.datasets, original.tables))
            with site_on(url, bigquery) as site:
                site.service.cache.flushall()
                yield Live(site, bigquery, modules)

    with copy_of(postgres_server, template) as prepared:
        with BigQueryDouble() as original, site_on(prepared, original) as site:
            switch_on(site, original)
        yield make
