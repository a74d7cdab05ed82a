"""HTTP with timeouts, and with retries for what may pass: overload, and a server that is being restarted."""

import random
import re
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import httpx

from boxaudit_core.errors import ServiceError

RETRY_SECONDS = 60
# A server that has never answered is more likely the wrong address than a restart.
FIRST_CONTACT_SECONDS = 2
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 5


def passing(response: httpx.Response) -> bool:
    return response.status_code in (429, 502, 503, 504)


def secret(value: str, name: str) -> str:
    """A key or token that can go in a header. The error for one that cannot would quote it."""
    if not re.fullmatch(r"[!-~]*", value := value.strip()):
        raise ServiceError(f"{name} may hold only ASCII letters, digits and punctuation.")
    return value


class Retrying:
    """It follows no redirect, so it talks only to the host that it was given."""

    def __init__(self, url: str, timeout: float, retry_seconds: float = RETRY_SECONDS) -> None:
        try:
            self.http = httpx.Client(base_url=url, timeout=httpx.Timeout(timeout, connect=10))
        except httpx.InvalidURL as error:
            raise ServiceError(f"That is not a URL: {error}") from error
        if self.http.base_url.scheme not in ("http", "https"):
            raise ServiceError("A URL must start with http:// or https://.")
        # For messages, which must not show a password.
        self.where = str(self.http.base_url.copy_with(userinfo=b"")).rstrip("/")
        self._retry_seconds, self._reached = retry_seconds, False

    def request(
        self, method: str, path: str, again_if: Callable[[httpx.Response], bool] | None = passing, **options: Any
    ) -> httpx.Response:
        """With `again_if` None it is sent once, as it must be if twice would do harm."""
        failing_since = None
        for attempt in count():
            response, cause = None, None
            try:
                response = self.http.request(method, path, **options)
                self._reached = True
                if not (again_if and again_if(response)):
                    return response
            except httpx.HTTPError as error:
                cause = error
            # At random, so that clients that were refused together do not come back together.
            pause = random.uniform(0.5, 1) * min(FIRST_PAUSE * 2 ** min(attempt, 10), LONGEST_PAUSE)
            if response is not None and re.fullmatch(r"[0-9]{1,9}", asked := response.headers.get("Retry-After", "")):
                pause += int(asked)
            failing_since = failing_since or time.monotonic()
            patience = self._retry_seconds if self._reached else min(self._retry_seconds, FIRST_CONTACT_SECONDS)
            if again_if is None or time.monotonic() + pause - failing_since > patience:
                break
            time.sleep(pause)
        if response is None:
            raise ServiceError(f"Cannot reach the service at {self.where}: {cause}") from cause
        return response
