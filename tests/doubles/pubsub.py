"""A Pub/Sub server for the real client to talk to: ack deadlines, ordering, seek, Google's limits, and faults.

In a test, `with PubSubDouble() as double:` and set PUBSUB_EMULATOR_HOST to `double.host`.
As a process, `python -m tests.doubles.pubsub` prints its host; SIGUSR1 starts an outage and SIGUSR2 ends it.
"""

import argparse
import itertools
import random
import signal
import threading
import time
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
from google import pubsub_v1 as types
from google.protobuf.empty_pb2 import Empty

from tests.doubles.pubsub_backlog import Backlog
from workers.local.stack.ports import free_port

MAX_PUBLISH_MESSAGES, MAX_PUBLISH_BYTES, MAX_ACK_BYTES = 1000, 10_000_000, 512 * 1024
MAX_ATTRIBUTES, MAX_NAME_BYTES, MAX_VALUE_BYTES = 100, 256, 1024
_TICK_SECONDS = 0.05


class Refusal(Exception):
    """A gRPC status code and its details."""


class PubSubDouble:
    def __init__(self, port=0, *, ack_deadline=None, lose_acks=0.0, idle_seconds=30.0, seed=0, latency=0.0, most=1000):
        self.port = port or free_port()  # With port 0, another socket could get the port during an outage.
        self.ack_deadline = ack_deadline  # Seconds; replaces every deadline that a client asks for.
        self.lose_acks = lose_acks  # The share of ack requests that succeed without effect, so messages repeat.
        self.idle_seconds = idle_seconds  # How long a pull waits for messages.
        self.empty_unless_waiting = False  # Pub/Sub may answer `return_immediately` with nothing, despite a backlog.
        self.latency = latency  # The mean seconds that a subscriber's call takes.
        self.most = most  # Messages in a pull.
        self.frozen = False  # While set, calls get no answer.
        self.calls = Counter()
        self.topics = {}
        self.subscriptions = {}  # Path -> Backlog
        self._faults = defaultdict(deque)
        self._random = random.Random(seed)
        self._changed = threading.Condition()
        self._message_ids = itertools.count(1)
        self._expired_at = defaultdict(float)
        self._server = None

    @property
    def host(self):
        return f"127.0.0.1:{self.port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Listen; after `stop`, on the same port and with the same messages."""
        if self._server is None:
            options = [("grpc.max_receive_message_length", -1)]
            self._server = grpc.server(ThreadPoolExecutor(128), self._handlers(), options=options)
            self._server.add_insecure_port(self.host)
            self._server.start()

    def stop(self):
        """An outage: connections drop and new ones are refused."""
        if self._server is not None:
            self._server.stop(grace=None).wait()
            self._server = None

    def fail(self, method, code, times=1):
        """Answer the next calls of a method, such as "Pull", with a grpc.StatusCode. `times=0` takes it back."""
        self._faults[method] = deque([code] * times)

    def unacked(self, subscription):
        with self._changed:
            return self.subscriptions[subscription].unacked

    def _handlers(self):
        services = {
            "Publisher": {
                "CreateTopic": (types.Topic, self._create_topic),
                "GetTopic": (types.GetTopicRequest, lambda request, _: _find(self.topics, request.topic)),
                "Publish": (types.PublishRequest, self._publish),
            },
            "Subscriber": {
                "CreateSubscription": (types.Subscription, self._create_subscription),
                "GetSubscription": (types.GetSubscriptionRequest, lambda request, _: self._backlog(request).config),
                "DeleteSubscription": (types.DeleteSubscriptionRequest, self._delete_subscription),
                "Pull": (types.PullRequest, self._pull),
                "Acknowledge": (types.AcknowledgeRequest, self._acknowledge),
                "ModifyAckDeadline": (types.ModifyAckDeadlineRequest, self._modify_ack_deadline),
                "Seek": (types.SeekRequest, self._seek),
            },
        }
        return [
            grpc.method_handlers_generic_handler(
                f"google.pubsub.v1.{service}",
                {
                    name: grpc.unary_unary_rpc_method_handler(partial(self._serve, name, work), kind.pb().FromString)
                    for name, (kind, work) in methods.items()
                },
            )
            for service, methods in services.items()
        ]

    def _serve(self, method, work, request, context):
        delay = self.latency / 2 * (method != "Publish")
        time.sleep(delay)
        try:
            with self._changed:
                self.calls[method] += 1
                while self.frozen and context.is_active():
                    self._changed.wait(_TICK_SECONDS)
                if self._faults[method]:
                    raise Refusal(self._faults[method].popleft(), "a fault that the test asked for")
                response = work(request, context)
        except Refusal as refusal:
            context.abort(*refusal.args)
        time.sleep(delay and self._random.uniform(0, 2 * delay))
        return response if isinstance(response, bytes) else response.SerializeToString()

    def _backlog(self, request):
        return _find(self.subscriptions, request.subscription)

    def _create_topic(self, topic, _):
        _add(self.topics, topic.name, topic)
        return topic

    def _create_subscription(self, config, _):
        topic = _find(self.topics, config.topic)
        config.ack_deadline_seconds = config.ack_deadline_seconds or 10
        config.message_retention_duration.seconds = config.message_retention_duration.seconds or 7 * 86400
        config.topic_message_retention_duration.CopyFrom(topic.message_retention_duration)
        if not config.HasField("expiration_policy"):
            config.expiration_policy.ttl.seconds = 31 * 86400
        _add(self.subscriptions, config.name, Backlog(config))
        return config

    def _delete_subscription(self, request, _):
        del self.subscriptions[self._backlog(request).config.name]
        return Empty()

    def _publish(self, request, _):
        _find(self.topics, request.topic)
        _check_publish(request)
        now, ids, serialized = time.time_ns(), [], []
        seconds, nanos = divmod(now, 10**9)
        for message in request.messages:
            message.message_id = str(next(self._message_ids))
            message.publish_time.seconds, message.publish_time.nanos = seconds, nanos
            ids.append(message.message_id)
            serialized.append(message.SerializeToString())
        for backlog in self.subscriptions.values():
            if backlog.config.topic == request.topic:
                backlog.add(serialized, request.messages[0].ordering_key, now / 1e9)
        self._changed.notify_all()
        return types.PublishResponse.pb()(message_ids=ids)

    def _pull(self, request, context):
        give_up = time.monotonic() + (0 if request.return_immediately else self.idle_seconds)
        while context.is_active():
            backlog, now = self._backlog(request), time.monotonic()
            if now - self._expired_at[request.subscription] > _TICK_SECONDS:
                self._expired_at[request.subscription] = now
                backlog.expire(now)
            deadline = now + (self.ack_deadline or backlog.config.ack_deadline_seconds)
            is_empty = self.frozen or (request.return_immediately and self.empty_unless_waiting)
            taken = [] if is_empty else backlog.take(min(request.max_messages, self.most), deadline)
            if taken or now >= give_up:
                return b"".join([_received(index, backlog.messages[index]) for index in taken])
            self._changed.wait(_TICK_SECONDS)
        return b""

    def _acknowledge(self, request, _):
        _require(request.ack_ids and request.ByteSize() <= MAX_ACK_BYTES, "no ack ids, or too many")
        if self._random.random() >= self.lose_acks:
            self._backlog(request).acknowledge(map(int, request.ack_ids))
            self._changed.notify_all()
        return Empty()

    def _modify_ack_deadline(self, request, _):
        _require(request.ack_ids and request.ByteSize() <= MAX_ACK_BYTES, "no ack ids, or too many")
        backlog, seconds = self._backlog(request), request.ack_deadline_seconds
        if not seconds:
            backlog.nacked += len(request.ack_ids)
        backlog.extend(map(int, request.ack_ids), time.monotonic() + (seconds and (self.ack_deadline or seconds)))
        return Empty()

    def _seek(self, request, _):
        self._backlog(request).seek(request.time.ToNanoseconds() / 1e9)
        return types.SeekResponse.pb()()


