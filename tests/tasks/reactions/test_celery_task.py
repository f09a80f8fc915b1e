"""`CeleryTask`, against real brokers."""

import base64
import json
import ssl
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import redis
import trustme
from celery import Celery
from kombu.exceptions import OperationalError

from models import CeleryTask, Delivery, Refused
from tasks.db.errors import Problem
from tests.careless import welcome
from tests.doubles import amqp
from tests.events import studied
from tests.site import until
from tests.tasks.reactions.test_senders import DELIVERY, send, sending_by
from workers import senders
from workers.fleet.broker import connection_config
from workers.local.stack.ports import free_port
from workers.local.stack.programs import redis_program
from workers.settings import Settings


@pytest.fixture
def broker(redis_server):
    with redis.Redis.from_url(redis_server.url) as client:
        client.flushall()
        yield client


def start_redis(site, config, *options):
    (file := site.folder / "server.conf").write_text(f"bind 127.0.0.1\ndir {site.folder}\n{config}\n")
    server = site.start("redis", str(redis_program()), str(file), *options)
    until(lambda: not server.running or any(sign in server.log.read_text() for sign in ("Ready to", "+monitor")))
    assert server.running, server.log.read_text()


def test_the_body_is_the_tasks_arguments_and_text_stays_text(redis_server, broker):
    send(sender := CeleryTask("app.greet", "mail", redis_server.url))
    task = json.loads(broker.rpop("mail"))
    assert (task["headers"]["task"], task["headers"]["id"]) == ("app.greet", "msg_1")
    assert json.loads(base64.b64decode(task["body"]))[1] == DELIVERY.body
    for body in ([1], {"note": {"__type__": "bytes", "__value__": "x"}}):
        with pytest.raises(Refused):
            send(sender, delivery=Delivery("msg_2", "user:ann", "odd", body))


def test_what_the_apps_logs_and_flower_show_has_no_value_if_the_table_has_personal_columns(redis_server, broker):
    task = CeleryTask("app.greet", broker=redis_server.url)
    post = senders.sender(Settings(), replace(welcome, send=task), **vars(task))
    post(Delivery("msg_1", "user:ann", "welcome", {"to": "ann@example.com"}))
    assert json.loads(broker.rpop("celery"))["headers"]["kwargsrepr"] == "{'to': '(personal)'}"


def test_it_has_the_apps_transport_options_and_ignores_our_own_broker(redis_server, broker, monkeypatch, nobody):
    for name in ("CELERY_BROKER_URL", "CELERY_BROKER_WRITE_URL"):
        monkeypatch.setenv(name, f"redis://{nobody}")
    send(CeleryTask("app.greet", broker=redis_server.url, transport_options={"global_keyprefix": "app:"}))
    assert (broker.llen("app:celery"), broker.keys("[^a]*")) == (1, [])


def test_after_a_failure_the_next_of_several_brokers_is_tried(redis_server, broker, nobody):
    post = sending_by(CeleryTask("app.greet", broker=f"redis://{nobody};{redis_server.url}"))
    with pytest.raises(Problem, match="Connection refused"):
        post(DELIVERY)
    post(DELIVERY)
    assert broker.llen("celery") == 1


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:hidden@{nobody}", "not available: Connection refused"),
        ("amqp://me:hidden@{nobody}", "not available: Connection refused"),
        ("redis://:hidden@127.0.0.1:{port}", "not available: AuthenticationError"),
        ("sentinel://:hidden@{nobody}/0", "master=NAME"),
        ("hidden://{nobody}", "cannot be read"),
        ("redis://:hidden/@{nobody}", "cannot be read"),
        ("/hidden", "cannot be read"),
    ],
)
def test_a_task_that_cannot_be_sent_names_the_cause_and_no_secret(redis_server, nobody, caplog, url, cause):
    caplog.set_level("DEBUG")
    with pytest.raises(Problem, match=cause) as raised:
        send(CeleryTask("app.greet", broker=url.format(nobody=nobody, port=redis_server.port)))
    assert "hidden" not in f"{raised.value} {caplog.text}"


@pytest.mark.slow
@pytest.mark.parametrize("in_celerys_form", [False, True])
def test_it_finds_the_primary_through_sentinel(site, redis_server, broker, nobody, in_celerys_form):
    watch = f"monitor main 127.0.0.1 {redis_server.port} 1", f"auth-pass main {redis_server.password}"
    start_redis(site, f"port {(port := free_port())}\n" + "\n".join(f"sentinel {one}" for one in watch), "--sentinel")
    start = f"sentinel://:{redis_server.password}@"
    if in_celerys_form:
        url, options = f"{start}{nobody}/0;{start}127.0.0.1:{port}/0", {"master_name": "main"}
    else:
        url, options = f"{start}{nobody},127.0.0.1:{port}/0?master=main", {}
    send(CeleryTask("app.greet", "mail", url, transport_options=options))
    assert broker.llen("mail") == 1


