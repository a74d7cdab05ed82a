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
MAX_CONNECTIONS = 800
# How long requests in flight get to finish when the service is stopped.
DRAIN_SECONDS = 120
# How often an idle service checks whether it should stop.
POLL_SECONDS = 0.2
# Waitress would read an upload 8 KiB at a time.
RECEIVE_BYTES = 2**18


def listen(host: str, port: int, access: Access) -> socket.socket:
    """Bind the port. Call it before loading a model, so that a port in use is reported at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not (is_loopback or access.keys or access.any_host):
            raise ServiceError(
                f"Anyone who can reach {host} could use the service. Set BOXAUDIT_API_KEY, or give --no-auth."
            )
        return socket.create_server(address, family=family)
    except (OSError, OverflowError) as error:
        raise ServiceError(f"Cannot listen on {host}:{port}: {error}.") from error


def run(
    backend: Backend, access: Access, listener: socket.socket, queue: int, batch_queue: int, stopped: Callable[[], bool]
) -> None:
    """Serve until `stopped()` is true, and then finish every request that has begun to arrive."""
    channels: dict[int, Any] = {}
    server: Any = create_server(
        create_app(backend, access, queue, batch_queue),
        channels,
        sockets=[listener],
        threads=queue + batch_queue + SPARE_THREADS,
        connection_limit=MAX_CONNECTIONS,
        max_request_body_size=protocol.MAX_BODY_BYTES,
        recv_bytes=RECEIVE_BYTES,
        ident="boxaudit",
    )
    server.channel_class = _Channel
    # Waitress would log a warning whenever a refusal waits for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)

    while not stopped():
        _poll(server, channels)
    # Accept no new connections.
    server.del_channel()
    listener.close()
    _drain(server, channels)


def _poll(server: Any, channels: dict[int, Any]) -> None:
    """Run one turn of waitress's event loop."""
    server.asyncore.loop(timeout=POLL_SECONDS, map=channels, use_poll=True, count=1)


def _drain(server: Any, channels: dict[int, Any]) -> None:
    """Close each connection once it is idle, until none is left or the time is up."""
    deadline = time.monotonic() + DRAIN_SECONDS
    while server.active_channels and time.monotonic() < deadline:
        _poll(server, channels)
        for channel in server.active_channels.values():
            # `requests` have arrived whole, and `request` is one that is still arriving.
            if not (channel.requests or channel.request):
                channel.close_when_flushed = True


class _ProblemTask(ErrorTask):
    """Sends a problem document for a request that waitress refuses before the app sees it."""

    def execute(self) -> None:
        error = cast(Any, self.request).error
        if error.code == 413:
            detail = f"The body is over the limit of {protocol.MAX_BODY_BYTES // 2**20} MiB."
        else:
            detail = error.body
        body = json.dumps(protocol.problem(error.code, detail)).encode()
        self.status = f"{error.code} {error.reason}"
        self.response_headers = [("Content-Type", "application/problem+json"), ("Connection", "close")]
        self.close_on_finish = True
        self.content_length = len(body)
        self.write(body)


class _Channel(HTTPChannel):
    error_task_class = _ProblemTask
