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
# TorchServe answers with these when a worker dies during a request.
_WORKER_DIED = (500, 507)
# Such a request is sent again, but only a few times, since it may be what kills the worker.
MAX_ATTEMPTS = 3
RETRY_SECONDS = 1
STATUS_TIMEOUT_SECONDS = 2
PREDICTION_TIMEOUT_SECONDS = 600


class TorchServeBackend:
    """`folder` is where TorchServe was started: it holds config.properties and key_file.json."""

    def __init__(self, folder: Path) -> None:
        settings = _read_settings(folder)
        self._addresses = {api: settings.get(f"{api}_address", url) for api, url in _DEFAULT_ADDRESSES.items()}
        self._key_file = folder / "key_file.json"
        self._keys_lock = threading.Lock()
        # Proxy settings in the environment are ignored, so that images and keys stay on this machine.
        self._http = httpx.Client(trust_env=False)

    def ready(self) -> bool:
        """Ask for the workers' status, because /ping says Healthy even while a model is loading or crashing."""
        try:
            response = self._send("management", "/models/boxaudit", timeout=STATUS_TIMEOUT_SECONDS)
        except ServiceError:
            return False
        if not response.is_success:
            return False
        workers = response.json()[0]["workers"]
        return any(worker["status"] == "READY" for worker in workers)

    def model(self) -> ModelInfo:
        # TorchServe would hold the request until it has a worker, blocking a thread that health checks need.
        if not self.ready():
            raise ServiceError("The model is not loaded.")
        response = self._predict({"describe": "model"})
        return schemas.ModelInfoSchema().load(response.json())

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        return [self._inspect(query) for query in queries]

    def _inspect(self, query: Query) -> Inspection | BoxauditError:
        try:
            response = self._predict(protocol.QuerySchema().dump(query))
        except ServiceError as error:
            return error
        result = protocol.inspection_or_error(response.json())
        if isinstance(result, Inspection):
            return replace(result, seconds=_stage_seconds(response))
        return result

    def _predict(self, body: dict[str, Any]) -> httpx.Response:
        """Return the handler's reply, which may be a problem document. Raise if TorchServe itself fails."""
        for _ in range(MAX_ATTEMPTS):
            response = self._send("inference", "/predictions/boxaudit", json.dumps(body))
            if response.is_success or response.headers.get("Content-Type") == "application/problem+json":
                return response
            if response.status_code not in _WORKER_DIED:
                one_line = " ".join(response.text.split())
                raise ServiceError(f"TorchServe answered {response.status_code}: {one_line:.200}")
            time.sleep(RETRY_SECONDS)
        raise ServiceError(f"The worker died {MAX_ATTEMPTS} times on this request. It may have run out of memory.", 500)

    def _send(
        self, api: str, path: str, body: str | None = None, timeout: float = PREDICTION_TIMEOUT_SECONDS
    ) -> httpx.Response:
        """Call the "inference" or the "management" API with its key, renewing the key if it has expired."""
        try:
            with self._keys_lock:
                key = self._read_key(api)
            response = self._request(api, path, body, key, timeout)
            key_expired = response.status_code == 400 and key is not None
            if key_expired:
                key = self._renew_key(api, key, timeout)
                response = self._request(api, path, body, key, timeout)
        except (httpx.HTTPError, OSError, ValueError) as error:
            raise ServiceError(f"TorchServe did not answer: {error}") from error
        return response

    def _request(self, api: str, path: str, body: str | None, key: str | None, timeout: float) -> httpx.Response:
        headers = {"Content-Type": "application/octet-stream"}
        if key:
            headers["Authorization"] = f"Bearer {key}"
        method = "POST" if body else "GET"
        return self._http.request(method, self._addresses[api] + path, content=body, headers=headers, timeout=timeout)

    def _renew_key(self, api: str, expired_key: str | None, timeout: float) -> str | None:
        with self._keys_lock:
            # Another thread may have renewed it already.
            if self._read_key(api) == expired_key:
                renewal_key = self._read_key("API")
                self._request("management", f"/token?type={api}", body=None, key=renewal_key, timeout=timeout)
            return self._read_key(api)

    def _read_key(self, api: str) -> str | None:
        """The file is read each time, because TorchServe writes new keys whenever it restarts."""
        if not self._key_file.exists():
            return None
        return json.loads(self._key_file.read_bytes())[api]["key"]


def _read_settings(folder: Path) -> dict[str, str]:
    try:
        lines = (folder / "config.properties").read_text().splitlines()
    except OSError as error:
        raise ServiceError(f"{folder} has no config.properties, so it is not a TorchServe's folder.") from error
    settings = {}
    for line in lines:
        name, _, value = line.partition("=")
        settings[name.strip()] = value.strip()
    return settings


def _stage_seconds(response: httpx.Response) -> dict[str, float]:
    """Read the worker's time in each stage from the Server-Timing header."""
    stages = re.findall(r"(\w+);dur=([\d.]+)", response.headers.get("Server-Timing", ""))
    return {stage: float(milliseconds) / 1000 for stage, milliseconds in stages}