@pytest.fixture
def certificate(site):
    """For 127.0.0.1 alone. Gives its file, and that of its authority."""
    authority, files = trustme.CA(), (site.folder / "server.pem", site.folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files[0])
    authority.cert_pem.write_to_path(files[1])
    return files


@pytest.mark.slow
def test_the_certificate_and_host_name_of_redis_are_verified_as_for_our_own_broker(site, certificate):
    own, authority = certificate
    tls = f"tls-port {(port := free_port())}\ntls-cert-file {own}\ntls-key-file {own}\ntls-auth-clients no"
    start_redis(site, f"port 0\n{tls}")
    for address, cause in (
        (f"127.0.0.1:{port}/0", "unable to get local issuer"),
        (f"localhost:{port}/0?ssl_ca_certs={authority}", "Hostname mismatch"),
    ):
        with pytest.raises(Problem, match=f"certificate is not accepted: {cause}"):
            send(CeleryTask("app.greet", broker=f"rediss://{address}"))
        ours = Celery(set_as_current=False, changes=connection_config(Settings(redis_url=f"rediss://{address}")))
        with pytest.raises(OperationalError, match=cause):
            ours.send_task("ours", ignore_result=True)
    send(CeleryTask("app.greet", broker=(url := f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={authority}")))
    with redis.Redis.from_url(url) as client:
        assert client.llen("celery") == 1


def test_the_certificate_and_host_name_of_an_amqp_broker_are_verified(certificate, receiver):
    """The handshake comes before any AMQP, so any server with TLS will do."""
    own, authority = certificate
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(own)
    greetings, accept = [], receiver.get_request

    def greet():
        with context.wrap_socket(accept()[0], server_side=True) as connection:
            greetings.append(connection.recv(4))
        raise OSError

    receiver.get_request, port = greet, receiver.server_port
    for address, cause in (
        (f"127.0.0.1:{port}", "unable to get local issuer"),
        (f"localhost:{port}?ssl_ca_certs={authority}", "Hostname mismatch"),
        (f"127.0.0.1:{port}?ssl_ca_certs={authority}", "not available"),
    ):
        with pytest.raises(Problem, match=cause):
            send(CeleryTask("app.greet", broker=f"amqps://{address}"))
    assert greetings == [b"AMQP"]


@pytest.mark.parametrize(("answer", "cause"), [(amqp.ACK, None), (amqp.NACK, "MessageNacked"), (None, "TimeoutError")])
def test_a_task_is_sent_only_once_an_amqp_broker_confirms_it(receiver, answer, cause):
    receiver.RequestHandlerClass, receiver.answer = amqp.Handler, answer
    sender = CeleryTask("app.greet", broker=f"amqp://127.0.0.1:{receiver.server_port}")
    with pytest.raises(Problem, match=cause) if cause else nullcontext():
        sending_by(sender, time_limit=60 if answer else 0.2)(DELIVERY)
    assert receiver.taken == [True] or answer is None


@pytest.mark.slow
def test_a_plain_celery_app_on_our_redis_runs_the_tasks_that_a_real_worker_sends(site, broker):
    (module := site.folder / "greeting.py").write_text(
        "from models import *\n"
        "task = CeleryTask('app.greet', 'mail', Setting('APP_BROKER_URL'))\n"
        "greeting = Notify('greeting', UserStreak, lambda row: [Message('hi', {'user_id': row.user_id})], task)\n"
    )
    site.load(module, HISTORY_AFTER_DAYS=36_500, APP_BROKER_URL=site.variables["REDIS_URL"])
    site.append([studied("ann"), studied("bo")])
    site.project()
    site.worker("greeting", concurrency=1)
    until(lambda: site.cli("resume", "greeting") and broker.llen("mail") == 2)
    (site.folder / "team.py").write_text(
        "from celery import Celery\n"
        f"app = Celery(broker={site.variables['REDIS_URL']!r})\n"
        "@app.task(name='app.greet')\n"
        "def greet(user_id): print('greeted ' + user_id)\n"
    )
    celery = sys.executable, "-m", "celery", "--workdir", str(site.folder), "-A", "team"
    team = site.start("team", *celery, "worker", "-Q", "mail", "-P", "solo", "--without-mingle")
    until(lambda: all(f"greeted {user}" in team.log.read_text() for user in ("ann", "bo")))
