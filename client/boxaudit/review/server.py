"""The page's server. Another site in the same browser can reach loopback too, so every path starts with a secret."""

import getpass
import hmac
import json
import secrets
import webbrowser
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from marshmallow import ValidationError

from boxaudit.datasets.reading import audited_dataset
from boxaudit.reports.report import read_report
from boxaudit.review.session import Session
from boxaudit_core.corrections import decisions
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.protocol import parse_json
from boxaudit_core.records.schemas import field_errors
from boxaudit_core.runtime.progress import Progress

MAX_BODY_BYTES = 2**16
SECRET_BYTES = 18
_PAGE_FILES = {file.name: file for file in files("boxaudit.review").joinpath("page").iterdir()}
_CONTENT_TYPES = {"html": "text/html; charset=utf-8", "js": "text/javascript; charset=utf-8", "css": "text/css"}
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def serve(audit: Path, dataset: str | None, images: str | None, reviewer: str | None, port: int, browser: bool) -> None:
    """Serve the review page of an audit on 127.0.0.1 until Ctrl-C. Port 0 takes a free one."""
    report = read_report(audit)
    _, data = audited_dataset(audit, dataset, images)
    if not any(sample.path for sample in data.samples):
        raise DatasetError("None of the images could be found. Name their folder with --images.")
    decisions_file = audit / decisions.FILE
    session = Session(report, data, decisions_file, reviewer or getpass.getuser())
    try:
        server = _Server(port, session)
    except (OSError, OverflowError) as error:
        raise BoxauditError(f"Cannot listen on 127.0.0.1:{port}: {error}.") from error

    progress = Progress(True)
    with server:
        url = f"http://127.0.0.1:{server.server_port}/{server.secret}/"
        progress.say(f"Reviewing at {url}")
        progress.say(f"Decisions go to {decisions_file} as you make them. Ctrl+C stops.")
        if browser:
            webbrowser.open(url)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            progress.say(f"Next: boxaudit apply {audit} --out FIXED")


class _Server(ThreadingHTTPServer):
    def __init__(self, port: int, session: Session) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.session = session
        self.secret = secrets.token_urlsafe(SECRET_BYTES)


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        _, secret, *route = f"{self.path}/".split("/")
        has_secret = hmac.compare_digest(secret.encode(), self.server.secret.encode())
        if not (self._is_local_and_same_origin() and has_secret):
            return self._fail(HTTPStatus.FORBIDDEN, "Open the address that `boxaudit review` printed.")
        try:
            self._answer([segment for segment in route if segment])
        except ValidationError as error:
            self._fail(HTTPStatus.UNPROCESSABLE_ENTITY, " ".join(field_errors(error).values()))
        except (IndexError, ValueError):
            self._fail(HTTPStatus.NOT_FOUND, "There is no such proposal, image or label.")
        except ConnectionError:
            pass  # the browser no longer wants the reply
        except (BoxauditError, OSError) as error:
            self._fail(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))

    do_POST = do_GET

    def _is_local_and_same_origin(self) -> bool:
        host = self.headers.get("Host", "")
        # A site can point a name of its own at loopback (DNS rebinding). Any port will do, as through an SSH tunnel.
        if host.partition(":")[0] not in ("127.0.0.1", "localhost"):
            return False
        origin = self.headers.get("Origin", f"//{host}")
        return urlsplit(origin).netloc == host

    def _answer(self, route: list[str]) -> None:
        session = self.server.session
        match [self.command, *(route or ["index.html"])]:
            case ["GET", name] if name in _PAGE_FILES:
                extension = name.rpartition(".")[2]
                self._send(HTTPStatus.OK, _CONTENT_TYPES[extension], _PAGE_FILES[name].read_bytes())
            case ["GET", "picture", image]:
                self._send(HTTPStatus.OK, "image/jpeg", session.picture(int(image)), "private, max-age=3600")
            case ["GET", "overview"]:
                self._send_json(session.overview())
            case ["GET", "proposal", rank]:
                self._send_json(session.proposal(int(rank)))
            case ["GET", "sample"]:
                self._send_json(session.next_in_sample())
            case ["POST", "decide"]:
                self._send_json(session.decide(self._read_body()))
            case ["POST", "undo"]:
                self._send_json(session.undo(self._read_body()))
            case _:
                self._fail(HTTPStatus.NOT_FOUND, "There is no such page.")

    def _read_body(self) -> Any:
        length = int(self.headers.get("Content-Length", 0))
        if self.headers.get_content_type() != "application/json" or not 0 < length <= MAX_BODY_BYTES:
            raise ValidationError(f"Wanted application/json of at most {MAX_BODY_BYTES} bytes.")
        return parse_json(self.rfile.read(length), "body")

    def _send_json(self, reply: dict[str, Any], status: HTTPStatus = HTTPStatus.OK) -> None:
        self._send(status, "application/json", json.dumps(reply, separators=(",", ":")).encode())

    def _fail(self, status: HTTPStatus, detail: str) -> None:
        self._send_json({"detail": detail}, status)

    def _send(self, status: HTTPStatus, content_type: str, body: bytes, caching: str = "no-store") -> None:
        self.send_response(status)
        headers = {"Content-Type": content_type, "Content-Length": str(len(body)), "Cache-Control": caching}
        for name, value in (_SECURITY_HEADERS | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Log nothing, because every path holds the secret."""
