"""How gRPC reports credentials that cannot be refreshed. It sends credentials only on a channel that is secure."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.auth.transport.grpc import AuthMetadataPlugin

from tasks.db.errors import Outage, Problem
from tasks.pubsub import client
from tasks.pubsub.admin import set_up
from tasks.pubsub.subscription import Subscription
from tests.doubles.google_tokens import credentials_at, token_endpoint
from tests.doubles.pubsub_fixtures import Project


@pytest.fixture
def connect(monkeypatch):
    server = grpc.server(ThreadPoolExecutor(1))
    host = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', grpc.local_server_credentials())}"
    server.start()

    def connect(token_address):
        token = grpc.metadata_call_credentials(AuthMetadataPlugin(*credentials_at(token_address)))
        credentials = grpc.composite_channel_credentials(grpc.local_channel_credentials(), token)
        channel = grpc.secure_channel(host, credentials, [("grpc.enable_http_proxy", 0)])
        monkeypatch.setattr(client, "_open_channel", lambda _: channel)
        return Project(host)

    yield connect
    server.stop(None)


def pull(pubsub):
    Subscription(pubsub, pubsub.subscriptions[0]).pull()


@pytest.mark.parametrize(("code", "call"), [("invalid_grant", pull), ("disabled_client", set_up)])
def test_revoked_credentials_are_not_an_outage(connect, code, call, caplog):
    with token_endpoint(code) as address, connect(address) as pubsub, pytest.raises(Problem) as raised:
        call(pubsub)
    assert not isinstance(raised.value, Outage)
    assert f"Google does not accept the credentials ({code}: It has been revoked.)" in str(raised.value)
    assert "SECRET" not in str(raised.value) and "Traceback" not in caplog.text


def test_a_token_endpoint_that_cannot_be_reached_is_an_outage(connect, nobody):
    with connect(nobody) as pubsub, pytest.raises(Outage, match="Connection refused"):
        pull(pubsub)
