"""The production WSGI server."""

import ipaddress
import json
import logging
import socket
import time
from collections.abc import Callable
from typing import Any, cast

from waitress.channel import HTTPChannel
from waitress.server import create_server
from waitress.task import ErrorTask

from boxaudit_core import protocol
from boxaudit_core.errors import ServiceError
from boxaudit_core.records import Backend
from boxaudit_service.access import Access
from boxaudit_service.app import create_app

# Threads that no queued request can take: they answer health checks and refusals.
SPARE_THREADS = 6
MAX_CONNECTIONS, DRAIN_SECONDS = 800, 120


def listen(host: str, port: int, access: Access) -> socket.socket:
    """Takes the port at once, so that a taken one is known before a model is loaded."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or access.keys or access.any_host):
            raise ServiceError(
                f"Anyone who can reach {host} could use the service. Set BOXAUDIT_API_KEY, or give --no-auth."
            )
        return socket.create_server(address, family=family)
    except (OSError, OverflowError) as error:
        raise ServiceError(f"Cannot listen on {host}:{port}: {error}.") from error


def run(
    backend: Backend, access: Access, listener: socket.socket, queue: int, batch_queue: int, stopped: Callable[[], bool]
) -> None:
    """Serves until `stopped` says so, and then finishes every request of which it has a byte."""
    channels: dict[int, Any] = {}
    server: Any = create_server(
        create_app(backend, access, queue, batch_queue),
        channels,
        sockets=[listener],
        threads=queue + batch_queue + SPARE_THREADS,
        connection_limit=MAX_CONNECTIONS,
        max_request_body_size=protocol.MAX_BODY_BYTES,
        recv_bytes=2**18,
        ident="boxaudit",
    )
    server.channel_class = _Channel
    # It warns whenever a refusal waits for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)

    def turn() -> None:
        server.asyncore.loop(timeout=0.2, map=channels, use_poll=True, count=1)

    while not stopped():
        turn()
    server.del_channel()
    listener.close()
    deadline = time.monotonic() + DRAIN_SECONDS
    while server.active_channels and time.monotonic() < deadline:
        turn()
        for channel in server.active_channels.values():
            if not (channel.requests or channel.request):
                channel.close_when_flushed = True


class _ProblemTask(ErrorTask):
    """What waitress refuses by itself, before it has read a body, is a problem document too."""

    def execute(self) -> None:
        error = cast(Any, self.request).error
        detail = (
            f"The body is over the limit of {protocol.MAX_BODY_BYTES // 2**20} MiB."
            if error.code == 413
            else error.body
        )
        body = json.dumps(protocol.problem(error.code, detail)).encode()
        self.status = f"{error.code} {error.reason}"
        self.response_headers = [("Content-Type", "application/problem+json"), ("Connection", "close")]
        self.close_on_finish, self.content_length = True, len(body)
        self.write(body)


class _Channel(HTTPChannel):
    error_task_class = _ProblemTask
