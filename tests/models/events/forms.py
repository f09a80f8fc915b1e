"""Ways to send one plain event. Each kind is a table, and a message takes one entry of each."""

import json
import re
from base64 import b64encode, urlsafe_b64encode
from datetime import UTC, datetime, timedelta, timezone

from cloudevents.core.bindings.http import to_binary_event, to_structured_event
from cloudevents.core.v1.event import CloudEvent

ENVELOPE = ("event_type", "event_id", "occurred_at", "aggregate_id", "aggregate_version", "timezone")
TOKYO = timezone(timedelta(hours=9))


def _words(name):
    return [word.lower() for word in re.findall("[A-Z]?[a-z0-9]+", name)]


NAMES = {
    "plain": lambda name: name,
    "camel": lambda name: _words(name)[0] + "".join(map(str.title, _words(name)[1:])),
    "pascal": lambda name: "".join(map(str.title, _words(name))),
    "kebab": lambda name: "-".join(_words(name)),
    "shouted": lambda name: "_".join(_words(name)).upper(),
}


def _microseconds(at):
    return (at - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1)


# For an instant with whole milliseconds, after 1973.
TIMES = {
    "plain": lambda at: at.isoformat(),
    "basic": lambda at: f"{at.astimezone(TOKYO):%Y%m%dT%H%M%S,%f%z}",
    "postgresql": lambda at: f"{at.astimezone(TOKYO):%Y-%m-%d %H:%M:%S.%f}+09",
    "bigquery": lambda at: f"{at:%Y-%m-%d %H:%M:%S.%f} UTC",
    "java": lambda at: f"{at.astimezone(TOKYO).isoformat()}[Asia/Tokyo]",
    "go": lambda at: f"{at.astimezone(TOKYO):%Y-%m-%d %H:%M:%S.%f}999 +0900 JST m=+0.000012501",
    "timestamp": lambda at: {"seconds": str(_microseconds(at) // 10**6), "nanos": at.microsecond * 1000},
    "mongodb": lambda at: {"$date": at.isoformat()},
    "mongodb canonical": lambda at: {"$date": {"$numberLong": str(_microseconds(at) // 1000)}},
    "seconds": lambda at: _microseconds(at) / 10**6,
    "milliseconds": lambda at: _microseconds(at) // 1000,
    "microseconds as text": lambda at: str(_microseconds(at)),
}


def _short(envelope):
    short = {"eventtype": "type", "eventid": "id", "occurredat": "time"}
    return {short.get(re.sub("[-_]", "", name.lower()), name): value for name, value in envelope.items()}


def _split_type(envelope):
    rest = _short(envelope)
    return rest.pop("type"), rest


def _cloudevent(envelope, fields):
    """Its own `time` is the sending's, and the event's goes in its data."""
    context = _short(envelope)
    inner = {name: value for name, value in envelope.items() if name not in list(envelope)[:2]}
    known = {"type": context["type"], "id": context["id"], "source": "/app", "datacontenttype": "application/json"}
    return CloudEvent(known, inner | fields)


def _binary(envelope, fields):
    message = to_binary_event(_cloudevent(envelope, fields))
    return json.loads(message.body), message.headers


def _in_attributes(envelope, fields):
    texts = {name: value for name, value in envelope.items() if isinstance(value, str) and value[0] != '"'}
    return {name: value for name, value in envelope.items() if name not in texts} | fields, texts


def _debezium(envelope, fields):
    data, attributes = _in_attributes(envelope, fields)
    return data, {name: json.dumps(value) for name, value in attributes.items()}


# From the envelope, whose first two fields are the type and the id, and the other fields, to data and attributes.
ENVELOPES = {
    "flat": lambda envelope, fields: (envelope | fields, {}),
    "short names": lambda envelope, fields: (_short(envelope) | fields, {}),
    "data": lambda envelope, fields: (_short(envelope) | {"data": fields}, {}),
    "payload as text": lambda envelope, fields: (envelope | {"Payload": json.dumps(fields)}, {}),
    "metadata": lambda envelope, fields: ({"metadata": envelope, "data": fields}, {}),
    "tag": lambda envelope, fields: ({_split_type(envelope)[0]: _split_type(envelope)[1] | fields}, {}),
    "kafka connect": lambda envelope, fields: ({"schema": {"type": "struct"}, "payload": envelope | fields}, {}),
    "attributes": _in_attributes,
    "debezium": _debezium,
    "structured cloudevent": lambda *parts: (json.loads(to_structured_event(_cloudevent(*parts)).body), {}),
    "binary cloudevent": _binary,
}


def _pubsub(data, attributes, encode=b64encode):
    return {"data": encode(json.dumps(data).encode()).decode(), "attributes": attributes, "messageId": "7"}


def _row(data, attributes):
    row = {"subscription_name": "s", "message_id": "7", "publish_time": "2024-03-01 09:00:00 UTC"}
    return row | {"data": json.dumps(data), "attributes": json.dumps(attributes)}


CARRIERS = {
    "none": lambda data, attributes: (data, attributes),
    "string": lambda data, attributes: (json.dumps(data), attributes),
    "push": lambda *sent: ({"message": _pubsub(*sent), "subscription": "s"}, {}),
    "pull": lambda *sent: ({"receivedMessages": [{"ackId": "a", "message": _pubsub(*sent, urlsafe_b64encode)}]}, {}),
    "bigquery row": lambda *sent: (_row(*sent), {}),
}


def sent_as(plain, names, times, envelope, carrier):
    """The data and attributes of a plain event, whose times are `datetime`s, in those four forms."""
    spell = NAMES[names]
    values = {name: TIMES[times](value) if isinstance(value, datetime) else value for name, value in plain.items()}
    values["event_type"] = spell(values["event_type"])
    outer = {spell(name): values.pop(name) for name in ENVELOPE if name in values}
    data, attributes = CARRIERS[carrier](*ENVELOPES[envelope](outer, {spell(name): values[name] for name in values}))
    return json.dumps(data).encode(), attributes
