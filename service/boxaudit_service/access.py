"""Who may call the service: API keys, and CORS for web pages."""

import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from flask import Flask, Response, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized

from boxaudit_core.runtime.hashing import digest

OPEN_PATHS = ("/healthz", "/readyz", "/openapi.json")
# Host names that no public site can own: names without a dot, IP addresses, and the reserved domains.
_LOCAL_HOST = re.compile(r"([^.]*|[\d.]+|.*\.(localhost|internal))(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = field(default=(), repr=False)
    # The origins whose pages may call the service from a browser. "*" allows all.
    origins: Sequence[str] = ()
    # Whether a service with no key accepts any Host header, as it must behind a proxy.
    any_host: bool = False

    def guard(self, app: Flask) -> None:
        app.before_request(self._authorise)
        app.after_request(self._add_cors_headers)

    def _authorise(self) -> None:
        # A browser's preflight request carries no key.
        if request.path in OPEN_PATHS or request.method == "OPTIONS":
            return
        if self.keys:
            self._require_key()
        else:
            self._refuse_other_sites()

    def _require_key(self) -> None:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if not (self._is_valid_key(key.strip()) and scheme.lower() == "bearer"):
            message = "Send a valid API key, as Authorization: Bearer KEY. The client reads BOXAUDIT_API_KEY."
            raise Unauthorized(message, www_authenticate=WWWAuthenticate("Bearer"))

    def _is_valid_key(self, key: str) -> bool:
        """Compare with the hash of every key, so that timing reveals neither a key's length nor which one matched."""
        key_hash = digest(key.encode())
        matches = [hmac.compare_digest(key_hash, digest(valid_key.encode())) for valid_key in self.keys]
        return any(matches)

    def _refuse_other_sites(self) -> None:
        """Any site that is open in a browser on this machine can post to loopback, or use DNS rebinding to reach it."""
        if request.origin and not self._allows_origin(request.origin):
            raise Forbidden("Pages of that origin may not call the service. --cors-origin allows one.")
        host = request.headers.get("Host", "")
        if not (self.any_host or _LOCAL_HOST.fullmatch(host)):
            raise Forbidden("With no API key, the service answers under local names only, unless given --no-auth.")

    def _allows_origin(self, origin: str) -> bool:
        allowed = {entry.lower().rstrip("/") for entry in self.origins}
        return "*" in allowed or origin.lower() in allowed

    def _add_cors_headers(self, response: Response) -> Response:
        if self.origins:
            response.vary.add("Origin")
        if request.origin and self._allows_origin(request.origin):
            response.headers["Access-Control-Allow-Origin"] = request.origin
            response.headers["Access-Control-Allow-Headers"] = "Authorization, Content-Type, X-Request-ID"
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Request-ID"
            response.headers["Access-Control-Max-Age"] = "600"
        return response
