"""A TCP proxy on loopback that can lose its connections in silence."""

import socket
import time
from contextlib import suppress
from threading import Thread
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"


class Proxy:
    """Stands before the server that `url` names, on this machine. Its own `url` is the same with its port."""

    def __init__(self, url):
        self._target = urlsplit(url).port
        self._listener = socket.create_server((LOOPBACK, 0))
        self.url = url.replace(f":{self._target}/", f":{self._listener.getsockname()[1]}/")
        self.accepted = 0
        self.losing_new = False  # Whether new connections are lost too.
        self.pause = 0  # Seconds after each piece that it forwards, which makes a slow link.
        self._sockets, self._lost, self._trigger = [], set(), None
        Thread(target=self._accept, daemon=True).start()

    def lose_connections(self):
        """The present ones stay open at both ends, even if one end closes, and forward nothing."""
        self._lost.update(self._sockets)

    def lose_connections_at(self, data):
        """Once, in place of forwarding these bytes in either direction."""
        self._trigger = data

    def close(self):
        for one in (self._listener, *self._sockets):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
            one.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.accepted += 1
                self._sockets.append(client)
                if not self.losing_new:
                    self._link(client)

    def _link(self, client):
        try:
            self._sockets.append(server := socket.create_connection((LOOPBACK, self._target)))
        except ConnectionError:
            return client.close()
        for source, sink in ((client, server), (server, client)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            Thread(target=self._forward, args=[source, sink], daemon=True).start()

    def _forward(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                if (trigger := self._trigger) and trigger in data:
                    self._trigger = None
                    self.lose_connections()
                if source in self._lost:
                    return
                sink.sendall(data)
                time.sleep(self.pause)
        if source not in self._lost:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
