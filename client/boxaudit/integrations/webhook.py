"""Takes CVAT's signed events, answers at once, and works through their jobs one at a time."""

import hmac
import json
import os
import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.runtime.progress import Progress

MAX_BODY_BYTES = 2**20


class Listener(ThreadingHTTPServer):
    def __init__(self, address: str) -> None:
        self.secret = os.environ.get("CVAT_WEBHOOK_SECRET", "").strip().encode()
        if not self.secret:
            raise BoxauditError("Set CVAT_WEBHOOK_SECRET to the secret that you give the webhook in CVAT.")
        self._jobs, self._waiting = queue.SimpleQueue[int](), set[int]()
        host, _, port = address.rpartition(":")
        try:
            super().__init__((host or "127.0.0.1", int(port)), _Handler)
        except (OSError, OverflowError, ValueError) as error:
            raise BoxauditError(f"Cannot listen on {address}, which should be PORT or HOST:PORT: {error}.") from error

    def add(self, job: int) -> None:
        if job not in self._waiting:
            self._waiting.add(job)
            self._jobs.put(job)

    def serve(self, work: Callable[[int], None], first: Iterable[int], shown: Progress) -> None:
        """Until interrupted."""
        for job in first:
            self.add(job)
        threading.Thread(target=self.serve_forever, daemon=True).start()
        shown.say("Listening for update:job on http://{}:{}".format(*self.server_address))
        while True:
            self._waiting.discard(job := self._jobs.get())
            try:
                work(job)
            except ServiceError as error:
                shown.say(f"Job {job} was not checked: {error}")


class _Handler(BaseHTTPRequestHandler):
    server: Listener
    timeout = 10

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) < 10 and int(length) <= MAX_BODY_BYTES):
            return self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        body, given = self.rfile.read(int(length)), self.headers.get("X-Signature-256", "").encode()
        if not hmac.compare_digest(given, f"sha256={hmac.digest(self.server.secret, body, 'sha256').hex()}".encode()):
            return self.send_error(HTTPStatus.UNAUTHORIZED)
        with suppress(ValueError):
            match json.loads(body):
                case {"event": "update:job", "job": {"id": int(job)}}:
                    self.server.add(job)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        """A request's text has no place in the log."""
