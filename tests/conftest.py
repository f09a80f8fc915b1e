"""Real PostgreSQL and Redis for the whole run, and for each test a `site`, with a database of its own."""

import os
import re
import socket
from contextlib import ExitStack, closing
from unittest import mock

import pytest
import redis
from hypothesis import settings as hypothesis_settings

from tasks.deploy.migrate import migrate
from tests.databases import administer, copy_of, disposable_postgres, url_of
from tests.site import Site
from tests.trail import Deployment
from workers import bootstrap
from workers.local.stack.servers import Redis
from workers.settings import Settings, is_setting

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")
# Hypothesis also draws on the literals of the project's modules that are loaded, and those depend on which tests the
# process ran before. It has no setting for this, and a seed alone would not give the same examples.
mock.patch("hypothesis.internal.conjecture.providers.is_local_module_file", lambda _path: False).start()

for name in [name for name in os.environ if is_setting(name) or name.startswith(("BQ_", "CELERY_"))]:
    del os.environ[name]
os.environ |= {"NO_GCE_CHECK": "true", "GRPC_ENABLE_FORK_SUPPORT": "false"}


def pytest_ignore_collect(collection_path, config):
    """The modules that have only slow tests take seconds to import."""
    if config.option.markexpr == "not slow" and collection_path.suffix == ".py":
        return bool(re.search(r"^pytestmark = .*(slow|IN_CHROMIUM)", collection_path.read_text(), re.MULTILINE)) or None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failure shows the end of the log of each process that the test's site started."""
    report = yield
    sites = {one for one in getattr(item, "funcargs", {}).values() if isinstance(one, Site)} if report.failed else ()
    for child in (child for site in sites for child in site.children if child.log.exists()):
        state = "running" if child.running else f"exit status {child.status}"
        report.sections.append((f"Log of {child.name} ({state})", child.log.read_text(errors="replace")[-4000:]))
    return report


@pytest.fixture(scope="session")
def postgres_server():
    with disposable_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    server = Redis(tmp_path_factory.mktemp("redis"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def template(postgres_server, redis_server):
    administer(postgres_server, "CREATE DATABASE migrated")
    service = bootstrap.connect(Settings(database_url=url_of(postgres_server, "migrated"), redis_url=redis_server.url))
    migrate(service)
    service.database.close()
    return "migrated"


@pytest.fixture(scope="session")
def template_with_trail(postgres_server, redis_server, template, tmp_path_factory):
    administer(postgres_server, f"CREATE DATABASE with_trail TEMPLATE {template}")
    urls = {"DATABASE_URL": url_of(postgres_server, "with_trail"), "REDIS_URL": redis_server.url}
    with closing(Site(tmp_path_factory.mktemp("trail"), **urls)) as site:
        Deployment(site).deploy()
    return "with_trail"


@pytest.fixture
def new_site(postgres_server, redis_server, template, tmp_path):
    """Makes sites: `new_site(migrated=True, **variables)`. They share Redis, so only one should have workers."""

    def make(migrated=True, template=template, **variables):
        url = cleanup.enter_context(copy_of(postgres_server, template if migrated else "template0"))
        urls = {"DATABASE_URL": url, "REDIS_URL": redis_server.url}
        return cleanup.enter_context(closing(Site(tmp_path / url.rpartition("/")[2], **urls | variables)))

    with redis.Redis.from_url(redis_server.url) as client:
        client.flushall()
    with ExitStack() as cleanup:
        yield make


@pytest.fixture
def site(new_site, request):
    """A test that uses `trail` gets a database that has its table already, which is quicker than migrating."""
    name = "template_with_trail" if "trail" in request.fixturenames else "template"
    return new_site(template=request.getfixturevalue(name))


@pytest.fixture
def trail(site):
    return Deployment(site).deploy()


@pytest.fixture
def nobody():
    """The address of a server that is away: a port that is ours, where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"
