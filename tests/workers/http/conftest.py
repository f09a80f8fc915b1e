"""A module's tests share one site and one server, and keep apart by using users of their own."""

from contextlib import closing

import pytest

from models import RetryPolicy
from tests.databases import copy_of
from tests.doubles.bigquery import BigQueryDouble
from tests.site import Site
from tests.trail import Deployment
from tests.workers.http.browsing import chromium, signed_in
from tests.workers.http.serving import serving


@pytest.fixture(scope="module")
def site(postgres_server, redis_server, template, tmp_path_factory):
    with (
        copy_of(postgres_server, template) as url,
        closing(Site(tmp_path_factory.mktemp("site"), DATABASE_URL=url, REDIS_URL=redis_server.url)) as site,
    ):
        site.service.cache.flushall()
        yield site


@pytest.fixture(scope="module")
def api(site):
    with serving(site) as api:
        yield api


@pytest.fixture(scope="module")
def trail(site):
    return Deployment(site).deploy(retry=RetryPolicy(0))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, api):
    with signed_in(browser, api.base_url) as page:
        yield page


@pytest.fixture(scope="module")
def bigquery():
    with BigQueryDouble() as double:
        yield double
