"""Receives CVAT's signed webhook events, answers them at once, and checks their jobs one at a time."""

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
# A longer Content-Length is refused unread, since int() raises on a very long number.
_MAX_LENGTH_DIGITS = 9


class WebhookListener(ThreadingHTTPServer):
    def __init__(self, address: str) -> None:
        self.secret = os.environ.get("CVAT_WEBHOOK_SECRET", "").strip().encode()
        if not self.secret:
            raise BoxauditError("Set CVAT_WEBHOOK_SECRET to the secret that you give the webhook in CVAT.")
        self._queue = queue.SimpleQueue[int]()
        self._queued_ids: set[int] = set()
        host, _, port = address.rpartition(":")
        try:
            super().__init__((host or "127.0.0.1", int(port)), _Handler)
        except (OSError, OverflowError, ValueError) as error:
            raise BoxauditError(f"Cannot listen on {address}, which should be PORT or HOST:PORT: {error}.") from error

    def enqueue(self, job_id: int) -> None:
        if job_id not in self._queued_ids:
            self._queued_ids.add(job_id)
            self._queue.put(job_id)

    def serve(self, check_job: Callable[[int], None], initial_job_ids: Iterable[int], progress: Progress) -> None:
        """Check the initial jobs, and then the job of each event, until interrupted."""
        for job_id in initial_job_ids:
            self.enqueue(job_id)
        threading.Thread(target=self.serve_forever, daemon=True).start()
        progress.say("Listening for update:job on http://{}:{}".format(*self.server_address))
        while True:
            job_id = self._queue.get()
            # An event that arrives during the check queues the job again.
            self._queued_ids.discard(job_id)
            try:
                check_job(job_id)
            except ServiceError as error:
                progress.say(f"Job {job_id} was not checked: {error}")


class _Handler(BaseHTTPRequestHandler):
    server: WebhookListener
    timeout = 10  # seconds

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and len(length) <= _MAX_LENGTH_DIGITS and int(length) <= MAX_BODY_BYTES):
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            return
        body = self.rfile.read(int(length))
        if not self._has_valid_signature(body):
            self.send_error(HTTPStatus.UNAUTHORIZED)
            return
        # Any other event, such as CVAT's ping, is acknowledged and ignored.
        with suppress(ValueError):
            match json.loads(body):
                case {"event": "update:job", "job": {"id": int(job_id)}}:
                    self.server.enqueue(job_id)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def _has_valid_signature(self, body: bytes) -> bool:
        signature = self.headers.get("X-Signature-256", "")
        expected = "sha256=" + hmac.digest(self.server.secret, body, "sha256").hex()
        return hmac.compare_digest(signature.encode(), expected.encode())

    def log_message(self, *_: Any) -> None:
        """Log nothing, since anyone who can reach the port chooses a request's text."""
