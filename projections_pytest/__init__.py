"""The pytest plugin: the fixture `projections` gives a test a running service. See docs/how-to/testing.md.

pytest imports this in every run, beside a project's own `models` or `tasks`. So it imports only pytest and the standard
library, and the service runs in other processes (`workers.local.testing`).
"""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

from projections_pytest.client import Projections, Sent
from projections_pytest.connection import Connection, ServiceError

__all__ = ["Projections", "Sent", "ServiceError"]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("projections_modules", "The files or modules that the fixture `projections` loads", "args")
    parser.addini("projections_settings", "NAME=value lines for the fixture `projections`", "linelist")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "projections(*modules): more files or modules for the fixture `projections`")


def _modules(session: pytest.Session) -> list[str]:
    """The modules for the service to load. A file's path is relative to the place that names it."""
    config = session.config
    named = [(config.invocation_params.dir, name) for name in os.environ.get("PROJECTOR_MODULES", "").split(",")]
    named += [((config.inipath or Path()).parent, name) for name in config.getini("projections_modules")]
    for item in session.items:
        named += [(item.path.parent, name) for mark in item.iter_markers("projections") for name in mark.args]
    texts = [(folder, text) for folder, name in named if (text := str(name).strip())]
    return list(
        dict.fromkeys(str((folder / text).resolve()) if text.endswith(".py") else text for folder, text in texts)
    )


@pytest.fixture(scope="session")
def _projections_connection(request: pytest.FixtureRequest) -> Iterator[Connection]:
    __tracebackhide__ = True
    lines = (line.partition("=") for line in request.config.getini("projections_settings"))
    variables = {name.strip(): value.strip() for name, _, value in lines}
    folders = [str(request.config.invocation_params.dir), str(request.config.rootpath)]
    with closing(Connection()) as connection:
        connection.start(_modules(request.session), variables, folders)
        yield connection


@pytest.fixture(scope="session")
def projections_database_url(_projections_connection: Connection) -> str:
    """The URL of the test service's database, in which your app can keep its own tables. It lasts for the session."""
    return _projections_connection.addresses["database_url"]


@pytest.fixture
def projections(_projections_connection: Connection, request: pytest.FixtureRequest) -> Iterator[Projections]:
    """A running service that has loaded your modules and has seen no event. Its value is a `Projections`.

    Only these settings reach it, from `projections_settings` in pytest's configuration or else from the environment:
    `LEARNING_MODELS`, `EVENT_TYPE_PREFIXES`, `STUDY_TIMEZONE`, `DAY_STARTS_AT`, `HISTORY_AFTER_DAYS`,
    `GAP_GRACE_SECONDS`, `BATCH_SIZE`, `MAX_*`, `API_TOKEN`, `TOKEN_*`, `CORS_ORIGINS`, `LOG_LEVEL` and `TIMING__*`.
    Variables of your own reach your modules.

    Before each test, and before its other fixtures, the service's processes are replaced, Redis is emptied, and the
    engine's tables, the read models and the clock are reset. An event that an earlier test recorded in the inbox but
    commits only now is dropped. Your app's own tables and any change to the schema are left alone.

    The servers use a temporary folder and free ports, and each pytest-xdist worker has its own. They stop with pytest,
    even if it is killed.
    """
    __tracebackhide__ = True
    _projections_connection.call("reset")
    yield Projections(_projections_connection)
    request.node.add_report_section("teardown", "service log", _projections_connection.call("finish"))


@pytest.fixture(autouse=True)
def _projections_first(request: pytest.FixtureRequest) -> None:
    """Reset the service before a test's other fixtures run, or the reset would remove the events that they record."""
    __tracebackhide__ = True
    if "projections" in request.fixturenames:
        request.getfixturevalue("projections")
