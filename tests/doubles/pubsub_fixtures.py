"""Fixtures that put a Pub/Sub server behind the real client: the double, or Google's emulator."""

import os
import uuid

import pytest
from google.api_core.exceptions import DeadlineExceeded

from tasks.pubsub.client import PubSub
from tests.doubles.pubsub import PubSubDouble
from tests.site import PATIENCE_SECONDS
from tests.timing import TIMING
from workers.local.emulator import find_emulator, run_emulator
from workers.settings import Settings

os.environ["NO_GCE_CHECK"] = "true"


class Project(PubSub):
    """A client for an empty project of its own. `env` points a process at it; `double` is None on the emulator."""

    def __init__(self, host, double=None):
        self.double = double
        self.env = {"PUBSUB_EMULATOR_HOST": host, "PUBSUB_PROJECT_ID": f"test-{uuid.uuid4().hex[:12]}"}
        super().__init__(self.settings_with())

    def settings_with(self, **changes):
        return Settings(**{name.lower(): value for name, value in self.env.items()} | {"timing": TIMING} | changes)

    def path(self, subscription):
        return self.path_of("subscriptions", subscription)

    def receive(self, subscription, count):
        """Pull and ack until `count` messages have come."""
        request, messages = {"subscription": self.path(subscription), "max_messages": 1000}, []
        while len(messages) < count:
            try:
                received = self.subscriber.pull(request=request, retry=None, timeout=PATIENCE_SECONDS).received_messages
            except DeadlineExceeded:
                pytest.fail(f"only {len(messages)} of {count} messages came")
            if received:
                ack_ids = [each.ack_id for each in received]
                self.subscriber.acknowledge(subscription=request["subscription"], ack_ids=ack_ids)
                messages += [each.message for each in received]
        return messages


@pytest.fixture(scope="session")
def emulator_host():
    if find_emulator() is None:
        pytest.skip("Google's Pub/Sub emulator is not installed")
    with run_emulator() as host:
        yield host


@pytest.fixture
def pubsub():
    with PubSubDouble() as double, Project(double.host, double) as project:
        yield project


@pytest.fixture
def emulated_pubsub(emulator_host):
    with Project(emulator_host) as project:
        yield project


@pytest.fixture(params=["pubsub", pytest.param("emulated_pubsub", marks=pytest.mark.slow)], ids=["double", "emulator"])
def any_pubsub(request):
    return request.getfixturevalue(request.param)
