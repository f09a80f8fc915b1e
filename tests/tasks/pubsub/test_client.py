"""The endpoint, and credentials that cannot be refreshed. gRPC sends credentials only on a channel that is secure."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import pytest
import trustme
from google.auth.transport.grpc import AuthMetadataPlugin
from google.oauth2.credentials import Credentials

from tasks.db.errors import Outage, Problem
from tasks.pubsub import client
from tasks.pubsub.admin import set_up
from tasks.pubsub.publishing import send
from tasks.pubsub.subscription import Subscription
from tests.doubles.google_tokens import credentials_at, token_endpoint
from tests.doubles.pubsub_fixtures import Project
from workers.settings import Settings, load_settings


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


def test_the_endpoint_is_called_with_tls_and_credentials(monkeypatch):
    authority, calls, secure_channel = trustme.CA(), [], grpc.secure_channel

    class Recorder(grpc.GenericRpcHandler):
        def service(self, call):
            calls.append((call.method.rpartition("/")[2], dict(call.invocation_metadata)["authorization"]))
            return grpc.unary_unary_rpc_method_handler(lambda *_: b"")

    def only_to_the_server(target, credentials, options=(), **named):
        assert target == host
        return secure_channel(target, credentials, [*options, ("grpc.enable_http_proxy", 0)], **named)

    own, server = authority.issue_cert("127.0.0.1"), grpc.server(ThreadPoolExecutor(1), [Recorder()])
    tls = grpc.ssl_server_credentials([(own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes())])
    host = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', tls)}"
    server.start()
    trusting = partial(grpc.composite_channel_credentials, grpc.ssl_channel_credentials(authority.cert_pem.bytes()))
    monkeypatch.setattr(grpc, "compute_engine_channel_credentials", trusting)  # Google's, which has the public roots.
    monkeypatch.setattr(grpc, "secure_channel", only_to_the_server)
    monkeypatch.setattr("google.auth.default", lambda *_, **__: (Credentials("a token"), None))
    with client.PubSub(Settings(pubsub_project_id="p", pubsub_endpoint=host)) as pubsub:
        pull(pubsub)
        send(pubsub, pubsub.topic, [{"data": b"x"}])
    server.stop(None)
    assert calls == [("Pull", "Bearer a token"), ("Publish", "Bearer a token")]


def test_the_endpoint_gets_its_port_and_cannot_be_plain_http(monkeypatch):
    for given in ("eu.example", "eu.example:443", "https://eu.example/"):
        assert Settings(pubsub_endpoint=given).pubsub_endpoint == "eu.example:443"
    monkeypatch.setenv("PUBSUB_ENDPOINT", "http://eu.example")
    with pytest.raises(Problem, match="PUBSUB_ENDPOINT: give a host that serves TLS"):
        load_settings(local_stack=False)
