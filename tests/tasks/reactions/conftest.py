import pytest

from tests.doubles.pubsub_fixtures import pubsub  # noqa: F401
from tests.doubles.receiver import SECRET, Receiver


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as server:
        for name in ("MILESTONES", "REMINDERS", "GOAL"):
            monkeypatch.setenv(f"{name}_URL", server.url)
            monkeypatch.setenv(f"{name}_SECRET", SECRET)
        yield server
