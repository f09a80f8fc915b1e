"""Just enough of an AMQP broker to take one message, since the tests cannot count on RabbitMQ."""

import struct
from socketserver import StreamRequestHandler

from amqp import spec
from amqp.serialization import dumps

ACK, NACK = (spec.Basic.Ack, "Lb", [1, False]), (spec.Basic.Nack, "Lbb", [1, False, False])
_REPLIES = {
    spec.Connection.StartOk: (spec.Connection.Tune, "BlB", [10, 131_072, 0]),
    spec.Connection.Open: (spec.Connection.OpenOk, "s", [""]),
    spec.Channel.Open: (spec.Channel.OpenOk, "S", [""]),
    spec.Confirm.Select: (spec.Confirm.SelectOk, "", []),
}


class Handler(StreamRequestHandler):
    """The server's `answer` is its reply to a message, or None for silence. `taken` gets whether that was mandatory."""

    def handle(self):
        self.rfile.read(8)
        self._send(0, spec.Connection.Start, "ooFSS", [0, 9, {}, "PLAIN", "en_US"])
        while head := self.rfile.read(7):
            kind, channel, size = struct.unpack(">BHI", head)
            payload = self.rfile.read(size + 1)[:-1]
            method = struct.unpack(">HH", payload[:4]) if kind == 1 else None
            if method == spec.Basic.Publish:
                self.server.taken.append(bool(payload[-1] & 1))
            if reply := self.server.answer if kind == 3 else _REPLIES.get(method):
                self._send(channel, *reply)
                if kind == 3:
                    return

    def _send(self, channel, method, types, values):
        payload = struct.pack(">HH", *method) + dumps(types, values)
        self.wfile.write(struct.pack(">BHI", 1, channel, len(payload)) + payload + b"\xce")
