"""A receiver of webhooks on loopback, which checks signatures with the scheme's own library."""

from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from standardwebhooks import Webhook, WebhookVerificationError

SECRET = "whsec_dGhlIHNlY3JldCBvZiB0aGUgdGVzdHMgYWxvbmU="


class Receiver(ThreadingHTTPServer):
    """`answer` takes a body, and gives a status, a status and headers, or the bytes of a reply that never ends.

    A request that is not signed with `secret` gets 400. `taken` has what was answered with 2xx.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook?key=hidden"
        self.answer, self.attempts, self.taken = lambda body: 204, [], []
        self.secret, self.last_request = SECRET, None
        Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    @property
    def bodies(self):
        return [body for _, body in self.taken]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        data, self.server.last_request = self.rfile.read(int(self.headers["content-length"])), self
        try:
            body = Webhook(self.server.secret).verify(data, dict(self.headers))
        except WebhookVerificationError:
            body, answer = None, lambda _: 400
        else:
            answer = self.server.answer
        self.server.attempts.append(attempt := (self.headers["webhook-id"], body))
        if isinstance(answer := answer(body), bytes):
            self.wfile.write(answer)
            return
        status, headers = answer if isinstance(answer, tuple) else (answer, {})
        if status < 300:
            self.server.taken.append(attempt)
        self.send_response(status)
        for name, value in (headers | {"content-length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass
