"""A module's tests share one site and one server, and keep apart by using users of their own."""

import uuid
from contextlib import closing

import pytest

from models import RetryPolicy
from tests.conftest import administer, url_of
from tests.site import Site
from tests.trail import Deployment
from tests.workers.http.serving import serving


@pytest.fixture(scope="module")
def site(postgres_server, redis_server, template, tmp_path_factory):
    name = f"test_{uuid.uuid4().hex}"
    administer(postgres_server, f"CREATE DATABASE {name} TEMPLATE {template}")
    urls = {"DATABASE_URL": url_of(postgres_server, name), "REDIS_URL": redis_server.url}
    with closing(Site(tmp_path_factory.mktemp("site"), **urls)) as site:
        site.service.cache.flushall()
        yield site
    administer(postgres_server, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="module")
def api(site):
    with serving(site) as api:
        yield api


@pytest.fixture(scope="module")
def trail(site):
    return Deployment(site).deploy(retry=RetryPolicy(0))
