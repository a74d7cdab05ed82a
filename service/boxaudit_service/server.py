"""The production WSGI server."""

import ipaddress
import json
import socket
from typing import Any, cast

from waitress.channel import HTTPChannel
from waitress.server import create_server
from waitress.task import ErrorTask

from boxaudit_core import schemas
from boxaudit_core.errors import ServiceError
from boxaudit_core.records import Backend
from boxaudit_service.app import create_app

THREADS = 16


def listen(host: str, port: int, no_auth: bool = False) -> socket.socket:
    """Takes the port at once, so that a taken one is known before a model is loaded."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not no_auth:
            raise ServiceError(f"Anyone who can reach {host} could use the service. Add --no-auth to allow that.")
        return socket.create_server(address, family=family)
    except (OSError, OverflowError) as error:
        raise ServiceError(f"Cannot listen on {host}:{port}: {error}.") from error


def run(backend: Backend, listener: socket.socket) -> None:
    """Serves until interrupted."""
    server: Any = create_server(
        create_app(backend),
        sockets=[listener],
        threads=THREADS,
        max_request_body_size=schemas.MAX_BODY_BYTES,
        ident="boxaudit",
    )
    server.channel_class = _Channel
    server.run()


class _ProblemTask(ErrorTask):
    """What waitress refuses by itself, before it has read a body, is a problem document too."""

    def execute(self) -> None:
        error = cast(Any, self.request).error
        detail = (
            f"The body is over the limit of {schemas.MAX_BODY_BYTES // 2**20} MiB." if error.code == 413 else error.body
        )
        body = json.dumps(schemas.problem(error.code, error.reason, detail)).encode()
        self.status = f"{error.code} {error.reason}"
        self.response_headers = [("Content-Type", "application/problem+json"), ("Connection", "close")]
        self.close_on_finish, self.content_length = True, len(body)
        self.write(body)


class _Channel(HTTPChannel):
    error_task_class = _ProblemTask
