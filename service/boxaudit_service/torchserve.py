"""The backend that passes queries to a running TorchServe."""

import json
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from boxaudit_core import protocol
from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.records import Inspection, ModelInfo, Query, schemas

_DEFAULT_ADDRESSES = {"inference": "http://127.0.0.1:8080", "management": "http://127.0.0.1:8081"}
# A request is sent again when a worker dies under it, but not for ever: it may be what kills them.
ATTEMPTS, PAUSE_SECONDS = 3, 1


class TorchServeBackend:
    """`folder` is where TorchServe was started: it holds config.properties and key_file.json."""

    def __init__(self, folder: Path) -> None:
        try:
            lines = (folder / "config.properties").read_text().splitlines()
        except OSError as error:
            raise ServiceError(f"{folder} has no config.properties, so it is not a TorchServe's folder.") from error
        settings = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}
        self._addresses = {api: settings.get(f"{api}_address", url) for api, url in _DEFAULT_ADDRESSES.items()}
        self._key_file, self._keys_lock = folder / "key_file.json", threading.Lock()
        # No proxy from the environment: images and keys stay on this machine.
        self._http = httpx.Client(trust_env=False)

    def ready(self) -> bool:
        """By the workers' status, since /ping says Healthy while a model loads or crashes."""
        try:
            response = self._send("management", "/models/boxaudit", timeout=2)
        except ServiceError:
            return False
        return response.is_success and any(worker["status"] == "READY" for worker in response.json()[0]["workers"])

    def model(self) -> ModelInfo:
        # TorchServe would keep the question until it has a worker, and with it a thread that health checks need.
        if not self.ready():
            raise ServiceError("The model is not loaded.")
        return schemas.ModelInfoSchema().load(self._predict({"describe": "model"}).json())

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        return [self._inspect(query) for query in queries]

    def _inspect(self, query: Query) -> Inspection | BoxauditError:
        try:
            response = self._predict(protocol.QuerySchema().dump(query))
        except ServiceError as error:
            return error
        if isinstance(result := protocol.inspection_or_error(response.json()), Inspection):
            stages = re.findall(r"(\w+);dur=([\d.]+)", response.headers.get("Server-Timing", ""))
            return replace(result, seconds={stage: float(ms) / 1000 for stage, ms in stages})
        return result

    def _predict(self, body: dict[str, Any]) -> httpx.Response:
        for _ in range(ATTEMPTS):
            response = self._send("inference", "/predictions/boxaudit", json.dumps(body))
            if response.is_success or response.headers.get("Content-Type") == "application/problem+json":
                return response
            if response.status_code not in (500, 507):
                raise ServiceError(
                    f"TorchServe answered {response.status_code}: {' '.join(response.text.split()):.200}"
                )
            time.sleep(PAUSE_SECONDS)
        raise ServiceError(f"The worker died {ATTEMPTS} times on this request. It may have run out of memory.", 500)

    def _send(self, api: str, path: str, body: str | None = None, timeout: float = 600) -> httpx.Response:
        def attempt(api: str, path: str, body: str | None, key: str | None) -> httpx.Response:
            headers = {"Content-Type": "application/octet-stream"} | ({"Authorization": f"Bearer {key}"} if key else {})
            url = self._addresses[api] + path
            return self._http.request("POST" if body else "GET", url, content=body, headers=headers, timeout=timeout)

        try:
            with self._keys_lock:
                key = self._key(api)
            if (response := attempt(api, path, body, key)).status_code != 400 or key is None:
                return response
            # The key has expired. Only the first thread to see that renews it.
            with self._keys_lock:
                if self._key(api) == key:
                    attempt("management", f"/token?type={api}", None, self._key("API"))
                key = self._key(api)
            return attempt(api, path, body, key)
        except (httpx.HTTPError, OSError, ValueError) as error:
            raise ServiceError(f"TorchServe did not answer: {error}") from error

    def _key(self, api: str) -> str | None:
        """Read each time, since a TorchServe that was restarted has new keys."""
        return json.loads(self._key_file.read_bytes())[api]["key"] if self._key_file.exists() else None
