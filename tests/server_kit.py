"""A small HTTP server on loopback, for standing in for the hub or a store."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_any(self):
        self.close_connection = True
        self.server.requests.append(f"{self.command} {self.path}")
        with suppress(ConnectionError):
            self.server.answer(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def reply(self, status, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers) | {"Connection": "close"}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def stall(self):
        """Give no answer for as long as the server runs."""
        self.server.has_stalled.set()
        self.server.is_closing.wait()

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(answer):
    """`answer` is given each Request. If it does not reply, the connection is dropped."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        server.url, server.answer, server.requests = f"http://127.0.0.1:{server.server_port}", answer, []
        server.has_stalled, server.is_closing = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.is_closing.set()
            server.shutdown()
