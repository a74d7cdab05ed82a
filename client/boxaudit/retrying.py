"""HTTP with timeouts, and with retries for transient failures: overload, and a server that is being restarted."""

import random
import re
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import httpx

from boxaudit_core.errors import ServiceError

CONNECT_SECONDS = 10
RETRY_SECONDS = 60
# A server that has never answered is more likely at the wrong address than restarting, so it is given up on sooner.
FIRST_CONTACT_SECONDS = 2
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 5
# Enough to reach the longest pause. Without a limit, the power of two would overflow a float.
_MAX_DOUBLINGS = 10


def is_transient(response: httpx.Response) -> bool:
    """Whether the status is Too Many Requests, Bad Gateway, Service Unavailable or Gateway Timeout."""
    return response.status_code in (429, 502, 503, 504)


def header_safe(secret: str, name: str) -> str:
    """Strip a key or token, and refuse one that cannot go in a header: the HTTP library's error would quote it."""
    secret = secret.strip()
    if not re.fullmatch(r"[!-~]*", secret):
        raise ServiceError(f"{name} may hold only ASCII letters, digits and punctuation.")
    return secret


class RetryingHttp:
    """A connection to one server. It follows no redirect, so it talks only to the host that it was given."""

    def __init__(self, url: str, timeout: float, retry_seconds: float = RETRY_SECONDS) -> None:
        try:
            self.http = httpx.Client(base_url=url, timeout=httpx.Timeout(timeout, connect=CONNECT_SECONDS))
        except httpx.InvalidURL as error:
            raise ServiceError(f"That is not a URL: {error}") from error
        if self.http.base_url.scheme not in ("http", "https"):
            raise ServiceError("A URL must start with http:// or https://.")
        # The URL for messages, which must not show a password.
        self.where = str(self.http.base_url.copy_with(userinfo=b"")).rstrip("/")
        self._retry_seconds = retry_seconds
        self._has_answered = False

    def request(
        self, method: str, path: str, retry_if: Callable[[httpx.Response], bool] | None = is_transient, **options: Any
    ) -> httpx.Response:
        """Send a request, and retry while it gets no response or one that `retry_if` accepts.

        Pass None for `retry_if` to send it only once, if sending it twice would do harm. When the time for retries
        runs out, the last attempt's response is returned, or ServiceError is raised if it got none.
        """
        failing_since = None
        for attempt in count():
            response = None
            cause = None
            try:
                response = self.http.request(method, path, **options)
                self._has_answered = True
                if retry_if is None or not retry_if(response):
                    return response
            except httpx.HTTPError as error:
                cause = error
            if failing_since is None:
                failing_since = time.monotonic()
            pause = _backoff_seconds(attempt, response)
            if retry_if is None or time.monotonic() + pause - failing_since > self._retry_budget():
                break
            time.sleep(pause)
        if response is None:
            raise ServiceError(f"Cannot reach the service at {self.where}: {cause}") from cause
        return response

    def _retry_budget(self) -> float:
        if self._has_answered:
            return self._retry_seconds
        return min(self._retry_seconds, FIRST_CONTACT_SECONDS)


def _backoff_seconds(attempt: int, response: httpx.Response | None) -> float:
    """Exponential backoff, plus any wait that the server asked for."""
    pause = min(FIRST_PAUSE_SECONDS * 2 ** min(attempt, _MAX_DOUBLINGS), LONGEST_PAUSE_SECONDS)
    # Jitter, so that clients that were refused together do not come back together.
    pause *= random.uniform(0.5, 1)
    retry_after = "" if response is None else response.headers.get("Retry-After", "")
    if re.fullmatch(r"[0-9]{1,9}", retry_after):
        pause += int(retry_after)
    return pause
