"""Who may call: holders of a key, and pages of the origins that were named."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from flask import Flask, Response, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized

OPEN_PATHS = ("/healthz", "/readyz", "/openapi.json")
# Names that no other site can own: those without a dot, addresses, and the reserved ones.
_LOCAL_HOST = re.compile(r"([^.]*|[\d.]+|.*\.(localhost|internal))(:\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Access:
    keys: Sequence[str] = field(default=(), repr=False)
    origins: Sequence[str] = ()
    # With no key, whether it may be reached under any name, as through a proxy.
    any_host: bool = False

    def guard(self, app: Flask) -> None:
        app.before_request(self._require)
        app.after_request(self._share)

    def _require(self) -> None:
        # A browser's preflight carries no key.
        if request.path in OPEN_PATHS or request.method == "OPTIONS":
            return
        if self.keys:
            if not self._holds_key():
                told = "Send a valid API key, as Authorization: Bearer KEY. The client reads BOXAUDIT_API_KEY."
                raise Unauthorized(told, www_authenticate=WWWAuthenticate("Bearer"))
        # Any site in a browser on this machine can post to loopback, or point a name of its own at it.
        elif request.origin and not self._named(request.origin):
            raise Forbidden("Pages of that origin may not call the service. --cors-origin allows one.")
        elif not (self.any_host or _LOCAL_HOST.fullmatch(request.headers.get("Host", ""))):
            raise Forbidden("With no API key, the service answers under local names only, unless given --no-auth.")

    def _holds_key(self) -> bool:
        """Hashes are compared, all of them, so that the time tells neither a key's length nor which one fits."""
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        theirs, *ours = (hashlib.sha256(key.encode()).digest() for key in (given.strip(), *self.keys))
        return sum(hmac.compare_digest(theirs, own) for own in ours) > 0 and scheme.lower() == "bearer"

    def _named(self, origin: str) -> bool:
        return not {"*", origin.lower()}.isdisjoint(named.lower().rstrip("/") for named in self.origins)

    def _share(self, response: Response) -> Response:
        if self.origins:
            response.vary.add("Origin")
        if request.origin and self._named(request.origin):
            response.headers.update(
                {
                    "Access-Control-Allow-Origin": request.origin,
                    "Access-Control-Allow-Headers": "Authorization, Content-Type, X-Request-ID",
                    "Access-Control-Expose-Headers": "Retry-After, X-Request-ID",
                    "Access-Control-Max-Age": "600",
                }
            )
        return response
