"""Label Studio's REST API: its two kinds of token, and fetching a task's image."""

import re
import time
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from boxaudit.integrations.adviser import ToolApi
from boxaudit_core.errors import ImageError

# An access token lasts five minutes, and is replaced well before then.
TOKEN_RENEWAL_SECONDS = 120
# The routes that serve uploads, local files, and cloud storage that Label Studio proxies.
_FILE_ROUTES = re.compile(r"/(data|storage-data|tasks/\d+/(resolve|presign))/")


class LabelStudioApi(ToolApi):
    """A legacy token is sent as it is. A personal token is exchanged for short-lived access tokens."""

    def __init__(self, host: str) -> None:
        super().__init__(host, "LABEL_STUDIO_API_KEY")
        # A personal token is a JWT, which has three parts.
        self._is_personal_token = self.token.count(".") == 2
        self._renew_at = 0.0
        self.server.http.headers["Authorization"] = f"Token {self.token}"

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        if self._is_personal_token and time.time() > self._renew_at:
            self.server.http.headers.pop("Authorization", None)
            response = self.server.request("POST", "/api/token/refresh/", json={"refresh": self.token})
            if not response.is_success:
                return response
            self.server.http.headers["Authorization"] = f"Bearer {response.json()['access']}"
            self._renew_at = time.time() + TOKEN_RENEWAL_SECONDS
        return super().send(method, path, **options)

    def download_image(self, task_id: int, data_key: str, address: str) -> bytes:
        """Fetch the image at `address`, which is the task's data under `data_key`, if Label Studio serves it."""
        path = address.removeprefix(self.server.where)
        if urlsplit(path).scheme not in ("", "http", "https"):
            # Label Studio resolves a cloud address, such as s3://, when the task is fetched without resolve_uri=false.
            task = self.call("GET", f"/api/tasks/{task_id}/")
            path = task["data"][data_key]
        url = urlsplit(path.removeprefix(self.server.where))
        # Only file routes are fetched, so that a task's data cannot direct a request with the token to the API.
        is_file_route = not url.netloc and _FILE_ROUTES.match(url.path) and ".." not in unquote(url.path)
        if is_file_route:
            response = self.send("GET", url.geturl())
            if response.is_success:
                return response.content
        raise ImageError("Label Studio does not serve its image itself. Name a folder that holds it with --images.")
