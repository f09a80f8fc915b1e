"""Real Google credentials whose token endpoint is on loopback and refuses them."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import requests
from google.auth.transport.requests import Request
from google.oauth2.credentials import Credentials


def credentials_at(address):
    """Returns them, and the transport that refreshes them, which uses no proxy."""
    session = requests.Session()
    session.trust_env = False
    client = {"client_id": "id", "client_secret": "SECRET", "token_uri": f"http://{address}/token"}
    return Credentials(None, refresh_token="SECRET", **client), Request(session)


@contextmanager
def token_endpoint(error):
    """Yields the address of a server that answers every request with this OAuth error code."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(400)
            self.end_headers()
            self.wfile.write(json.dumps({"error": error, "error_description": "It has been revoked."}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()