def _received(index, message):
    """One element of a PullResponse, written around the stored bytes so that no message is serialized twice."""
    ack_id = b"%d" % index
    head = b"\x0a%c%b\x12%b" % (len(ack_id), ack_id, _varint(len(message)))
    return b"\x0a%b%b%b" % (_varint(len(head) + len(message)), head, message)


def _varint(number):
    return b"%c" % number if number < 128 else b"%c%b" % (number & 127 | 128, _varint(number >> 7))


def _check_publish(request):
    _require(0 < len(request.messages) <= MAX_PUBLISH_MESSAGES, "a request holds 1 to 1000 messages")
    _require(request.ByteSize() <= MAX_PUBLISH_BYTES, "request payload size exceeds the limit")
    keys = {message.ordering_key for message in request.messages}
    _require(len(keys) == 1, "all messages of a request must have the same ordering key")
    _require(len(keys.pop().encode()) <= MAX_VALUE_BYTES, "the ordering key is too long")
    for message in request.messages:
        attributes = message.attributes
        _require(attributes or message.data, "a message needs data or an attribute")
        _require(len(attributes) <= MAX_ATTRIBUTES, "too many attributes")
        for name in attributes:
            _require(0 < len(name.encode()) <= MAX_NAME_BYTES and not name.startswith("goog"), "bad attribute name")
            _require(len(attributes[name].encode()) <= MAX_VALUE_BYTES, "an attribute value is too long")


def _require(condition, details):
    if not condition:
        raise Refusal(grpc.StatusCode.INVALID_ARGUMENT, details)


def _find(resources, path):
    if path not in resources:
        raise Refusal(grpc.StatusCode.NOT_FOUND, f"Resource not found (resource={path})")
    return resources[path]


def _add(resources, path, resource):
    if path in resources:
        raise Refusal(grpc.StatusCode.ALREADY_EXISTS, f"Resource already exists (resource={path})")
    resources[path] = resource


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--ack-deadline", type=float, help="seconds; replaces every deadline that a client asks for")
    parser.add_argument("--lose-acks", type=float, default=0.0, help="the share of ack requests that have no effect")
    parser.add_argument("--latency", type=float, default=0.0, help="the mean seconds that a subscriber's call takes")
    parser.add_argument("--most", type=int, default=1000, help="the most messages of a pull")
    parser.add_argument("--seed", type=int, default=0)
    signals = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    with PubSubDouble(**vars(parser.parse_args())) as double:
        print(double.host, flush=True)
        actions = {signal.SIGUSR1: double.stop, signal.SIGUSR2: double.start}
        while action := actions.get(signal.sigwait(signals)):
            action()


if __name__ == "__main__":
    main()
