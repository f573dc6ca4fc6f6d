"""A web server and a mail server on loopback, which keep what they are sent."""

import email
import email.policy
import json
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((self.path, body))
        if self.path == "/stuck":
            self.server.closing.wait()
        is_refused = self.path == "/flaky" and [path for path, _ in self.server.received].count("/flaky") == 1
        self.send_response(500 if is_refused else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        recipients = []
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            verb = line[:4].upper()
            if verb == b"RCPT":
                recipients.append(line.decode().partition("<")[2].partition(">")[0])
            elif verb == b"DATA":
                self.wfile.write(b"354 go on\r\n")
                content = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.received.append((recipients, email.message_from_bytes(content, policy=email.policy.SMTP)))
            self.wfile.write(b"221 bye\r\n" if verb == b"QUIT" else b"250 ok\r\n")


@contextmanager
def _serving(server):
    server.received, server.closing, server.daemon_threads = [], threading.Event(), True
    server.place = f"127.0.0.1:{server.server_address[1]}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def web_server():
    """`/stuck` never answers, and `/flaky` refuses its first request."""
    return _serving(ThreadingHTTPServer(("127.0.0.1", 0), _Webhook))


def mail_server():
    return _serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Smtp))
